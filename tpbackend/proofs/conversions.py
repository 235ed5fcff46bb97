"""Prove that the arithmetic between a gather and its matmuls could be done by each rank on its own shard.

That is a cast, or a quantisation to float8 whose scales come from the gathered tensor alone. A tensor from elsewhere
might differ between the sender and the receiver. So might a constant, so ranks compare their steps at run time.
"""

import hashlib
import heapq
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import fx

from ..compat.fx import CASTS, argument, tags_of
from ..graph.block_scales import BLOCK
from ..graph.chains import before_views, follow_all, keeps_order, moves_after, moves_before, operands, reachable
from ..graph.collectives import Collective
from ..graph.index_map import Axis, Factor, IndexMap, is_dense, merged
from ..graph.matmuls import FLOAT8S, MATMULS, factors_of
from ..graph.refusals import mutation_between, refuse_unsupported
from ..graph.sizes import Size, can_emit_sizes, count_of, divide, shape_of

aten = torch.ops.aten

# The reductions that give the same bits in any order, and their forms that take dimensions.
EXTREMES = {
    **dict.fromkeys((aten.amax.default, aten.max.default), aten.amax.default),
    **dict.fromkeys((aten.amin.default, aten.min.default), aten.amin.default),
}


class Per(IntEnum):
    """What a node has one value for."""

    TENSOR = 0  # and the same on every rank
    ROW = 1  # of `Conversion.width` elements
    ELEMENT = 2


class Step(NamedTuple):
    per: Per
    entry: fx.Node | None  # the rearranged result of the gather whose order its values are in
    digest: str  # equal for equal arithmetic, on any rank


@dataclass(frozen=True)
class Conversion:
    gather: Collective
    targets: list[fx.Node]  # the last casts: q, k and v may each have their own
    # The targets, and all that they and their matmuls' scales are computed from, in graph order.
    steps: dict[fx.Node, Step]
    entry: fx.Node
    rows: Axis | None  # the order of the entry's rows, among those of the gather's result
    width: Size  # of a row: the shard's last dimension, or a block of that


def prove_converted(gather: Collective) -> Conversion | None:
    """None if no such arithmetic follows the gather."""
    if refuse_unsupported(gather):
        return None
    k = shape_of(gather.node)[-1]
    return _prove(gather, k) or (_prove(gather, BLOCK) if divide(k, BLOCK) not in (None, 1) else None)


def _scales_of(targets: list[fx.Node]) -> set[fx.Node]:
    """The scales of the matmuls that read the targets, and the nodes whose elements they hold."""
    matmuls = {user for target in targets for node in moves_after(target) for user in node.users}
    scales = [{*each.all_input_nodes} - {*factors_of(each)} for each in matmuls if each.target in MATMULS]
    return {node for each in scales for scale in each for node in moves_before(scale)}


def _prove(gather: Collective, width: Size) -> Conversion | None:
    finder = _Finder(gather, width)
    steps = finder.steps()

    def ancestors(target: fx.Node) -> list[fx.Node]:
        return reachable(target, lambda node: filter(steps.__contains__, node.all_input_nodes))

    def is_target(node: fx.Node) -> bool:
        if node.target not in CASTS or steps[node].per is not Per.ELEMENT or not is_dense(node):
            return False
        only_casts = all(each.target in CASTS or keeps_order(each) for each in ancestors(node))
        multiplied = any(user.target in MATMULS for moved in moves_after(node) for user in moved.users)
        return multiplied and (only_casts or node.meta["val"].dtype in FLOAT8S)

    first = next((steps[node] for node in steps if is_target(node)), None)
    targets = [node for node, step in steps.items() if step == first and node.target in CASTS and is_dense(node)]
    if not targets:
        return None
    entry = steps[targets[0]].entry
    assert entry is not None
    # A sender that finishes the scales can send them with the rows.
    scales = [node for node in _scales_of(targets) if node in steps and steps[node][:2] == (Per.ROW, entry)]
    used = {node: steps[node] for node in sorted({node for end in (*targets, *scales) for node in ancestors(end)})}
    if mutation_between(gather.node, max(used)):
        return None
    rows = finder.rows(entry)
    sizes = [*(size for node in used for size in shape_of(node)), *(factor.size for factor in rows or ())]
    return Conversion(gather, targets, used, entry, rows, width) if can_emit_sizes(entry.graph, sizes) else None


