"""The protocol for CPU ranks that multiply with ATen. Its flags are semaphores in the mailboxes."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch

from . import semaphores
from .faults import POLL_S
from .memory import Memory
from .peers import Peers
from .workspace import Workspace

T = TypeVar("T")

_READY, _DONE = 0, 64  # offsets in a mailbox


class CpuWorkspace(Workspace):
    def __init__(self, memory: Memory, peers: Peers, slot_bytes: int, counters: int) -> None:
        super().__init__(memory, peers, slot_bytes, counters)
        for inbox in self.inboxes:
            semaphores.create(inbox + _READY, 0)
            semaphores.create(inbox + _DONE, 1)

    def _await_all(self, offset: int, call: str, timeout_s: float) -> None:
        late = list(range(self.ranks))

        def missing() -> list[int]:
            late[:] = [peer for peer in late if not semaphores.take(self.inboxes[peer] + offset, POLL_S)]
            return late[:]

        self.peers.wait(missing, call, "stopped in the middle of a call for longer than", timeout_s)

    def _tell_all(self, offset: int) -> None:
        for outbox in self.outboxes:
            semaphores.post(outbox + offset)

    def exchange(
        self,
        call: str,
        timeout_s: float,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        write: Callable[[torch.Tensor], object],
        read: Callable[[list[torch.Tensor]], T],
    ) -> T:
        """`write` fills this rank's slot. `read` gets every rank's, and must return memory of its own."""
        slots = [slot.view(dtype)[: math.prod(shape)].view(shape) for slot in self.slots]
        self._await_all(_DONE, call, timeout_s)
        write(slots[self.rank])
        self._tell_all(_READY)
        self._await_all(_READY, call, timeout_s)
        result = read(slots)
        self._tell_all(_DONE)
        return result
