"""A workspace: a mailbox for each rank and a slot of data, in memory that every rank of the group addresses."""

import torch

from ..triton_kernels.device.state import MAILBOX_BYTES
from .memory import Memory
from .peers import Peers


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
