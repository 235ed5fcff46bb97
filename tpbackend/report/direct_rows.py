"""The rows of the calls of `tpbackend.functional` that run outside graphs."""

from ..pipeline.records import Entry
from .rows import Row


def row_of(phase: str, entry: Entry) -> Row:
    what, at = (phase, entry.kind, 1, entry.group, entry.ranks, entry.bytes, entry.dynamic), entry.location
    return Row(*what, "", at.file, at.line, at.code, entry.outcome, (), entry.reason, entry.fix)
