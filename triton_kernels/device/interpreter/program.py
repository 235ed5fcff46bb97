"""One program of a kernel on a CPU: its shared memory, and its warps, which take turns.

Each role is a thread, and only one runs at a time. It gives way wherever a GPU's warp could be overtaken, to one
picked at random among those that can go on. So a missing wait gives a wrong number, and a hang is an error.
"""

import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

_chance = random.Random(0)


class _AbandonedError(Exception):
    """Another warp of the program has failed."""


@dataclass
class Warp:
    number: int = 0
    can_go_on: Callable[[], object] = lambda: True
    awaits_peer: bool = False
    # What is asynchronous on a GPU happens here as late as it may: when the warp waits for it.
    fetches: list[Callable[[], None]] = field(default_factory=list)
    reads: list[Callable[[], None]] = field(default_factory=list)
    writes: list[Callable[[], None]] = field(default_factory=list)
    products: list[Callable[[], None]] = field(default_factory=list)
    baton: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


def complete(work: list[Callable[[], None]], pending: int = 0) -> None:
    while len(work) > pending:
        work.pop(0)()


class Program:
    def __init__(self) -> None:
        self.shared = np.empty(0, np.uint8)
        self.meetings = 0  # arrivals at `hopper.meet`
        self.warp = Warp()
        self._warps = [self.warp]
        self._failure: BaseException | None = None

    def wait(self, condition: Callable[[], object] = lambda: True, *, for_peer: bool = False) -> None:
        """Let any warp run, until this one is picked at a moment when `condition` holds."""
        warp = self.warp
        warp.can_go_on, warp.awaits_peer = condition, for_peer
        if self._pick() is not warp:
            self.warp.baton.release()
            warp.baton.acquire()
        if self._failure is not None:
            raise _AbandonedError

    def _pick(self) -> Warp:
        while True:
            for warp in _chance.sample(self._warps, len(self._warps)):
                if self._failure is not None or warp.can_go_on():
                    self.warp = warp
                    return warp
            if not any(warp.awaits_peer for warp in self._warps):
                raise AssertionError("every warp of a program waits for another, which would hang a GPU")
            time.sleep(0.0005)

    def run(self, roles: Sequence[Callable[[], None]]) -> None:
        def play(warp: Warp) -> None:
            warp.baton.acquire()
            try:
                if self._failure is None:
                    with np.errstate(all="ignore"):
                        roles[warp.number]()
                    self.end_warp()
            except BaseException as error:
                self._failure = self._failure or error
            self._warps.remove(warp)
            if self._warps:
                try:
                    self._pick()
                except AssertionError as error:
                    self._failure = error
                    self._pick()
                self.warp.baton.release()

        first, self._warps = self.warp, [Warp(number) for number in range(len(roles))]
        threads = [threading.Thread(target=play, args=(warp,), daemon=True) for warp in self._warps]
        for thread in threads:
            thread.start()
        self._pick().baton.release()
        for thread in threads:
            thread.join()
        self.warp, self._warps = first, [first]
        if self._failure is not None:
            raise self._failure

    def end_warp(self) -> None:
        if self.warp.fetches or self.warp.reads or self.warp.products:
            raise AssertionError("a warp ends while its shared memory is still in use")
        complete(self.warp.writes)


# The one that is running. The interpreter runs one launch at a time.
current = Program()
