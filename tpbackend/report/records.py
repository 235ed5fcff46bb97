"""What is kept of one graph, in a form that can travel with Inductor's cache entry."""

import json
import re
import uuid
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import fx

from ..compat.fx import CASTS, bytes_of, returned_to_caller, varies
from ..context import Entry, Ledger
from ..graph.chains import moves_after, moves_elements, operands, reachable
from ..graph.collectives import Collective, Kind, as_collective
from ..graph.matmuls import MATMULS, beside_matmul, is_fused
from . import Decision
from .sources import Program, Site, site_of

MOST_DRAWN = 500  # nodes of a graph, which is two or three layers of a transformer
_FUSING_PASS = {
    Kind.ALL_GATHER: "all_gather_matmul",
    Kind.REDUCE_SCATTER: "matmul_reduce_scatter",
    Kind.ALL_REDUCE: "matmul_all_reduce",
}
_DESCRIBED = re.compile(r"(\w+) \([\w.]+\)")  # as `refusals.describe` writes a node


class Item(NamedTuple):
    """A collective. Its sites are indices into its record's."""

    name: str
    kind: str
    group: str | None
    ranks: int | None
    bytes: int | None
    dynamic: bool
    outcome: str
    reason: str
    fix: str
    estimate: str
    site: int
    matmuls: list[tuple[str, int]]  # that it is fused with: each one's name and site
    obstacle: int | None  # the site of the node that the reason or the fix names
    edge: str  # "start" or "end" of the forward graph, if a matmul could only lie beyond that


class Step(NamedTuple):
    """A node of a drawing."""

    name: str
    operator: str
    role: str  # "collective", "fused", "matmul", "attention", "move" or "other"
    inputs: list[int]
    site: int | None
    shape: str


class Record(NamedTuple):
    phase: str
    items: list[Item]
    sites: list[Site]
    before: list[Step]
    after: list[Step]
    undrawn: int  # how many nodes follow those of `before`

    @property
    def decisions(self) -> list[Decision]:
        return [Decision(self.phase, i.name, i.kind, i.group, i.outcome, i.reason) for i in self.items]

    def dumps(self, program: Program | None) -> str:
        positions = [program.positions.get(site) if program else None for site in self.sites]
        # The token keeps equal graphs apart.
        return json.dumps([uuid.uuid4().hex, program and program.digest, positions, *self], separators=(",", ":"))

    @classmethod
    def loads(cls, text: str, program: Program | None) -> "Record":
        _, digest, positions, phase, items, sites, before, after, undrawn = json.loads(text)
        sites = [Site(*site) for site in sites]
        if program:
            sites = [program.present(site, at, digest) for site, at in zip(sites, positions, strict=True)]
        before, after = ([Step(*step) for step in steps] for steps in (before, after))
        return cls(phase, [Item(*item) for item in items], sites, before, after, undrawn)


def _role(node: fx.Node, operator: str) -> str:
    if node.target in MATMULS:
        return "matmul"
    if moves_elements(node) or operator == "getitem":
        return "move"
    if as_collective(node):
        return "collective"
    if is_fused(node):
        return "fused"
    return "attention" if "attention" in operator else "other"


