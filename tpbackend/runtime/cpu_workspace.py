"""The protocol for CPU ranks that multiply with ATen. Its flags are semaphores in the mailboxes."""

import contextlib
from collections.abc import Callable, Iterator

from . import semaphores
from .faults import POLL_S
from .peers import Peers
from .workspace import Memory, Workspace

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

    @contextlib.contextmanager
    def exchange(self, call: str, timeout_s: float, write: Callable[[], object]) -> Iterator[None]:
        """`write` fills this rank's slot. Within the block, every rank's may be read."""
        self._await_all(_DONE, call, timeout_s)
        write()
        self._tell_all(_READY)
        self._await_all(_READY, call, timeout_s)
        yield
        self._tell_all(_DONE)
