"""The link between the hosts of a group's ranks: a shared page, and a way to tell that a rank has died.

The group's store serves only to find the page. A collective would not do for any of this, since it could pair with a
collective of a peer that runs uncompiled.
"""

import contextlib
import ctypes
import fcntl
import json
import mmap
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch.distributed as dist

from . import semaphores
from .faults import POLL_S, PeerError, UnavailableError, name_ranks
from .page import TEXT_BYTES, Page, Position


def address_of(file: IO[bytes]) -> list[Any]:
    """What another process needs to open a file that has no name."""
    status = os.fstat(file.fileno())
    return [f"/proc/{os.getpid()}/fd/{file.fileno()}", status.st_dev, status.st_ino]


def open_at(path: str, *identity: int) -> IO[bytes]:
    status = os.stat(path)
    if (status.st_dev, status.st_ino) != identity:  # the path may since have gone to a stranger's file
        raise FileNotFoundError(2, "its process has closed it")
    return open(path, "r+b", buffering=0)


def _host() -> list[object]:
    """Equal for processes that can open each other's files and sockets. Host names do not show that."""
    spaces = [os.stat(f"/proc/thread-self/ns/{kind}").st_ino for kind in ("pid", "net")]
    return [Path("/proc/sys/kernel/random/boot_id").read_text(), *spaces, os.geteuid()]


class Peers:
    """`with peers as page` holds the page's lock."""

    def __init__(self, store: dist.Store, group: str, rank: int, size: int) -> None:
        self.group, self.rank, self.size, self._store = group, rank, size, store
        self.page: Any = None
        self._address: list[Any] | None = None
        self.introduced_at: list[Position] = []  # by each rank, the last time

    def describe(self, call: object) -> str:
        return f"{call} in group {self.group!r}"

    def introduce(self, position: Position) -> None:
        """Let the peers find this rank. It waits for nobody."""
        note: dict[str, object]
        try:
            if self.rank == 0 and self._address is None:
                file = open(os.memfd_create("tpbackend"), "r+b", buffering=0)  # noqa: SIM115 - it outlives the call
                file.truncate(ctypes.sizeof(Page))
                self._map(file, address_of(file))
                self.page.size = self.size
                semaphores.create(self._lock, 1)
                for each in self.page.ranks:
                    semaphores.create(ctypes.addressof(each.wake), 0)
            note = {"host": _host(), "page": self._address, "position": position}
        except OSError as error:
            note = {"problem": f"cannot share memory with its peers ({error.strerror})"}
        self._store.set(str(self.rank), json.dumps(note))

    def strangers(self) -> list[int]:
        """The ranks that have not introduced themselves."""
        return [rank for rank in range(self.size) if not self._store.check([str(rank)])]

    def find_page(self) -> bool:
        """Ask again until the ranks have met on it, since the store may hold the notes of an earlier group."""
        if self.strangers():
            return False
        notes = [json.loads(self._store.get(str(rank))) for rank in range(self.size)]
        for rank, note in enumerate(notes):
            if problem := note.get("problem"):
                raise UnavailableError(f"rank {rank} {problem}")
            if note["host"] != notes[0]["host"]:
                raise UnavailableError(f"rank {rank} is on another host than rank 0, or in another container")
        self.introduced_at = [note["position"] for note in notes]
        try:
            if (address := notes[0]["page"]) != self._address:
                self._map(open_at(*address), address)
        except FileNotFoundError:
            return False
        except OSError as error:
            self._store.set(str(self.rank), json.dumps({"problem": f"cannot map a peer's memory ({error.strerror})"}))
            return self.find_page()
        return True

    def _map(self, file: IO[bytes], address: list[Any]) -> None:
        self.page = Page.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(Page), mmap.MAP_SHARED | mmap.MAP_POPULATE))
        self.me, self._lock = self.page.ranks[self.rank], ctypes.addressof(self.page.lock)
        self._file, self._address = file, address
        # The system lifts this lock when the process ends, however it ends, and forked workers do not inherit it.
        fcntl.lockf(file, fcntl.LOCK_EX, 1, self.rank)

    def close(self) -> None:
        if self.page is not None:
            self._file.close()

    def __enter__(self) -> Any:
        while not semaphores.take(self._lock, POLL_S):
            self.check("a collective", list(range(self.size)))  # one may have died with the lock
        return self.page

    def __exit__(self, *_: object) -> None:
        semaphores.post(self._lock)

    def sleep(self) -> None:
        """Until a peer calls `wake`, or for a short while."""
        semaphores.take(ctypes.addressof(self.me.wake), POLL_S)

    def wake(self) -> None:
        for each in self.page.ranks[: self.size]:
            if each.waiting or each.complete or each.accepted:
                semaphores.post(ctypes.addressof(each.wake))

    def fail(self, cause: str) -> None:
        """Tell the peers that this rank is out of step for good."""
        if self.page is not None and not self.me.failure:
            self.me.failure = cause.encode()[: TEXT_BYTES - 1]

    def lost(self) -> dict[int, str]:
        """The peers that will make no more calls, each with what became of it."""
        found = {}
        for rank, each in enumerate(self.page.ranks[: self.size] if self.page else ()):
            if rank != self.rank and each.failure:
                found[rank] = f"failed: {each.failure.decode(errors='replace')}"
            elif rank != self.rank and each.joined:
                with contextlib.suppress(BlockingIOError, PermissionError, ValueError):  # it lives, or we have closed
                    fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
                    found[rank] = "died, or destroyed its process group"
        return found

    def check(self, call: str, awaited: list[int]) -> None:
        if lost := [f"rank {rank} {fate}" for rank, fate in self.lost().items() if rank in awaited]:
            raise PeerError(f"{call}: {'; '.join(lost)}")

    def wait(self, missing: Callable[[], list[int]], call: str, what: str, timeout_s: float, met: bool = True) -> None:
        """Until no rank is `missing`, which should itself wait for a moment.

        Until the ranks have `met`, the page may be that of an earlier group of this name, whose end is no loss.
        """
        deadline = time.monotonic() + timeout_s
        while ranks := missing():
            try:
                self.check(call, ranks if met else [])
            except PeerError:
                if missing() == ranks:  # a rank may do its part and then end
                    raise
            if time.monotonic() > deadline:
                raise PeerError(f"{call}: {name_ranks(ranks)} {what} {timeout_s:g} s")


