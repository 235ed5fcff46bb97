"""A workspace: a mailbox for each rank and a slot of data, in memory that every rank of the group addresses."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..compat.distributed import current_stream_handle
from ..triton_kernels.state import Call, TrapError, mailbox_bytes, new_state
from .faults import PeerError, Record, watch
from .memory import Memory

T = TypeVar("T")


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

    def __enter__(self) -> None:
        """One call at a time, and none after a call that broke off, which leaves the ranks out of step."""
        self._lock.acquire()
        if self._failure is not None:
            self._lock.release()
            raise PeerError(f"this group cannot run fused collectives since one broke off: {self._failure}")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._failure = str(error) or type(error).__name__
        self._lock.release()


# The handle of each device's last stream with a fused operator, and the stream itself.
_last_streams: dict[torch.device, tuple[int, torch.cuda.Stream]] = {}


class KernelWorkspace(Workspace):
    """For the Triton kernels, which run the protocol themselves."""

    def __init__(self, memory: Memory, rank: int, slot_bytes: int, flags: int) -> None:
        super().__init__(memory, rank, slot_bytes, flags)
        self.device = self.slots[rank].device
        self.record = Record(self.device, self.ranks)
        slots = [slot.data_ptr() for slot in self.slots]
        state = new_state(slots, self.inboxes, self.outboxes, self.record.words.data_ptr(), flags).to(self.device)
        self._fixed = (state, self.slots[rank], slots, rank, self.ranks, memory.fast_link, memory.mirrored)
        self._graphs: dict[Any, Any] = {}
        if self.device.type == "cuda":
            watch(self.record, self)

    def _stream(self) -> tuple[int, dict[Any, Any] | None]:
        """The current stream, behind the last call, and the graphs that may run on it.

        Fused operators on one device run one at a time.
        """
        if self.device.type != "cuda":
            return 0, None
        handle = current_stream_handle(self.device)
        if torch.cuda.is_current_stream_capturing():
            self.captured = True
            return handle, None
        if (last := _last_streams.get(self.device)) is None or last[0] != handle:
            stream = torch.cuda.current_stream(self.device)
            if last is not None:
                stream.wait_stream(last[1])
            _last_streams[self.device] = (handle, stream)
        return handle, self._graphs

    def run(self, launcher: Callable[..., T], signature: int, timeout_s: float, *operands: object) -> T:
        with self:
            try:
                return launcher(Call(*self._fixed, signature, int(timeout_s * 1e9), *self._stream()), *operands)
            except TrapError:
                raise PeerError(self.record.read()) from None
