"""The report as one HTML page. It has no script and loads nothing."""

import html
from collections import Counter
from collections.abc import Iterator, Sequence

from ..pipeline.locations import Location
from ..pipeline.records import DrawnNode, Record
from . import table
from .drawing import Box, arrange, boxes_of, is_minor
from .rows import Contents, Drawing, Row, matmul_name

_CHARACTER, _PADDING, _LONGEST_LABEL = 6.7, 9, 40  # pixels, pixels and characters
_LINE, _BETWEEN_LEVELS = 15, 20

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --faint: #5d6673; --rule: #d5dae0; --paper: #fff; --other: #f3f5f7;
  --fused: #d3f2dc; --fused-ink: #14632f; --unfused: #ffe6c7; --unfused-ink: #8a4500; --matmul: #dbe9fd;
  --matmul-ink: #1d4f9c; }
@media (prefers-color-scheme: dark) { :root { --ink: #e3e8ee; --faint: #9aa5b1; --rule: #3a424d; --paper: #14181d;
  --other: #20262d; --fused: #153a22; --fused-ink: #7fdc9c; --unfused: #472c0c; --unfused-ink: #ffc078;
  --matmul: #172f52; --matmul-ink: #93bbf7; } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1400px;
  margin: 24px auto; padding: 0 24px; }
h1 { font-size: 21px; margin: 0 0 2px; } h2, summary { font-size: 16px; font-weight: 600; margin: 24px 0 8px; }
h3 { font-size: 13px; margin: 0 0 8px; color: var(--faint); } summary { cursor: pointer; }
p { margin: 4px 0; } code, svg { font: 11px "DejaVu Sans Mono", Menlo, Consolas, monospace; } code { font-size: 12px; }
.faint, th { color: var(--faint); } .scroll { overflow-x: auto; margin-top: 12px; }
table { border-collapse: collapse; width: 100%; font-size: 13px; }
th, td { text-align: left; vertical-align: baseline; padding: 4px 14px 4px 0; white-space: nowrap; }
td { border-top: 1px solid var(--rule); } td:last-child { white-space: normal; } .number { text-align: right; }
.remarks td { border: 0; padding-top: 0; overflow-wrap: anywhere; } .remarks p { margin: 0; }
.tag { border-radius: 4px; padding: 1px 7px; white-space: nowrap; }
.fused { background: var(--fused); color: var(--fused-ink); } .other { background: var(--other); color: var(--faint); }
.unfused { background: var(--unfused); color: var(--unfused-ink); }
.matmul { background: var(--matmul); color: var(--matmul-ink); }
.pair { display: flex; gap: 16px; margin-top: 10px; } @media (max-width: 900px) { .pair { flex-direction: column; } }
.pair > div { flex: 1 1 auto; min-width: 0; overflow-x: auto; border: 1px solid var(--rule); border-radius: 6px;
  padding: 10px 14px; }
svg { display: block; margin: auto; max-width: 100%; height: auto; }
path { fill: none; stroke: var(--faint); stroke-opacity: .7; }
rect { stroke: currentColor; stroke-opacity: .45; fill: var(--other); } g:hover rect { stroke-opacity: 1; }
.fused rect { fill: var(--fused); } .unfused rect { fill: var(--unfused); } .matmul rect { fill: var(--matmul); }
text { fill: currentColor; text-anchor: middle; } g:not(.other) text:first-of-type { font-weight: bold; }
"""
_LEGEND = {"unfused": "collective", "matmul": "matmul", "fused": "fused", "other": "other nodes"}


def _text(text: str) -> str:
    return html.escape(table.printable(text))


def _tag(style: str, text: str) -> str:
    return f'<span class="tag {style}">{_text(text)}</span>'


def _row(row: Row, root: str) -> Iterator[str]:
    fused = row.outcome == "fused"
    outcome = _tag("fused", "fused") if fused else _tag("unfused", table.outcome_text(row))
    partners = f" with <code>{_text(', '.join(row.fused_with))}</code>" if row.fused_with else ""
    partners += _text(table.share_text(row))
    phase, kind, count, group, size, module, source = map(_text, table.cells(row, root))
    hover = f"{_text(row.file)}:{row.line}&#10;{_text(row.code)}"
    yield (
        f"<tr><td>{phase}</td><td>{kind}</td><td class=number>{count}</td><td>{group}</td><td class=number>{size}</td>"
        f'<td><code>{module}</code></td><td><code title="{hover}">{source}</code></td><td>{outcome}{partners}</td></tr>'
    )
    lines = [f"<p><b>{label.capitalize()}:</b> {_text(text)}</p>" for label, text in table.remarks(row)]
    if row.code and not fused:
        lines.insert(0, f"<p class=faint><code>{_text(row.code)}</code></p>")
    if lines:
        yield f"<tr class=remarks><td></td><td colspan=7>{''.join(lines)}</td></tr>"


def _label(box: Box, record: Record) -> tuple[str, list[str], list[str]]:
    """A box's CSS class, its lines of text, and the lines that hovering shows."""
    node = box.nodes[0]
    if is_minor(node):
        counts = Counter(each.operator.removesuffix("_tensor") for each in box.nodes)
        computed = [each.operator for each in box.nodes if each.role == "other"]
        names = list(dict.fromkeys(computed)) or [name for name in counts if name != "getitem"]
        names = [name.replace("convert_element_type", "cast") for name in names]
        every = ", ".join(f"{count} {name}" for name, count in counts.items())
        return "other", [", ".join(names[:3]) + ", …" * (len(names) > 3)], [every]
    location, entry = record.locations[node.location or Location()], node.entry
    details = [f"{node.name} {node.shape}", location.module, location.place, location.code]
    if node.role == "matmul":
        return "matmul", [f"{node.operator} {location.linear}" if location.linear else node.name], details
    if node.role == "attention":
        return "other", ["attention" + " backward" * ("backward" in node.operator)], details
    if node.role == "collective" and entry:
        return "unfused", [entry.kind, node.shape and f"to {node.shape}"], [*details, entry.reason]
    names = [matmul_name(name, record.locations[at]) for name, at in entry.matmuls] if entry else []
    return "fused", [node.operator, *filter(None, [", ".join(dict.fromkeys(names))])], details


def _svg(nodes: Sequence[DrawnNode], record: Record) -> str:
    boxes = boxes_of(nodes)
    labels = {box: _label(box, record) for box in boxes}
    for box, (_, lines, _) in labels.items():
        lines[:] = [line if len(line) <= _LONGEST_LABEL else "…" + line[1 - _LONGEST_LABEL :] for line in lines]
        box.width = max(map(len, lines)) * _CHARACTER + 2 * _PADDING
    if not boxes:
        return ""
    levels = arrange(boxes)
    spans: dict[Box, tuple[float, float]] = {}  # each box's top and bottom
    y = 1.0
    for level in levels:
        heights = {box: len(labels[box][1]) * _LINE + 7 for box in level if box.nodes}
        tallest = max(heights.values(), default=0)
        for box in level:
            margin = (tallest - heights.get(box, tallest)) / 2
            spans[box] = (y + margin, y + tallest - margin)
        y += tallest + _BETWEEN_LEVELS
    left = min(box.x - box.width / 2 for box in spans) - 1
    width, height = max(box.x + box.width / 2 for box in spans) + 1 - left, y - _BETWEEN_LEVELS + 1

    edges, shapes = [], []
    for box, (top, bottom) in spans.items():
        for source in box.inputs:
            start, end = _port(source, box.x), _port(box, source.x)
            middle = (spans[source][1] + top) / 2
            edges.append(f"M{start:.0f} {spans[source][1]}C{start:.0f} {middle} {end:.0f} {middle} {end:.0f} {top}")
        if not box.nodes:
            edges.append(f"M{box.x:.0f} {top}V{bottom}")
            continue
        style, lines, details = labels[box]
        numbered = enumerate(lines, 1)
        texts = [f'<text x="{box.x:.0f}" y="{top + _LINE * number}">{_text(line)}</text>' for number, line in numbered]
        shapes.append(
            f'<g class="{style}"><title>{"&#10;".join(map(_text, filter(None, details)))}</title><rect rx="5"'
            f' x="{box.x - box.width / 2:.0f}" y="{top}" width="{box.width:.0f}" height="{bottom - top}"/>'
            f"{''.join(texts)}</g>"
        )
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="{left:.0f} 0 {width:.0f} {height:.0f}"'
    # It shrinks a little to fit, and then scrolls.
    return f'<svg {size} style="min-width: {width * 0.75:.0f}px"><path d="{"".join(edges)}"/>{"".join(shapes)}</svg>'


def _port(box: Box, towards: float) -> float:
    """Where an edge meets a box."""
    reach = max(box.width / 2 - _PADDING, 0)
    return min(max(box.x + (towards - box.x) / 2, box.x - reach), box.x + reach)


def _drawing(drawing: Drawing, *, opened: bool) -> str:
    record = drawing.record
    title = f"{record.phase.capitalize()} graph" + (f" of {drawing.title}" if drawing.title else "")
    legend = " ".join(_tag(style, text) for style, text in _LEGEND.items())
    rest = f" The graph goes on for {record.undrawn:,} more nodes." if record.undrawn else ""
    graphs = {"Before": record.before, "After": record.after}
    halves = [f"<div><h3>{name}</h3>{_svg(nodes, record)}</div>" for name, nodes in graphs.items()]
    return (
        f"<details{' open' * opened}><summary>{_text(title)}</summary><p class=faint>{legend} Data flows down."
        f" Hover over a box for its source.{rest}</p><div class=pair>{''.join(halves)}</div></details>"
    )


def page(report: Contents) -> str:
    root = table.common_root(report.rows)
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>tpbackend report</title><style>{_STYLE}</style></head><body><h1>{_text(report.summary)}</h1>",
        f"<p class=faint>Modules are those of <code>{_text(root)}</code></p>" if root else "",
        *(f"<p class=faint>{_text(note)}</p>" for note in report.notes),
    ]
    if report.rows:
        heads = [f"<th{' class=number' * (name in table.NUMBERS)}>{name}</th>" for name in table.COLUMNS]
        rows = [line for row in report.rows for line in _row(row, root)]
        parts += [f"<div class=scroll><table><tr>{''.join(heads)}</tr>", *rows, "</table></div>"]
    if report.calls:
        parts.append("<h2>At run time</h2>")
    for call in report.calls:
        tag = _tag("unfused" if call.fallback else "other", table.path_text(call))
        parts.append(f"<p>{tag} {_text(table.call_text(call))}</p>")
    parts += [_drawing(drawing, opened=number < 2) for number, drawing in enumerate(report._drawings)]
    return "\n".join([*filter(None, parts), "</body></html>"])
