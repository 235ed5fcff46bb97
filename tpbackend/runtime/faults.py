"""Say which peer failed a call, and how."""

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence

import torch

from ..triton_kernels.device.state import MAX_RANKS, Fault

POLL_S = 0.05
_TRAP_PATIENCE_S = 20


class PeerError(RuntimeError):
    """A peer did not do its part of a fused collective."""


class UnavailableError(Exception):
    """The group cannot have a workspace. Raised on all its ranks together."""


_EXPLANATIONS = {
    Fault.ABSENT: "did not make the call within timeout_s",
    Fault.DIFFERENT_CALL: "made a different call",
    Fault.STALLED: "stopped in the middle of a call for longer than timeout_s",
}


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def _abort_unless_reported(device: torch.device) -> None:
    """Where processes that share a GPU trap together, the driver may never tell one, and each CUDA call then hangs."""

    def synchronize() -> None:
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize(device)
        deadline.cancel()

    def abort() -> None:
        print("tpbackend: CUDA has not reported the kernel's failure, so the process ends", file=sys.stderr, flush=True)
        os.abort()

    deadline = threading.Timer(_TRAP_PATIENCE_S, abort)
    deadline.daemon = True
    with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
        deadline.start()
        threading.Thread(target=synchronize, daemon=True).start()


class Record:
    """Host memory where a kernel writes why it traps, and reads which peers are not worth waiting for.

    It stays readable after the trap has killed the CUDA context.
    """

    def __init__(
        self, device: torch.device, ranks: int, lost: Callable[[], dict[int, str]], fail: Callable[[str], None]
    ) -> None:
        self.words = torch.zeros(2 * MAX_RANKS.value, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self.calls: dict[int, str] = {}  # by signature
        self._faults, self._hopeless = self.words.numpy().reshape(2, -1)
        self._device, self._ranks, self._lost, self._fail = device, ranks, lost, fail
        self._fates: dict[int, str] = {}
        # CUDA reports a trap only as a launch failure, whereas Triton's interpreter raises an error with the cause.
        self._prints, self._printing = device.type == "cuda", threading.Lock()

    def read(self) -> str:
        words = self._faults.tolist()[: self._ranks]
        faults = {rank: Fault(word % 256) for rank, word in enumerate(words) if word}
        # A peer in another call may have failed of that already, which is then not the cause.
        lost = [rank for rank in self._fates if faults.get(rank) in (Fault.ABSENT, Fault.STALLED)]
        causes = [f"rank {rank} {self._fates[rank]}" for rank in lost]
        for fault, explanation in _EXPLANATIONS.items():
            if ranks := [rank for rank in faults if faults[rank] is fault and rank not in lost]:
                causes.append(f"{name_ranks(ranks)} {explanation}")
        return f"{self.calls.get(max(words) // 256, 'a fused call')}: {'; '.join(causes)}"

    def poll(self) -> None:
        with self._printing:
            if not self._faults.any():
                self._fates = self._lost() | self._fates
                for rank in self._fates:
                    self._hopeless[rank :: self._ranks] = 1  # spare lanes repeat real ranks
            elif self._prints:
                self._prints = False
                time.sleep(0.01)  # for the lanes of the other ranks
                self._fail(cause := self.read())
                print(f"tpbackend: {cause}", file=sys.stderr, flush=True)
                _abort_unless_reported(self._device)


class _Watchdog:
    """A thread that looks out for a rank whose own threads are waiting for a peer, or for a GPU that is."""

    def __init__(self) -> None:
        self.polls: set[Callable[[], None]] = set()
        threading.Thread(target=self._watch, name="tpbackend watchdog", daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(POLL_S)
            self._poll()

    def _poll(self) -> None:
        for poll in self.polls.copy():
            poll()

    def dismiss(self, poll: Callable[[], None]) -> None:
        self.polls.discard(poll)
        poll()


_watchdog = functools.cache(_Watchdog)


def watch(poll: Callable[[], None], owner: object) -> Callable[[], object]:
    """Keep calling `poll`, for the last time when `owner` dies, the process ends or the result is called."""
    _watchdog().polls.add(poll)
    return weakref.finalize(owner, _watchdog().dismiss, poll)
