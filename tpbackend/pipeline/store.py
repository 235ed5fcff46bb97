"""The one store of records. They reach it through Inductor's cache entries, since a hit skips the passes."""

import contextlib
import pickle
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..compat.inductor import replayed_counter
from .locations import Program
from .records import Entry, Record

_PREFIX = "tpbackend record "
MOST_GRAPHS = 256  # of which the report keeps all details


@dataclass(frozen=True)
class Decision:
    phase: str  # "forward", "backward" or "inference"
    collective: str  # its node's name in the graph
    kind: str  # such as "all_gather"
    group: str | None
    outcome: str  # "fused", "in place" or "left"
    reason: str  # what each pass that looked at it had to say

    @classmethod
    def of(cls, phase: str, entry: Entry) -> "Decision":
        return cls(phase, entry.name, entry.kind, entry.group, entry.final.outcome, entry.reason)

    def __str__(self) -> str:
        return f"{self.phase} {self.kind}: {self.outcome} ({self.reason})"


unclaimed: deque[Record] = deque(maxlen=MOST_GRAPHS)  # from `optimize` and `inductor_configs`
_entries: list[tuple[str, Entry]] = []  # of all records, with their phases


class _Collector(threading.local):
    program: Program | None = None  # that is being compiled
    listeners: tuple[Callable[[Record], object], ...] = (unclaimed.append,)
    dry_run: bool = False


_collector = _Collector()


def publish(record: Record) -> None:
    """Put the record in a counter that Inductor caches with the graph, where it stays until `collect` takes it."""
    program = _collector.program
    positions = [program.positions.get(each) if program else None for each in record.locations]
    token = uuid.uuid4().hex  # keeps equal graphs apart
    replayed_counter()[_PREFIX + pickle.dumps((token, program and program.digest, positions, record)).hex()] += 1


def collect() -> None:
    counter, program = replayed_counter(), _collector.program
    for key in [key for key in list(counter) if key.startswith(_PREFIX)]:
        _, digest, positions, record = pickle.loads(bytes.fromhex(key.removeprefix(_PREFIX)))
        if program:
            pairs = zip(record.locations, positions, strict=True)
            record.locations = {each: program.present(each, position, digest) for each, position in pairs}
        for _ in range(counter.pop(key, 0)):
            _entries.extend((record.phase, entry) for entry in record.entries.values() if not _collector.dry_run)
            for listener in _collector.listeners:
                listener(record)


@contextlib.contextmanager
def collecting(
    program: Program | None, *listeners: Callable[[Record], object], dry_run: bool = False
) -> Iterator[None]:
    """The listeners get the records of the graphs that are compiled or loaded meanwhile."""
    collect()
    outer = dict(vars(_collector))
    vars(_collector).update(program=program, listeners=listeners, dry_run=dry_run)
    try:
        yield
    finally:
        collect()
        vars(_collector).clear()
        vars(_collector).update(outer)


def decisions(*, clear: bool = False) -> list[Decision]:
    """A decision for each collective of each graph that this process has compiled or loaded from the cache.

    Layers that share compiled code count once, and a backward graph appears once it has run. With `clear`, the next
    call returns only newer decisions.
    """
    collect()
    found = [Decision.of(*each) for each in _entries]
    del _entries[: len(found) * clear]
    return found
