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


def _size_text(row: Row) -> str:
    if row.bytes is None:
        return "?"
    power = min(max(row.bytes.bit_length() - 1, 0) // 10, 4)
    number = f"{row.bytes / 1024**power:.1f}".removesuffix(".0")
    return f"{'~' * row.dynamic}{number} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def cells(row: Row, root: str) -> list[str]:
    """The text in each of the `COLUMNS` but the outcome. Modules are named from `root` on."""
    group = (row.group or "?") + (f" ({row.ranks})" if row.ranks else "")
    module = row.module.removeprefix(f"{root}.") if root else row.module
    source = f"{os.path.basename(row.file)}:{row.line}" if row.file else ""
    return [row.phase, row.kind, str(row.count), group, _size_text(row), module, source]


def share_text(row: Row) -> str:
    """Nothing if all the matmuls beside the collective overlap it."""
    if row.overlap is None or row.overlap == 1:
        return ""
    if not row.fused_with:
        return " (none of the matmuls' work overlaps it)"
    percent = "under 1%" if row.overlap < 0.01 else f"{min(row.overlap, 0.99):.0%}"
    return f" ({percent} of the matmuls' work)"


def outcome_text(row: Row) -> str:
    if row.outcome == "fused":
        return (f"fused with {', '.join(row.fused_with)}" if row.fused_with else "fused") + share_text(row)
    return {"in place": "unfused, in place", "outside": "outside any graph"}.get(row.outcome, row.outcome)


def remarks(row: Row) -> list[tuple[str, str]]:
    """What does not fit in a cell, each with its label."""
    reason = "" if row._is_routine and row.fused_with else row.reason
    texts = {"how" if row.outcome == "fused" else "why": reason, "fix": row.fix, "estimate": row.estimate}
    return [(label, text) for label, text in texts.items() if text]


def call_text(call: Call) -> str:
    others = f", and {call.count - 1:,} more like it" if call.count > 1 else ""
    return f"{call.call}{others}: {call.reason}"


def path_text(call: Call) -> str:
    return f"fallback to {call.path}" if call.fallback else call.path


def _aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    columns = []
    for name, texts in zip(COLUMNS, zip(*lines, strict=True), strict=True):
        column = list(map(printable, (name, *texts)))
        pad, width = str.rjust if name in NUMBERS else str.ljust, max(map(len, column))
        columns.append([pad(text, width) for text in column])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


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
    lines = []
    for row in report.rows:
        said = tuple(remarks(row))
        mark = f" [{numbers.setdefault(said, len(numbers) + 1)}]" if said else ""
        lines.append([*cells(row, root), outcome_text(row) + mark])
    parts = [[report.summary + (f" Modules are those of {printable(root)}" if root else "")]]
    if report.rows:
        parts.append(_aligned(lines))
    footnotes = []
    for said, number in numbers.items():
        for at, (label, text) in enumerate(said):
            mark = "" if at else f"[{number}]"
            footnotes.append(_wrapped(f"{mark:5}{label}: ", text))
    parts.append(footnotes)
    if report.calls:
        parts.append(["At run time:", *(_wrapped(f"  {path_text(call)}: ", call_text(call)) for call in report.calls)])
    parts.append([_wrapped("", note) for note in report.notes])
    return "\n\n".join("\n".join(part) for part in parts if part)
