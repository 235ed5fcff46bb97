"""The report as text for a terminal."""

import os
import textwrap
from collections.abc import Sequence
from itertools import takewhile

from .rows import Call, Contents, Row

COLUMNS = ("phase", "collective", "count", "group (ranks)", "bytes", "module", "source", "outcome")
NUMBERS = ("count", "bytes")
_WIDTH = 118


def printable(text: str) -> str:
    """Names and paths come from the user, and must not move the cursor."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def size_text(row: Row) -> str:
    if row.bytes is None:
        return "?"
    power = min(max(row.bytes.bit_length() - 1, 0) // 10, 4)
    number = f"{row.bytes / 1024**power:.1f}".removesuffix(".0")
    return f"{'~' * row.dynamic}{number} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def group_text(row: Row) -> str:
    return (row.group or "?") + (f" ({row.ranks})" if row.ranks else "")


def module_text(row: Row, root: str) -> str:
    return row.module.removeprefix(f"{root}.") if root else row.module


def source_text(row: Row) -> str:
    return f"{os.path.basename(row.file)}:{row.line}" if row.file else ""


def outcome_text(row: Row) -> str:
    if row.outcome == "fused":
        return f"fused with {', '.join(row.fused_with)}" if row.fused_with else "fused"
    return {"in place": "unfused, in place", "outside": "outside any graph"}.get(row.outcome, row.outcome)


def remarks(row: Row) -> list[tuple[str, str]]:
    """What does not fit in a cell, each with its label."""
    texts = {
        "how" if row.outcome == "fused" else "why": "" if row._is_routine and row.fused_with else row.reason,
        "fix": row.fix,
    }
    return [(label, text) for label, text in {**texts, "estimate": row.estimate}.items() if text]


def call_text(call: Call) -> str:
    others = f", and {call.count - 1:,} more like it" if call.count > 1 else ""
    return f"{call.call}{others}: {call.reason}"


def path_text(call: Call) -> str:
    return f"fallback to {call.path}" if call.fallback else call.path


def _aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [">" if name in NUMBERS else "<" for name in cells[0]]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths, strict=True)).rstrip()
        for line in cells
    ]


def _wrapped(lead: str, text: str) -> str:
    indents = {"initial_indent": lead, "subsequent_indent": " " * len(lead)}
    return textwrap.fill(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def common_root(rows: Sequence[Row]) -> str:
    """What all the rows' modules begin with, and which is said once."""
    columns = zip(*(row.module.split(".")[:-1] for row in rows), strict=False)
    shared = takewhile(lambda column: len(set(column)) == 1, columns)
    return ".".join(column[0] for column in shared) if len(rows) > 1 else ""


def table(report: Contents) -> str:
    root, numbers = common_root(report.rows), dict[tuple[tuple[str, str], ...], int]()
    lines = [COLUMNS]
    for row in report.rows:
        said = tuple(remarks(row))
        mark = f" [{numbers.setdefault(said, len(numbers) + 1)}]" if said else ""
        where = (module_text(row, root), source_text(row))
        cells = (row.phase, row.kind, str(row.count), group_text(row), size_text(row), *where, outcome_text(row) + mark)
        lines.append(cells)
    parts = [[report.summary + (f" Modules are those of {printable(root)}" if root else "")]]
    if report.rows:
        parts.append(_aligned(lines))
    if numbers:
        marked = [
            ("" if at else f"[{number}]", *each) for said, number in numbers.items() for at, each in enumerate(said)
        ]
        parts.append([_wrapped(f"{mark:5}{label}: ", text) for mark, label, text in marked])
    if report.calls:
        parts.append(["At run time:", *(_wrapped(f"  {path_text(call)}: ", call_text(call)) for call in report.calls)])
    if report.notes:
        parts.append([_wrapped("", note) for note in report.notes])
    return "\n\n".join("\n".join(part) for part in parts)
