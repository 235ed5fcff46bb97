"""What the report says of the calls of `tpbackend.functional`, on which no pass has decided."""

import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from ..compat.distributed import all_groups
from ..compat.fx import hint_of, varies
from ..ops.declaration import FusedOp
from ..ops.dispatch import instance, operator_of
from . import locations
from .locations import Location
from .records import Entry, Note, Record

Line = tuple[str, int]  # a file, and a line's number

PREFIX = "functional "  # of their ids
_MOST_SEEN = 4096


class _EagerCalls:
    def __init__(self) -> None:
        self.entries: dict[tuple[Line, str, str], Entry] = {}  # by line, phase and operator
        self.seen: set[Hashable] = set()  # the same with sizes, which spares later calls the work


_eager: weakref.WeakKeyDictionary[dist.ProcessGroup, _EagerCalls] = weakref.WeakKeyDictionary()


def users_line(depth: int) -> Line:
    """The search starts `depth` frames above the caller's, since looking at a frame takes time."""
    frame = sys._getframe(depth + 1)
    while not locations.is_users(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _is_direct(op: FusedOp | None) -> bool:
    return op is not None and op.settings.call_id.startswith(PREFIX)


def call_of(operator: Any, arguments: Sequence[Any]) -> FusedOp | None:
    """The call that a PyTorch operator makes, if it comes from one of the functions."""
    op = instance(operator, arguments) if operator.namespace == "tpbackend" else None
    return op if _is_direct(op) else None


def entry_for(op: FusedOp, location: Location) -> Entry:
    (kind, shape, dtype, *_), settings = op.message(), op.settings
    lengths: list[Any] = [*map(hint_of, shape), dtype.itemsize, settings.ranks if kind == "all_gather" else 1]
    size = None if None in lengths else torch.Size(lengths).numel()
    entry = Entry(op.name, kind, settings.group, settings.ranks, size, False, location, "fused", on_purpose=True)
    entry.notes.append(Note("tpbackend.functional", f"the program calls {op.name}"))
    if settings.path == "plain":
        entry.outcome, entry.fix = "left", "use bfloat16, float16, float32 or float8"
        entry.notes.append(Note("tpbackend.functional", f"{dtype} does not fuse"))
    return entry


def in_graph(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if _is_direct(operator_of(node))]


def add_to_record(graph: fx.Graph, record: Record) -> None:
    for node in in_graph(graph):
        op: Any = operator_of(node, fake=True)
        entry = record.entries[node.name] = entry_for(op, record.locate(node))
        entry.name, entry.dynamic = node.name, any(map(varies, node.meta["val"]))


def note_eager(op: FusedOp, group: dist.ProcessGroup, line: Line, phase: str, operand: torch.Tensor) -> None:
    """The sizes of `operand` tell calls from one line apart."""
    calls = _eager.get(group) or _eager.setdefault(group, _EagerCalls())
    if (key := (line, phase, op.name, operand.shape)) in calls.seen:
        return
    if len(calls.seen) >= _MOST_SEEN:
        calls.seen.clear()
    calls.seen.add(key)
    entry = entry_for(op, locations.users_line([(*line, None)]))
    first = calls.entries.setdefault(key[:3], entry)
    first.dynamic |= first.bytes != entry.bytes


def eager_entries() -> Iterator[tuple[str, Entry]]:
    """With their phases, for the groups that have not been destroyed."""
    for group in all_groups():
        for (_, phase, _), entry in list(_eager.get(group, _EagerCalls()).entries.items()):
            yield phase, entry
