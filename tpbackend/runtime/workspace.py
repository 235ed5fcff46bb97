"""A workspace: a mailbox for each rank and a slot of data, in memory that every rank of the group addresses."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from ..triton_kernels.state import Call, TrapError, mailbox_bytes, new_state
from .faults import PeerError, Record, watch
from .memory import Memory


class Workspace:
    """The layout, which both protocols share. Each rank's bytes hold its slot, then its mailboxes."""

    def __init__(self, memory: Memory, rank: int, slot_bytes: int, flags: int) -> None:
        self.memory = memory
        self.rank = rank
        self.ranks = len(memory.buffers)
        self.slot_bytes = slot_bytes
        self.flags = flags
        self.slots = [buffer[:slot_bytes] for buffer in memory.buffers]
        self.inboxes = [self._mailbox(rank, peer) for peer in range(self.ranks)]
        self.outboxes = self.inboxes if memory.mirrored else [self._mailbox(peer, rank) for peer in range(self.ranks)]
        self.captured = False  # a CUDA graph holds its addresses
        self._failure: str | None = None
        self._lock = threading.Lock()
        memory.buffers[rank][slot_bytes:].zero_()

    @staticmethod
    def size(ranks: int, slot_bytes: int, flags: int) -> int:
        return slot_bytes + ranks * mailbox_bytes(flags)

    def _mailbox(self, owner: int, sender: int) -> int:
        return self.memory.buffers[owner].data_ptr() + self.size(sender, self.slot_bytes, self.flags)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """One call at a time, and none after a call that broke off, which leaves the ranks out of step."""
        with self._lock:
            if self._failure is not None:
                raise PeerError(f"this group cannot run fused collectives since one broke off: {self._failure}")
            try:
                yield
            except BaseException as error:
                self._failure = str(error) or type(error).__name__
                raise


_last_streams: dict[torch.device, torch.cuda.Stream] = {}


class KernelWorkspace(Workspace):
    """For the Triton kernels, which run the protocol themselves."""

    def __init__(self, memory: Memory, rank: int, slot_bytes: int, flags: int) -> None:
        super().__init__(memory, rank, slot_bytes, flags)
        self.device = self.slots[rank].device
        self.record = Record(self.device, self.ranks)
        slots = [slot.data_ptr() for slot in self.slots]
        self.state = new_state(slots, self.inboxes, self.outboxes, self.record.words.data_ptr(), flags).to(self.device)
        if self.device.type == "cuda":
            watch(self.record, self)

    def _follow_last_call(self) -> None:
        """Fused operators on one device run one at a time, whatever their streams."""
        stream = torch.cuda.current_stream(self.device)
        if torch.cuda.is_current_stream_capturing():
            self.captured = True
        elif (last := _last_streams.setdefault(self.device, stream)) != stream:
            stream.wait_stream(last)
            _last_streams[self.device] = stream

    @contextlib.contextmanager
    def call(self, signature: int, timeout_s: float) -> Iterator[Call]:
        with self._turn():
            if self.device.type == "cuda":
                self._follow_last_call()
            try:
                yield Call(self.state, self.slots[self.rank], self.rank, self.ranks, signature, int(timeout_s * 1e9))
            except TrapError:
                raise PeerError(self.record.read()) from None
