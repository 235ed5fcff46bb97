"""A workspace: a mailbox for each rank and a slot of data, in memory that every rank of the group addresses.

Its memory comes from a provider: a module with `provide(rendezvous, size, device) -> Memory`. All ranks of a group call
that together, and it raises `UnavailableError` on all of them or on none.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from ..triton_kernels.device.state import MAILBOX_BYTES
from .peers import Peers


@dataclass(frozen=True)
class Memory:
    """Each rank's bytes, as this rank addresses them."""

    buffers: list[torch.Tensor]
    mirrored: bool = False  # no peer exists: what this rank tells a peer, that peer tells this rank
    fast_link: bool = True  # NVLink or better; the same on every rank
    owner: object = None  # keeps the buffers mapped


def lasting_bytes(size: int, device: torch.device) -> torch.Tensor:
    """Memory that outlives the call. Under `mode="reduce-overhead"`, this thread's comes from the graphs' pool."""
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8, device=device)
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as other_thread:
        made = other_thread.submit(lambda: torch.empty(size, dtype=torch.uint8, device=device)).result()
    torch.cuda.synchronize(device)  # the memory comes from the default stream, whose kernels may still be using it
    return made


class Workspace:
    """The layout, which both protocols share. Each rank's bytes hold its slot, then its mailboxes."""

    def __init__(self, memory: Memory, peers: Peers, slot_bytes: int, counters: int) -> None:
        self.memory, self.peers = memory, peers
        self.rank, self.ranks = peers.rank, peers.size
        self.slot_bytes = slot_bytes
        self.counters = counters
        self.slots = [buffer[:slot_bytes] for buffer in memory.buffers]
        self.inboxes = [self._mailbox(self.rank, peer) for peer in range(self.ranks)]
        outboxes = [self._mailbox(peer, self.rank) for peer in range(self.ranks)]
        self.outboxes = self.inboxes if memory.mirrored else outboxes
        self.captured = False  # a CUDA graph holds its addresses
        own = memory.buffers[self.rank][slot_bytes:].zero_()
        self.mailboxes = own[: self.ranks * MAILBOX_BYTES].view(torch.int64).view(self.ranks, -1)

    @staticmethod
    def size(ranks: int, slot_bytes: int) -> int:
        return slot_bytes + ranks * MAILBOX_BYTES

    def _mailbox(self, owner: int, sender: int) -> int:
        return self.memory.buffers[owner].data_ptr() + self.size(sender, self.slot_bytes)

    def announced(self) -> int | None:
        """The signature of the next call, if a peer's kernel is waiting in it. This rank's device must be idle."""
        return None