class _Finder:
    """Finds the nodes after a gather that depend on nothing else, and treat each row or element by itself."""

    def __init__(self, gather: Collective, width: Size) -> None:
        self.gather, self.width, chain = gather.node, width, moves_after(gather.node)
        self.maps = follow_all(chain, IndexMap.identity(shape_of(gather.node)))
        # The moves will run again on another dtype.
        bits = {moved for node in chain if node.target is aten.view.dtype for moved in moves_after(node)}
        self.chain = {node for node in chain if node not in bits and isinstance(node.meta["val"], torch.Tensor)}
        self.found: dict[fx.Node, Step] = {}

    def steps(self) -> dict[fx.Node, Step]:
        seen = {user for node in self.chain for user in node.users} - self.chain
        pending = sorted(seen)
        while pending:
            node = heapq.heappop(pending)
            if (step := self._step(node)) is not None:
                self.found[node] = step
                for user in node.users.keys() - seen:
                    seen.add(user)
                    heapq.heappush(pending, user)
        return dict(sorted(self.found.items()))

    def _covers(self, entry: fx.Node | None) -> bool:
        return entry in self.maps and self.maps[entry].covers(count_of(self.gather))

    def rows(self, entry: fx.Node | None) -> Axis | None:
        """The order of the entry's rows, if they are the shards' own."""
        k = self.width
        count = divide(count_of(self.gather), k)
        matrix = self.maps[entry].reshape((count, k)) if entry and self._covers(entry) else None
        if matrix is None or len(shape_of(self.gather)) < 2 or matrix.axes[1] != merged([Factor(k, 1)]):
            return None
        return merged(Factor(factor.size, divide(factor.stride, k)) for factor in matrix.axes[0])

    def _of(self, node: fx.Node) -> Step | None:
        if node in self.chain:
            return Step(Per.ELEMENT, before_views(node), "shard")
        if node.target is aten.full.default and not node.all_input_nodes and count_of(node) == 1:
            self.found[node] = Step(Per.TENSOR, None, _digest(node, {}))
        return self.found.get(node)

    def _step(self, node: fx.Node) -> Step | None:
        tensor = node.meta.get("val")
        if not isinstance(tensor, torch.Tensor) or tensor.device != self.gather.meta["val"].device:
            return None
        if keeps_order(node):
            return self._of(operands(node)[0])
        inputs = {parent: step for parent in node.all_input_nodes if (step := self._of(parent))}
        entries = {step.entry for step in inputs.values()} - {None}
        if len(inputs) < len(node.all_input_nodes) or len(entries) > 1:
            return None
        entry = next(iter(entries), None)
        per = self._reduced(node, inputs, entry) if node.target in EXTREMES else self._pointwise(node, inputs)
        if per is None or (per is not Per.TENSOR and not shape_of(node)):
            return None
        return Step(per, None if per is Per.TENSOR else entry, _digest(node, inputs, per))

    def _reduced(self, node: fx.Node, inputs: dict[fx.Node, Step], entry: fx.Node | None) -> Per | None:
        ((source, step),) = inputs.items()
        shape = shape_of(source)
        if count_of(node) == 1:
            return Per.TENSOR if self._covers(entry) else None
        along_rows = [dim % len(shape) for dim in argument(node, "dim")] == [len(shape) - 1]
        whole_rows = step.per is Per.ELEMENT and shape[-1] == self.width and self.rows(entry) is not None
        return Per.ROW if along_rows and whole_rows else None

    def _pointwise(self, node: fx.Node, inputs: dict[fx.Node, Step]) -> Per | None:
        tags = tags_of(node)
        if not (node.target in CASTS or torch.Tag.pointwise in tags) or torch.Tag.nondeterministic_seeded in tags:
            return None
        per, shape = max(step.per for step in inputs.values()), shape_of(node)
        for parent, step in inputs.items():
            if step.per is Per.TENSOR:
                fits = per is Per.TENSOR or len(shape_of(parent)) <= len(shape_of(self.gather))
            else:
                fits = shape_of(parent) == (shape if step.per is per else (*shape[:-1], 1))
            if not fits:
                return None
        return per


def _digest(node: fx.Node, inputs: dict[fx.Node, Step], per: Per = Per.TENSOR) -> str:
    settings = {name: value for name, value in node.kwargs.items() if name != "device"}
    arguments = (node.args[:1], {}) if node.target in EXTREMES else (node.args, settings)
    digests = fx.map_arg(arguments, lambda parent: inputs[parent].digest)
    # Tensors of one value differ in how they promote and broadcast.
    rank = len(shape_of(node)) if per is Per.TENSOR else None
    dims = [len(shape_of(parent)) for parent, step in inputs.items() if step.per is Per.TENSOR]
    return hashlib.sha256(repr((str(node.target), digests, per.name, rank, dims)).encode()).hexdigest()[:16]
