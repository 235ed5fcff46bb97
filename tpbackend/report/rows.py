"""What a report holds."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..pipeline.locations import Location
from ..pipeline.records import Record


class Cause(NamedTuple):
    """Why code is in another graph than its neighbour, or in none."""

    text: str
    fix: str
    is_break: bool = True


class Origin(NamedTuple):
    """Where a graph from Dynamo comes from."""

    function: tuple[str, int] | None = None  # its file and first line
    caller: Location = Location()  # stands in for a node with no line of the user's
    owner: str = ""  # the class of the module that was running
    root: str = "self"  # how the paths of the nodes' modules name that one
    start: Cause | None = None  # why it begins where it does, unless the user asked for that
    end: Cause | None = None


class Drawing(NamedTuple):
    title: str
    record: Record


@dataclass(frozen=True)
class Row:
    """A collective, or the same one in several layers."""

    phase: str  # "forward", "backward" or "inference"
    kind: str
    count: int
    group: str | None
    ranks: int | None
    bytes: int | None  # of the whole tensor, each time
    dynamic: bool  # the size varies, and `bytes` is the one that the graph was first compiled for
    module: str
    file: str
    line: int
    code: str
    outcome: str  # "fused", "in place", "left" or "outside"
    fused_with: tuple[str, ...] = ()
    reason: str = ""
    fix: str = ""
    graph_break: str = ""
    estimate: str = ""
    overlap: float | None = None  # the share of `fused_with` in the work of the matmuls beside it
    _is_routine: bool = field(default=False, repr=False)  # the reason only names the matmuls


@dataclass(frozen=True)
class Call:
    """What a fused operator did when it ran, in one or more sizes."""

    call: str
    group: str
    path: str
    reason: str
    fallback: bool
    count: int


@dataclass(frozen=True, repr=False)
class Contents:
    rows: tuple[Row, ...]
    calls: tuple[Call, ...] = ()
    notes: tuple[str, ...] = ()
    _drawings: tuple[Drawing, ...] = field(default=(), compare=False)

    @property
    def summary(self) -> str:
        counts: Counter[str] = Counter()
        for row in self.rows:
            counts[row.outcome] += row.count
        if not counts:
            return "No collectives."
        names = {"in place": "unfused in place", "left": "left", "outside": "outside any graph"}
        parts = [f"{counts['fused']:,} of {counts.total():,} collectives fused"]
        parts += [f"{counts[outcome]:,} {name}" for outcome, name in names.items() if counts[outcome]]
        fell_back = any(call.fallback for call in self.calls)
        return ", ".join(parts) + (". Some fused ones fall back to the plain collective." if fell_back else ".")


def matmul_name(operator: str, location: Location) -> str:
    return location.linear or operator + (f" at {location.place}" if location.file else "")
