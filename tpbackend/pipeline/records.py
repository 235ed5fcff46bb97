"""What is kept of one graph: the decision on each collective, and enough of the graph to draw it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch
from torch import fx

from ..compat.fx import CASTS, bytes_of, returned_to_caller, varies
from ..graph.chains import moves_after, moves_elements, operands, reachable
from ..graph.collectives import Collective, Kind, as_collective, collectives
from ..graph.experts import experts_before
from ..graph.matmuls import MATMULS, beside_matmul
from ..ops.bundle import MatmulAllReduceBundle
from ..ops.dispatch import operator_of
from ..ops.plans import estimate
from .locations import Location, location_of
from .options import Options
from .overlap import Overlap

MOST_DRAWN = 500  # nodes of a graph, which is two or three layers of a transformer
NO_PASS = "none: no built-in pass fuses this kind of collective"
FUSING_PASS = {
    "all_gather": "all_gather_matmul",
    "reduce_scatter": "matmul_reduce_scatter",
    "all_reduce": "matmul_all_reduce",
    "all_to_all": "all_to_all",
}


class Note(NamedTuple):
    """What one pass had to say of a collective."""

    source: str  # the pass's switch
    text: str
    nodes: tuple[str, ...] = ()  # the names of those that the text or the fix mentions
    fix: str | None = None  # if it left the collective
    obstacle: Location | None = None  # of the node that is in the way
    is_routine: bool = False  # it only names the fused matmuls


@dataclass
class Entry:
    """The decision on one collective."""

    name: str
    kind: str
    group: str | None
    ranks: int | None
    bytes: int | None  # of the whole tensor
    dynamic: bool
    location: Location
    outcome: str = "left"
    notes: list[Note] = field(default_factory=list)
    matmuls: list[tuple[str, Location]] = field(default_factory=list)  # that it is fused with, by operator
    overlap: float | None = None  # their share of the work of all the matmuls beside it that nothing else has taken
    merged_into: Entry | None = None
    on_purpose: bool = False  # it is to stay unfused, and `strict` accepts that
    group_obstacle: str = ""  # why its group will never fuse, if only that keeps it unfused
    fix: str = ""
    estimate: str = ""
    edge: str = ""  # "start" or "end" of the forward graph, if a matmul could only lie beyond that

    @property
    def final(self) -> Entry:
        return self.merged_into.final if self.merged_into else self

    @property
    def reason(self) -> str:
        if self.notes:
            return "; ".join(f"{note.source}: {note.text}" for note in self.notes)
        return "no pass that is switched on fuses it" if self.kind in FUSING_PASS else f"{self.kind} has no fused form"


class DrawnNode(NamedTuple):
    name: str
    operator: str
    role: str  # "collective", "fused", "matmul", "attention", "move" or "other"
    inputs: list[int]
    location: Location | None
    shape: str
    entry: Entry | None = None  # of the collective that it is, or stands for


class Record:
    """The decisions on one graph. It is made before the passes run, and finished after them."""

    def __init__(self, graph: fx.Graph, phase: str) -> None:
        self.phase = phase
        self.entries: dict[str, Entry] = {}
        # Where each location of the record is in the user's program. A cache hit may bring one from before an edit.
        self.locations: dict[Location, Location] = {}
        self.before: list[DrawnNode] = []
        self.after: list[DrawnNode] = []
        self.undrawn = 0  # how many nodes follow those of `before`
        self._calls: dict[fx.Node, Entry] = {}  # of fused operators
        self._overlaps: dict[str, Overlap] = {}  # by the name of the collective
        self._original: dict[fx.Node, None] = {}
        for collective in collectives(graph):
            self.entry(collective)

    def locate(self, node: fx.Node) -> Location:
        return self.locations.setdefault(location := location_of(node), location)

    def entry(self, collective: Collective) -> Entry:
        if (name := collective.name) not in self.entries:
            value, kind = collective.node.meta.get("val"), collective.kind.name.lower()
            tensors = [each for each in (value if isinstance(value, list | tuple) else [value]) if each is not None]
            if (size := bytes_of(tensors)) and kind.startswith("reduce_scatter"):
                size *= collective.ranks or 1
            what = (kind, collective.group, collective.ranks, size, any(map(varies, tensors)))
            self.entries[name] = Entry(name, *what, self.locate(collective.node))
        return self.entries[name]

    def link(self, call: fx.Node, collective: Collective) -> None:
        self._calls[call] = self.entry(collective)

    def fuse(self, collective: Collective, matmuls: Sequence[fx.Node]) -> None:
        entry = self.entry(collective)
        entry.outcome, entry.matmuls = "fused", [(operator_name(node), self.locate(node)) for node in matmuls]
        if matmuls or experts_before(collective.inputs[0]):
            self._overlaps[entry.name] = Overlap.of(collective, matmuls)

    def entry_at(self, node: fx.Node) -> Entry | None:
        return self.entry(collective) if (collective := as_collective(node)) else self._calls.get(node)

    def draw_before(self, graph: fx.Graph) -> None:
        self._original = dict.fromkeys(node for node in graph.nodes if node.op == "call_function")
        self.before = self._drawn(list(islice(self._original, MOST_DRAWN)))
        self.undrawn = len(self._original) - len(self.before)

    def finish(self, graph: fx.Graph, options: Options) -> None:
        """Afterwards the record holds no node, and can be stored."""
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        for node in filter(self._calls.__contains__, nodes):
            if options.fuse == "auto" and (op := operator_of(node, fake=True)) and op.paths and op.settings.ranks > 1:
                values = [each.meta["val"] for each in node.all_input_nodes]
                static = all(isinstance(value, torch.Tensor) and not varies(value) for value in values)
                text = estimate(op, values[0].device) if static else "chosen for each call, from its sizes"
                self._calls[node].estimate = text
        remaining, beside = set(nodes), set()
        while self._overlaps:
            name, overlap = self._overlaps.popitem()
            self.entries[name].overlap = overlap.share(remaining)
        for collective in collectives(graph):
            if beside_matmul(collective):
                beside.add(collective.name)
            else:
                self.entry(collective).edge = _edge(collective, self.phase)
        for entry in self.entries.values():
            entry.fix = "" if entry.outcome == "fused" else _fix(entry, options, self.phase, entry.name in beside)
        if self.undrawn:  # keep what has become of the nodes that were drawn
            drawn = set(islice(self._original, MOST_DRAWN))
            nodes = [node for node in nodes if node in drawn or node not in self._original]
            while nodes and nodes[-1] not in drawn:
                nodes.pop()
        self.after, self._calls, self._original = self._drawn(nodes[: 2 * MOST_DRAWN]), {}, {}

    def _drawn(self, nodes: Collection[fx.Node]) -> list[DrawnNode]:
        positions, drawn = {node: position for position, node in enumerate(nodes)}, []
        for node in nodes:
            operator, value = operator_name(node), node.meta.get("val")
            role = _role(node, operator)
            inputs = [positions[each] for each in node.all_input_nodes if each in positions]
            location, shape = None if role in ("move", "other") else self.locate(node), ""
            if location and isinstance(value, torch.Tensor):
                shape = f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"
            drawn.append(DrawnNode(node.name, operator, role, inputs, location, shape, self.entry_at(node)))
        return drawn


def operator_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "call").partition(".")[0]


def _role(node: fx.Node, operator: str) -> str:
    if node.target in MATMULS:
        return "matmul"
    if moves_elements(node) or operator == "getitem":
        return "move"
    if op := operator_of(node):
        return "fused" if op.paths or isinstance(op, MatmulAllReduceBundle) else "other"
    return "collective" if as_collective(node) else "attention" if "attention" in operator else "other"


def _fix(entry: Entry, options: Options, phase: str, is_beside_matmul: bool) -> str:
    if entry.kind.endswith("_coalesced"):
        return "if a matmul is beside one of its tensors, give that tensor a collective of its own"
    if (name := FUSING_PASS.get(entry.kind)) is None:
        return NO_PASS
    if not options.is_on(name):
        return f"switch the pass {name} on" + ", if a matmul is beside it" * (not is_beside_matmul)
    fixes = [note.fix for note in entry.notes if note.fix]
    asks_to_edit = any(note.obstacle and note.fix and not note.fix.startswith("none") for note in entry.notes)
    if phase == "backward" and asks_to_edit and not entry.on_purpose:
        fixes.append("autograd writes this graph, so that takes another forward, or a backward of your own")
    return "; ".join(fixes)


def _edge(collective: Collective, phase: str) -> str:
    """The value of `Entry.edge`. A backward graph runs from the forward graph's end to its start."""
    if collective.kind.name.lower() not in FUSING_PASS:
        return ""
    if collective.kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER) and collective.reduction not in ("sum", "avg"):
        return ""
    if collective.kind is Kind.ALL_GATHER:
        leaves = not returned_to_caller(collective.node.graph).isdisjoint(moves_after(collective.node))
        return "" if not leaves else "start" if phase == "backward" else "end"
    chain = reachable(collective.inputs[0], lambda n: operands(n) if moves_elements(n) or n.target in CASTS else [])
    if chain[0].op != "placeholder":
        return ""
    return "start" if phase != "backward" else "end" if chain[0].name.startswith("tangents") else ""
