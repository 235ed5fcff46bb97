"""The report that users hold."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from ..pipeline import direct_calls
from ..pipeline.store import MOST_GRAPHS
from ..runtime import journal
from . import history
from .direct_rows import row_of
from .folding import Folding
from .page import page
from .rows import Contents
from .table import table

JSON_VERSION = 1


class Report(Contents):
    def __repr__(self) -> str:
        """The table, also at a prompt or in a notebook."""
        return table(self)

    def to_json(self) -> str:
        rows = [{name: value for name, value in asdict(row).items() if name[0] != "_"} for row in self.rows]
        calls = list(map(asdict, self.calls))
        return json.dumps({"version": JSON_VERSION, "rows": rows, "calls": calls, "notes": self.notes}, indent=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page that needs no other file if `path` ends in `.html`, or JSON if it ends in `.json`."""
        if (suffix := Path(path).suffix.lower()) not in (".html", ".htm", ".json"):
            raise ValueError(f"cannot tell the format of {os.fspath(path)!r}; end it in .html or .json")
        text = self.to_json() if suffix == ".json" else page(self)
        Path(path).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def last_report() -> Report:
    """The report on what this process has compiled or loaded from a cache, and on what its fused calls then did.

    It runs nothing and waits for nobody, so one rank may ask alone. `torch.compiler.reset()` forgets the graphs.
    """
    folding, compilations = Folding(), list(history.compilations())
    for compilation in compilations:
        layers = [*compilation.layers] or [hash(compilation.origin.function or compilation)]
        for number, record in enumerate(compilation.records):
            # The branches of a cond, and the like, are several graphs of one phase.
            branch = sum(other.phase == record.phase for other in compilation.records[:number])
            folding.add_graph(compilation.origin, record, [(layer, branch) for layer in layers])
    for number, (phase, entry) in enumerate(direct_calls.eager_entries()):
        folding.add_row(row_of(phase, entry), [number])
    notes = [] if compilations else ["Nothing was compiled with tpbackend in this process."]
    if len(compilations) == MOST_GRAPHS:
        notes.append(f"Only the last {MOST_GRAPHS} compilations are covered.")
    notes += folding.break_notes(each.origin for each in compilations)
    notes.append("Only tpbackend.explain sees the plain collectives that run outside graphs.")
    return folding.result(Report, list(journal.events), notes)