def _shape(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return ""
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"


class Draft:
    """Made before the passes run, and finished after them."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._sites: dict[Site, int] = {}
        self._original = {node.name: node for node in graph.nodes if node.op == "call_function"}
        self._drawn = dict.fromkeys(islice(self._original.values(), MOST_DRAWN))
        self._before = self._steps(self._drawn)

    def _site(self, node: fx.Node) -> int:
        return self._sites.setdefault(site_of(node), len(self._sites))

    def _steps(self, nodes: Collection[fx.Node]) -> list[Step]:
        positions, steps = {node: position for position, node in enumerate(nodes)}, []
        for node in nodes:
            operator = getattr(node.target, "__name__", "call").partition(".")[0]
            role, inputs = (
                _role(node, operator),
                [positions[each] for each in node.all_input_nodes if each in positions],
            )
            details = (None, "") if role in ("move", "other") else (self._site(node), _shape(node.meta.get("val")))
            steps.append(Step(node.name, operator, role, inputs, *details))
        return steps

    def _successors(self) -> list[fx.Node]:
        """What has become of the nodes that were drawn."""
        nodes = [node for node in self._graph.nodes if node.op == "call_function"]
        if len(self._drawn) < len(self._original):
            nodes = [node for node in nodes if node in self._drawn or self._original.get(node.name) is not node]
            while nodes and nodes[-1] not in self._drawn:
                nodes.pop()
        return nodes[: 2 * MOST_DRAWN]

    def finish(self, phase: str, ledger: Ledger, switches: Mapping[str, bool]) -> Record:
        present = set(self._graph.nodes)
        items = {
            id(entry): self._item(collective, entry, phase, switches, collective.node in present)
            for collective, entry in ledger.items()
        }
        for entry in ledger.values():
            if entry.successor:
                heir = items[id(entry.final)]
                items[id(entry)] = items[id(entry)]._replace(matmuls=heir.matmuls, fix=heir.fix, edge=heir.edge)
        after, undrawn = self._steps(self._successors()), len(self._original) - len(self._drawn)
        return Record(phase, list(items.values()), list(self._sites), self._before, after, undrawn)

    def _item(
        self, collective: Collective, entry: Entry, phase: str, switches: Mapping[str, bool], stays: bool
    ) -> Item:
        node, outcome, fix, obstacle, edge = collective.node, entry.final_outcome, "", None, ""
        matmuls = []
        if outcome == "fused":
            named = [self._original.get(word) for word in re.findall(r"\w+", entry.notes[-1] if entry.notes else "")]
            matmuls = [(each.name, self._site(each)) for each in named if each and each.target in MATMULS]
        elif stays:
            fix, edge = _fix(collective, entry, switches), _edge(collective, phase)
            named = [self._original.get(name) for name in _DESCRIBED.findall(f"{entry.reason} {fix}")]
            obstacle = next((self._site(each) for each in named if each), None)
        value = node.meta.get("val")
        tensors = [each for each in (value if isinstance(value, list | tuple) else [value]) if each is not None]
        size = bytes_of(tensors)
        if size and collective.kind in (Kind.REDUCE_SCATTER, Kind.REDUCE_SCATTER_COALESCED):
            size *= entry.ranks or 1
        what = (entry.name, entry.kind, entry.group, entry.ranks, size, any(map(varies, tensors)))
        return Item(*what, outcome, entry.reason, fix, entry.estimate, self._site(node), matmuls, obstacle, edge)


def _fix(collective: Collective, entry: Entry, switches: Mapping[str, bool]) -> str:
    if (name := _FUSING_PASS.get(collective.kind)) is None:
        if collective.kind.name.endswith("_COALESCED"):
            return "start a collective for each tensor: coalesced ones do not fuse"
        return "none: only all-gathers, reduce-scatters and all-reduces fuse"
    if not switches.get(name, True):
        return f"switch the pass {name} on"
    return "; ".join(entry.fixes)


def _edge(collective: Collective, phase: str) -> str:
    """A backward graph runs from the forward graph's end to its start."""
    if collective.kind not in _FUSING_PASS or beside_matmul(collective):
        return ""
    if collective.kind is Kind.ALL_GATHER:
        leaves = not returned_to_caller(collective.node.graph).isdisjoint(moves_after(collective.node))
        return "" if not leaves else "start" if phase == "backward" else "end"
    chain = reachable(collective.inputs[0], lambda n: operands(n) if moves_elements(n) or n.target in CASTS else [])
    if chain[0].op != "placeholder":
        return ""
    return "start" if phase != "backward" else "end" if chain[0].name.startswith("tangents") else ""
