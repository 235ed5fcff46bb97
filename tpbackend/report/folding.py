"""Turn records into a report's rows, and fold those of repeated layers."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from ..compat.distributed import find_group
from ..pipeline.records import Entry, Record
from ..runtime.journal import Event
from .experts import with_advice_on_experts
from .rows import Call, Contents, Drawing, Origin, Row, matmul_name

C = TypeVar("C", bound=Contents)

_PHASES = ("forward", "inference", "backward")
_MOST_DRAWINGS = 24
_MOST_BREAKS = 10


def _common(names: Iterable[str]) -> str:
    columns = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _row(entry: Entry, record: Record, origin: Origin, owner: str) -> Row:
    location, final = record.locations[entry.location], entry.final
    reason, fix, graph_break = entry.reason, final.fix, ""
    obstacle = next((record.locations[note.obstacle] for note in entry.notes if note.obstacle), None)
    if final.edge:
        cause = (origin.end if final.edge == "end" else None) or origin.start
        crossing = "its result leaves the graph" if entry.kind == "all_gather" else "its input comes into the graph"
        if cause:
            reason, fix, graph_break = f"{reason}; {crossing}, because of {cause.text}", cause.fix, cause.text
        else:
            reason, fix = f"{reason}; {crossing}", "if a matmul lies beyond the compiled code, compile the two together"
    elif obstacle and obstacle.file and fix:
        fix += f" (see {obstacle.place})"
    matmuls = tuple(dict.fromkeys(matmul_name(name, record.locations[at]) for name, at in final.matmuls))
    for note in entry.notes if entry.matmuls else ():
        if note.fix is None and note.nodes:  # the user knows the layers, and not the nodes
            reason = reason.replace(f"with {', '.join(note.nodes)}", f"with {', '.join(matmuls)}")
    ranks = entry.ranks or (group.size() if (group := find_group(entry.group)) else None)
    module, source = location.module, location if location.file else origin.caller
    if f"{module or origin.root}.".startswith(f"{origin.root}."):
        module = (owner + module.removeprefix(origin.root)).lstrip(".")
    what = (record.phase, entry.kind, 1, entry.group, ranks, entry.bytes, entry.dynamic)
    outcome = (final.outcome, matmuls, reason, fix, graph_break, entry.estimate, final.overlap)
    return Row(*what, module, source.file, source.line, source.code, *outcome, all(n.is_routine for n in entry.notes))


def _unnumbered(path: str) -> str:
    parts = path.split(".")
    return ".".join(part.rstrip("_0123456789") if part.rpartition("_")[2].isdigit() else part for part in parts)


def _likeness(row: Row, nodes: Iterable[str] = ()) -> Row:
    """Rows of different layers differ only in the numbers of their modules, and in the names of their nodes."""
    reason, fix = row.reason, row.fix
    for name in sorted([*nodes, *row.fused_with], key=len, reverse=True):
        reason, fix = reason.replace(name, _unnumbered(name)), fix.replace(name, _unnumbered(name))
    matmuls = tuple(map(_unnumbered, row.fused_with))
    return replace(row, module=_unnumbered(row.module), fused_with=matmuls, reason=reason, fix=fix)


class Folding:
    def __init__(self) -> None:
        # For rows that are alike: the first, their modules, and something that tells each from the others.
        self._folds: dict[Row, tuple[Row, dict[str, None], set[Hashable]]] = {}
        self._drawings: dict[Hashable, Drawing] = {}

    def add_row(self, row: Row, members: Iterable[Hashable], like: Row | None = None) -> None:
        _, modules, known = self._folds.setdefault(like or _likeness(row), (row, {}, set()))
        modules[row.module] = None
        known.update(members)

    def add_graph(self, origin: Origin, record: Record, layers: Sequence[Hashable], owner: str | None = None) -> None:
        """A layer that has several graphs with a like collective, since it was compiled again, counts once."""
        seen: Counter[Row] = Counter()
        for entry in record.entries.values():
            row = _row(entry, record, origin, origin.owner if owner is None else owner)
            like = _likeness(row, [name for note in (*entry.notes, *entry.final.notes) for name in note.nodes])
            seen[like] += 1
            self.add_row(row, [(layer, seen[like]) for layer in layers], like)
        title = origin.owner or record.locations[next(iter(record.entries.values())).location].place
        looks = (record.phase, title, *((node.operator, node.shape) for node in record.before))
        self._drawings.setdefault(looks, Drawing(title, record))

    def fused_groups(self) -> list[str]:
        return list(dict.fromkeys(row.group for row in self._folds if row.outcome == "fused" and row.group))

    def break_notes(self, origins: Iterable[Origin]) -> list[str]:
        """Notes on the graph breaks that no row names."""
        found = dict.fromkeys(cause.text for each in origins for cause in (each.start, each.end) if cause)
        named = {row.graph_break for row in self._folds}
        causes = [cause for cause in found if cause not in named]
        notes = [f"The compiled code is split by {cause}." for cause in causes[:_MOST_BREAKS]]
        return notes + [f"There are {len(causes) - _MOST_BREAKS} more graph breaks."] * (len(causes) > _MOST_BREAKS)

    def result(self, kind: type[C], events: Iterable[Event], notes: Iterable[str]) -> C:
        rows = [replace(row, module=_common(names), count=len(alike)) for row, names, alike in self._folds.values()]
        rows = sorted(with_advice_on_experts(rows), key=lambda row: _PHASES.index(row.phase))
        drawings = sorted(self._drawings.values(), key=lambda drawing: _PHASES.index(drawing.record.phase))
        notes = list(dict.fromkeys(notes))
        if len(drawings) > _MOST_DRAWINGS:
            notes.append(f"The page draws {_MOST_DRAWINGS} of the {len(drawings)} graphs.")
        groups = {row.group for row in rows}
        calls = _folded_calls([event for event in events if event.group in groups])
        return kind(tuple(rows), calls, tuple(notes), tuple(drawings[:_MOST_DRAWINGS]))


def _folded_calls(events: Sequence[Event]) -> tuple[Call, ...]:
    """Calls of one operator that took one path for one kind of reason are shown by the latest. Fallbacks come first."""
    folds: dict[Hashable, list[Event]] = {}
    forced = {event.call for event in events if event.fallback}  # whatever path was chosen for them
    for event in (each for each in events if each.fallback or each.call not in forced):
        folds.setdefault((event.group, event.operator, event.path, event.fallback), []).append(event)
    latest = {alike[-1]: len(alike) for alike in folds.values()}
    calls = [Call(e.call, e.group, str(e.path), e.reason, bool(e.fallback), count) for e, count in latest.items()]
    return tuple(sorted(calls, key=lambda call: not call.fallback))
