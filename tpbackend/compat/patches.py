"""Change Inductor only while it compiles a graph that asks for the change."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from torch._inductor.virtualized import V


class Patch:
    """Several threads may compile at once, so the first to ask applies it, and the last to finish undoes it."""

    def __init__(self, patcher: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._patcher, self._undo, self._users, self._lock = patcher, contextlib.ExitStack(), 0, threading.Lock()

    def apply_for_this_graph(self) -> None:
        """For a pass to call. Inductor closes its debug context's stack when it is done with the graph."""
        if (stack := getattr(V.debug, "_stack", None)) is not None:
            self._count(1)
            stack.callback(self._count, -1)

    def _count(self, change: int) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._patcher())
            self._users += change
            if not self._users:
                self._undo.close()