class Rendezvous:
    """All ranks of a group, while they set up a workspace for a call."""

    def __init__(self, peers: Peers, call: str, timeout_s: float) -> None:
        self.peers, self.call, self.timeout_s = peers, call, timeout_s

    def exchange(self, note: Any) -> list[Any]:
        """Every rank's note, in rank order. No rank returns before all have called."""
        peers, number = self.peers, self.peers.me.round + 1

        def missing() -> list[int]:
            time.sleep(0.001)
            with peers as page:
                return [rank for rank in range(peers.size) if page.ranks[rank].round < number]

        with peers:
            peers.me.notes[number % 2].value, peers.me.round = json.dumps(note).encode(), number
        peers.wait(missing, self.call, "did not join in setting up the workspace within", self.timeout_s)
        return [json.loads(each.notes[number % 2].value) for each in peers.page.ranks[: peers.size]]

    def require(self, problem: str | None) -> None:
        """Raise on every rank if any has a problem."""
        for rank, text in enumerate(self.exchange(problem and problem[:300])):
            if text is not None:
                raise UnavailableError(f"rank {rank} {text}")

    @contextlib.contextmanager
    def on_all_ranks(self, failure: str, *errors: type[Exception]) -> Iterator[None]:
        """Raise on every rank if the block fails on any, with one of these errors."""
        problem = None
        try:
            yield
        except errors as error:
            problem = f"{failure} ({getattr(error, 'strerror', None) or error})"
        self.require(problem)
