"""Lay out a graph: a box for each collective and matmul, and one for each run of other nodes between them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ..pipeline.records import DrawnNode

_GAP = 14.0
_SWEEPS = 6


@dataclass(eq=False)
class Box:
    """A box without nodes is a point that an edge passes through on its way down."""

    nodes: list[DrawnNode]
    level: int = 0
    inputs: list["Box"] = field(default_factory=list)
    readers: list["Box"] = field(default_factory=list)
    width: float = 0.0
    x: float = 0.0  # of its centre


def is_minor(node: DrawnNode) -> bool:
    return node.role in ("move", "other")


def _link(source: Box, reader: Box) -> None:
    if source is not reader and source not in reader.inputs:
        reader.inputs.append(source)
        source.readers.append(reader)


def boxes_of(nodes: Sequence[DrawnNode]) -> list[Box]:
    """Minor nodes share a box if they touch, and follow equally many major ones. So the boxes form no cycle."""
    depths: list[int] = []
    leaders = list(range(len(nodes)))
    shown: list[bool] = []  # all but the views of the graph's inputs

    def leader(at: int) -> int:
        while leaders[at] != at:
            leaders[at] = leaders[leaders[at]]
            at = leaders[at]
        return at

    for at, node in enumerate(nodes):
        depths.append(max((depths[each] + (not is_minor(nodes[each])) for each in node.inputs), default=0))
        shown.append(node.role != "move" or any(shown[each] for each in node.inputs))
        for each in node.inputs:
            if shown[each] and is_minor(node) and is_minor(nodes[each]) and depths[each] == depths[at]:
                leaders[leader(each)] = leader(at)

    boxes: dict[int, Box] = {}
    visible = [at for at in range(len(nodes)) if shown[at]]
    for at in sorted(visible, key=lambda at: (depths[at], not is_minor(nodes[at]))):
        boxes.setdefault(leader(at), Box([])).nodes.append(nodes[at])
    for at, node in enumerate(nodes):
        for each in filter(shown.__getitem__, node.inputs):
            _link(boxes[leader(each)], boxes[leader(at)])
    return _without_clutter(list(boxes.values()))


def _without_clutter(boxes: list[Box]) -> list[Box]:
    """A box that only reshapes says nothing, nor does a side branch far from any matmul. Waits and copies stay."""
    kept = []
    for box in boxes:
        views = all(node.role == "move" and node.operator not in ("wait_tensor", "cat", "clone") for node in box.nodes)
        near = {each.nodes[0].role for each in (box, *box.readers)}
        if views or (not box.inputs and near <= {"move", "other", "attention"}):
            for source in box.inputs:
                source.readers.remove(box)
            for reader in box.readers:
                reader.inputs.remove(box)
                for source in box.inputs:
                    _link(source, reader)
        else:
            kept.append(box)
    return kept


def arrange(boxes: Sequence[Box]) -> list[list[Box]]:
    """Give boxes, which have their widths and follow their inputs, levels and places. Returns those of each level."""
    for box in boxes:
        box.level = max((source.level + 1 for source in box.inputs), default=0)
    for box in reversed(boxes):
        if box.readers and not box.inputs:
            box.level = min(reader.level for reader in box.readers) - 1
    rows: dict[int, list[Box]] = defaultdict(list)
    for box in boxes:
        rows[box.level].append(box)
    for box in boxes:
        # The long edges from one box share their way down.
        far, last = sorted((r for r in box.readers if r.level > box.level + 1), key=lambda r: r.level), box
        for reader in far:
            box.readers.remove(reader)
            reader.inputs.remove(box)
            while last.level + 1 < reader.level:
                _link(last, point := Box([], last.level + 1))
                rows[point.level].append(last := point)
            _link(last, reader)
    levels = [rows[level] for level in sorted(rows)]
    for sweep in range(2 * _SWEEPS + 1):
        for row in reversed(levels) if sweep % 2 else levels:
            _place(row, downwards=sweep % 2 == 0)
    return levels


def _place(row: list[Box], *, downwards: bool) -> None:
    """As near to its neighbours as each can be without overlap: boxes that would overlap move as one block."""
    wishes = {}
    for box in row:
        neighbours = box.inputs if downwards else box.readers
        wishes[box] = fmean(each.x for each in neighbours) if neighbours else box.x
    row.sort(key=wishes.__getitem__)
    offsets, edge = [], 0.0
    for box in row:
        offsets.append(edge + box.width / 2)
        edge += box.width + _GAP
    blocks: list[list[float]] = []  # of the shifts that their boxes wish for
    for box, offset in zip(row, offsets, strict=True):
        blocks.append([wishes[box] - offset])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    shifts = [fmean(block) for block in blocks for _ in block]
    for box, offset, shift in zip(row, offsets, shifts, strict=True):
        box.x = offset + shift
