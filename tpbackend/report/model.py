"""The report that users hold. This module imports no PyTorch."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .drawing import Sketch

JSON_VERSION = 1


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
class Report:
    rows: tuple[Row, ...]
    calls: tuple[Call, ...] = ()
    notes: tuple[str, ...] = ()
    _sketches: tuple[Sketch, ...] = field(default=(), compare=False)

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

    def __str__(self) -> str:
        from .table import table

        return table(self)

    __repr__ = __str__  # for a prompt or a notebook

    def to_json(self) -> str:
        rows, calls = ([asdict(each) for each in part] for part in (self.rows, self.calls))
        return json.dumps({"version": JSON_VERSION, "rows": rows, "calls": calls, "notes": self.notes}, indent=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page that needs no other file if `path` ends in `.html`, or JSON if it ends in `.json`."""
        from .page import page

        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".htm", ".json"):
            raise ValueError(f"cannot tell the format of {os.fspath(path)!r}; end it in .html or .json")
        text = self.to_json() if suffix == ".json" else page(self, self._sketches)
        Path(path).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
