"""Prove that a collective's input is a sum of matmuls, scaled, added to and rearranged."""

import dataclasses
import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..compat.fx import CASTS, argument, hint_of
from ..graph.advice import fix_between_matmul_and_collective
from ..graph.block_scales import as_block_scaled
from ..graph.chains import follow, moves_elements, operands, reachable
from ..graph.collectives import Collective, Kind
from ..graph.index_map import IndexMap, is_dense
from ..graph.matmuls import FLOAT8S, FLOATS, MATMULS, Matmul, as_matmul, is_fused, matmul_near, refuse_blocks
from ..graph.padding import Padding, as_padded
from ..graph.placement import may_move
from ..graph.refusals import EMPTY, FIX_SIZES, FIX_TAKEN, Refusal, blame, describe, mutation_between, refuse_unsupported
from ..graph.sizes import Size, can_emit_sizes, divide, product, shape_of
from ..graph.wire import merged_sum, merged_terms, passed_by
from .epilogues import Extra, Varies, applies_in_order, as_extra

aten = torch.ops.aten

_SIGNS: dict[object, int] = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_TINY = torch.finfo(torch.float32).tiny  # beyond it, a divisor's reciprocal overflows or loses its digits
_MOST_ENDS = 4  # a residual stream is a sum of ever more terms
_NO_MATMUL = Refusal("its input does not come directly from a matmul that is still unfused")
UNKNOWN_SIZES = Refusal("the sizes of its matmuls do not follow from the sizes of the graph's inputs", FIX_SIZES)
FIX_BLOCKS = "none: the kernels divide a product only by the rows that have scales for 1x128 blocks"
_FIX_WHOLE = "send the whole product and slice afterwards, or slice the matmul's operands"
NOT_WHOLE = Refusal("its input is not the matmul's whole result", _FIX_WHOLE)


@dataclass(frozen=True)
class Sum:
    """`sum(matmuls) * scales + addends`, a matrix of this shape, first held by the node `root`."""

    root: fx.Node
    shape: tuple[Size, Size]
    matmuls: tuple[Matmul, ...]
    scales: tuple[Extra, ...] = ()
    addends: tuple[Extra, ...] = ()

    @property
    def inputs(self) -> list[fx.Node]:
        extras = [node for extra in (*self.scales, *self.addends) for node in extra.inputs]
        return [*(side for matmul in self.matmuls for side in (matmul.left, matmul.right, *matmul.scales)), *extras]

    @property
    def in_blocks(self) -> Matmul | None:
        """Its one matmul, if that has scales for blocks. They are not among `scales`."""
        return next((matmul for matmul in self.matmuls if matmul.blocks), None)

    @property
    def is_scaled(self) -> bool:
        return bool(self.scales or self.in_blocks)

    @property
    def work(self) -> int:
        """Its multiplications, in the example inputs. Peers cannot see which matmuls overlap, so hints may decide."""
        shapes = [(*each.left.meta["val"].shape, each.node.meta["val"].shape[-1]) for each in self.matmuls]
        return sum(math.prod(hint_of(size) or 0 for size in shape) for shape in shapes)


@dataclass(frozen=True)
class Held:
    """What a node holds of a sum. With `padding`, the map is into the sum with those rows of zeros."""

    sum: Sum
    map: IndexMap
    parents: tuple[fx.Node, ...] = ()  # that hold parts of the same sum
    padding: Padding | None = None

    @property
    def shape(self) -> tuple[Size, Size]:
        rows, columns = self.sum.shape
        return product((self.padding.outer, self.padding.full)) if self.padding else rows, columns

    @property
    def is_whole(self) -> bool:
        return self.padding is None and self.map.covers(product(self.shape))

    def padded(self, dim: int, size: Size) -> "Held | None":
        """With the axis `dim`, which must run along the sum's rows, made `size` long."""
        rows, columns = self.shape
        if not self.is_whole or (stretched := self.map.stretch(dim, size, columns)) is None:
            return None
        step = divide(stretched[1], columns)
        if step is None or (outer := divide(rows, length := product((self.map.shape[dim], step)))) is None:
            return None
        return Held(self.sum, stretched[0], self.parents, Padding(outer, length, product((size, step))))


@dataclass(frozen=True)
class Partial:
    """A collective's input as one rank's partial product, which a fused operator can compute."""

    collective: Collective
    held: Held  # what the collective's input holds of the sum
    transposed: bool  # the sum is of the matmuls' transposes
    nodes: list[fx.Node]  # the matmuls, and all between them and the collective
    kept: IndexMap | None  # the map of the sum's root, if other nodes read it too
    parts: tuple[Sum, ...]  # the terms of the sum: one for each reduction that was merged into the collective

    @property
    def matmuls(self) -> list[Matmul]:
        return [matmul for part in self.parts for matmul in part.matmuls]

    @property
    def place(self) -> fx.Node:
        """The fused operator goes before this node: the collective, unless a reader of the sum cannot wait so long."""
        at = self.collective.node
        return at if not self.kept or all(map(may_move, self.readers_before(at))) else self.held.sum.root

    def readers_before(self, end: fx.Node) -> list[fx.Node]:
        """All that is computed from the sum before `end`."""
        return reachable(self.held.sum.root, lambda node: (user for user in node.users if user < end))[1:]


def prove_partial(collective: Collective, *, transposed: bool = False, grouped: bool = False) -> Partial | Refusal:
    source = collective.inputs[0]
    candidates = linear_sources(source)
    if not any(node.target in MATMULS for node in candidates):
        return _no_matmul(candidates)
    if refusal := refuse_unsupported(collective):
        return refusal
    # A part of the sum that others need stays in the graph, and joins the rest as an addend.
    needed: dict[fx.Node, Refusal] = {}
    while True:
        found = _trace(candidates, needed, transposed, grouped)
        held = found[source]
        if isinstance(held, Refusal):
            return held
        holders = {node: each for node, each in found.items() if isinstance(each, Held)}
        nodes = reachable(source, lambda node, holders=holders: holders[node].parents)  # type: ignore[misc]
        nodes = _with_chunks(nodes)
        readers = _other_readers(nodes, held.sum, collective.node)
        shared = {node: reader for node, reader in readers.items() if node < held.sum.root}
        if not shared:
            break
        if shared.keys() <= needed.keys():  # chunks, which a padded tensor looks through
            return needed[next(iter(shared))]
        needed |= {node: _also_read(node, reader) for node, reader in shared.items()}

    total, root, kept = held.sum, holders[held.sum.root], None
    if total.in_blocks and collective.kind is Kind.ALL_TO_ALL:
        return refuse_blocks(total.in_blocks.node)
    if readers:
        exact = source.meta["val"].dtype in (total.root.meta["val"].dtype, torch.float32)
        if not (exact and root.is_whole and is_dense(total.root)):
            return _also_read(*next(iter(readers.items())))
        kept = root.map
    if blocker := mutation_between(min(matmul.node for matmul in total.matmuls), collective.node):
        fix = "move that write before the matmul or after the collective"
        return blame(blocker, "writes to memory between the matmul and the collective", fix)
    maps = [held.map, root.map, *(extra.onto for extra in total.addends if extra.onto)]
    sizes = [factor.size for each in maps for axis in each.axes for factor in axis]
    if not can_emit_sizes(source.graph, [*sizes, *(size for matmul in total.matmuls for size in matmul.shape)]):
        return UNKNOWN_SIZES
    parts = tuple(holders[term].sum if term in nodes else _as_addend(term, held) for term in merged_terms(collective))
    partial = Partial(collective, held, transposed, [*{*nodes, *merged_sum(collective)}], kept, parts)
    if passed := passed_by(collective, partial.place, collective.node):
        return _also_read(total.root, passed[0])
    if collective.kind not in (Kind.ALL_GATHER, Kind.ALL_TO_ALL) and collective.reduction not in ("sum", "avg"):
        reason = f"its reduction is {collective.reduction or 'not a plain one'}; only sum and avg are fused"
        return Refusal(reason, "none: the kernels only add")
    return partial


def _as_addend(term: fx.Node, held: Held) -> Sum:
    addend = as_extra(term, 1, held.map, held.sum.shape, term.meta["val"].device)
    assert addend is not None, "it has joined the sum as one"
    return Sum(term, held.sum.shape, (), (), (addend,))


def _no_matmul(candidates: list[fx.Node]) -> Refusal:
    """Look a little further back, past the nodes that the proof cannot follow."""
    ends = [node for node in reversed(candidates) if node.op == "call_function" and not _parents(node)]
    for end in ends[:_MOST_ENDS]:
        if end.target is operator.getitem and is_fused(end.all_input_nodes[0]):
            return Refusal(_NO_MATMUL.reason, FIX_TAKEN)
        if matmul_near(end, lambda node: node.all_input_nodes):
            return Refusal(_NO_MATMUL.reason, fix_between_matmul_and_collective(end), [end])
    return Refusal(_NO_MATMUL.reason, "none: no unfused matmul comes before it")


def linear_sources(node: fx.Node) -> list[fx.Node]:
    """`node`, and all that it may be a linear function of, in graph order."""
    return reachable(node, _parents)


def _parents(node: fx.Node) -> list[fx.Node]:
    """The nodes of which `node` may be a linear function."""
    if moves_elements(node) or node.target in CASTS or node.target is aten.constant_pad_nd.default:
        return operands(node)
    if node.target in MATMULS:
        values = [argument(node, MATMULS[node.target][2])]
    else:
        values = list(node.args[:2]) if node.target in _SIGNS or node.target in _SCALINGS else []
    return [value for value in values if isinstance(value, fx.Node) and isinstance(value.meta.get("val"), torch.Tensor)]


def _with_chunks(holders: list[fx.Node]) -> list[fx.Node]:
    """The nodes that hold a sum, and the chunks that it is cut into for padding. The zeros are no part of it."""
    inside = set(holders)

    def links(node: fx.Node) -> list[fx.Node]:
        moves = node.target is aten.constant_pad_nd.default or moves_elements(node)
        return operands(node) if moves else [parent for parent in _parents(node) if parent in inside]

    for node in reachable(holders[-1], links):
        if any(parent in inside for parent in links(node)):
            inside.add(node)
    return sorted(inside)


def _also_read(node: fx.Node, reader: fx.Node) -> Refusal:
    fix = "if it can, let that reader use the very tensor that is sent, after the collective"
    return Refusal(f"{node.name}, on the way from the matmul, is also read by {describe(reader)}", fix, [reader, node])


def _other_readers(nodes: list[fx.Node], total: Sum, collective: fx.Node) -> dict[fx.Node, fx.Node]:
    inside = {*nodes, collective}
    readers = {node: user for node in nodes for user in node.users if user not in inside}
    return readers | {node: total.root for node in total.inputs if node in inside}


Found = dict[fx.Node, Held | Refusal]


def _trace(nodes: list[fx.Node], needed: dict[fx.Node, Refusal], transposed: bool, grouped: bool) -> Found:
    found: Found = {}
    for node in nodes:
        parents = [found[parent] for parent in _parents(node)]
        tensor = node.meta.get("val")
        if node in needed:
            found[node] = needed[node]
        elif node.target in MATMULS and (matmul := as_block_scaled(node)):
            found[node] = matmul if isinstance(matmul, Refusal) else _product(matmul, found, transposed)
        elif node.target in MATMULS:
            found[node] = _multiplied(node, found, transposed, grouped)
        elif not any(isinstance(parent, Held) for parent in parents) and not _pads_a_sum(node, found):
            found[node] = next((parent for parent in parents if parent is not _NO_MATMUL), _NO_MATMUL)
        elif isinstance(tensor, torch.Tensor) and tensor.dtype not in FLOATS:
            fix = "if rounding may differ, send it in bfloat16, float16 or float32, and convert afterwards"
            found[node] = blame(node, f"turns the matmul's result into {tensor.dtype}", fix)
        elif node.target in _SIGNS:
            found[node] = _added(node, found)
        elif node.target in _SCALINGS:
            found[node] = _scaled(node, found)
        else:
            found[node] = _moved(node, found)
    return found


def _pads_a_sum(node: fx.Node, found: Found) -> bool:
    return (padded := as_padded(node)) is not None and isinstance(found.get(padded[0]), Held)


def _multiplied(node: fx.Node, found: Found, transposed: bool, grouped: bool) -> Held | Refusal:
    matmul = as_matmul(node, grouped=grouped)
    if isinstance(matmul, Refusal):
        return matmul
    return _product(matmul, found, transposed)


def _product(matmul: Matmul, found: Found, transposed: bool) -> Held | Refusal:
    node, (m, _, n) = matmul.node, matmul.shape
    if matmul.blocks and (matmul.blocks.side == "right") != transposed:
        return blame(node, "has scales for 128x128 blocks along the axis that the collective divides", FIX_BLOCKS)
    shape = (n, m) if transposed else (m, n)
    order = IndexMap.identity(shape).permute((1, 0) if transposed else (0, 1)).reshape(shape_of(node))
    if order is None:
        return EMPTY
    factors = [*([] if matmul.blocks else matmul.scales), *([matmul.alpha] if matmul.alpha != 1 else [])]
    scales = [as_extra(factor, 1, order, shape, node.meta["val"].device) for factor in factors]
    if None in scales:
        return Refusal(f"a scale of {node.name} is on another device", "put the scale on the matmul's device", [node])
    held = Held(Sum(node, shape, (matmul,), tuple(filter(None, scales))), order)
    if matmul.addend is None:
        return held
    return _added_to_heavier(held, found) or _with_term(node, held, matmul.addend, matmul.beta, found)


def _added_to_heavier(held: Held, found: Found) -> Held | None:
    """Where an `addmm` cannot share an accumulator with its addend's heavier sum, its own product joins that sum."""
    (matmul,), node = held.sum.matmuls, held.sum.root
    other = found.get(matmul.addend)  # type: ignore[arg-type]
    if not isinstance(other, Held) or other.sum.work <= held.sum.work or _share_an_accumulator(held, other):
        return None
    # In float16, the product alone could overflow.
    separable = node.target is aten.addmm.default and matmul.beta == 1 and node.meta["val"].dtype != torch.float16
    if not separable or not other.is_whole or other.map.shape != shape_of(node):
        return None
    addends = (*other.sum.addends, Extra(node, 1, Varies.BY_BOTH, other.map, matmul))
    return Held(dataclasses.replace(other.sum, root=node, addends=addends), other.map, (argument(node, "self"),))


def _moved(node: fx.Node, found: Found) -> Held | Refusal:
    fix = "apply it to an operand of the matmul, and not to its result"
    refusal = blame(node, "does more than regroup the matmul's rows in rank order", fix)
    if (padded := as_padded(node)) and isinstance(whole := found.get(padded[0]), Held):
        size = shape_of(node)[padded[1]]
        longer = whole if size == whole.map.shape[padded[1]] else whole.padded(padded[1], size)
        return dataclasses.replace(longer, parents=(padded[0],)) if longer else refusal
    parts = {part: held for part in operands(node) if isinstance(held := found[part], Held)}
    first = next(iter(parts.values()))
    one_sum = all(held.sum is first.sum and held.padding == first.padding for held in parts.values())
    if node.target in CASTS:
        same_device = node.meta["val"].device == operands(node)[0].meta["val"].device
        moved = first.map if same_device else None
    elif node.target is aten.view.dtype or not one_sum:
        moved = None
    else:
        moved = follow(node, {part: held.map for part, held in parts.items()})
    return Held(first.sum, moved, tuple(parts), first.padding) if moved else refusal


def _added(node: fx.Node, found: Found) -> Held | Refusal:
    """Extend the sum with the most work to overlap, or the later one. What cannot join it becomes an addend."""
    (first, second), alpha = node.args[:2], argument(node, "alpha")
    if isinstance(alpha, int | float):
        factor = _SIGNS[node.target] * alpha
        orders: list[tuple[Any, Any]] = [(first, second), (second, first)] if factor == 1 else [(first, second)]
        sums = [(term, held, other) for term, other in orders if isinstance(held := found.get(term), Held)]
        for term, held, other in sorted(sums, key=lambda each: (each[1].is_whole, each[1].sum.work, each[0]))[::-1]:
            if shape_of(term) == shape_of(node):
                return _with_term(node, dataclasses.replace(held, parents=(term,)), other, factor, found)
    fix = "apply the sign or the factor to an operand, and broadcast after the collective"
    return blame(node, "negates, scales or broadcasts the matmul's result", fix)


def _with_term(node: fx.Node, held: Held, term: Any, factor: float, found: Found) -> Held | Refusal:
    ours, other = held.sum, found.get(term)
    if isinstance(other, Held) and factor == 1 and _share_an_accumulator(held, other):
        matmuls = tuple(sorted((*ours.matmuls, *other.sum.matmuls), key=lambda matmul: matmul.node))
        total = Sum(node, ours.shape, matmuls, (), ours.addends + other.sum.addends)
        return Held(total, held.map, (*held.parents, term), held.padding)
    addend = as_extra(term, factor, held.map, ours.shape, node.meta["val"].device) if held.is_whole else None
    if addend is None:
        fix = "add a tensor on the same device to the whole product"
        return blame(node, "adds to a part of the matmul's result, or adds what is not a tensor on its device", fix)
    return Held(dataclasses.replace(ours, root=node, addends=(*ours.addends, addend)), held.map, held.parents)


def _share_an_accumulator(first: Held, second: Held) -> bool:
    a, b = first.sum, second.sum
    if (first.map, first.padding, a.shape) != (second.map, second.padding, b.shape) or a.is_scaled or b.is_scaled:
        return False
    dtypes = {each.matmuls[0].left.meta["val"].dtype for each in (a, b)}
    return len(dtypes) == 1 and set(a.matmuls).isdisjoint(b.matmuls)


def _scaled(node: fx.Node, found: Found) -> Held | Refusal:
    fix = "multiply by row or by column before any bias, or after the collective if all ranks have the same factor"
    refusal = blame(node, "scales by more than a number, a row's scale and a column's, or after a bias", fix)
    term, factor = node.args[:2]
    if node.target in (aten.div.Tensor, aten.div.Scalar):
        factor = 1 / factor if isinstance(factor, int | float) and _TINY <= abs(factor) <= 1 / _TINY else None
    elif not isinstance(found.get(term), Held):  # type: ignore[arg-type]
        term, factor = factor, term
    held = found.get(term)  # type: ignore[arg-type]
    if not isinstance(term, fx.Node) or not isinstance(held, Held):
        return refusal
    if held.sum.addends or not held.is_whole or shape_of(term) != shape_of(node):
        return refusal
    # torchao multiplies the rows' scales by the columns' first.
    is_product = isinstance(factor, fx.Node) and factor.target is aten.mul.Tensor
    outer = is_product and factor.meta["val"].dtype == torch.float32  # type: ignore[union-attr]
    for factors in ([factor], factor.args if outer else [factor]):  # type: ignore[union-attr]
        scales = [as_extra(each, 1, held.map, held.shape, node.meta["val"].device) for each in factors]
        if all(scale and scale.varies is not Varies.BY_BOTH for scale in scales):
            total = dataclasses.replace(held.sum, root=node, scales=(*held.sum.scales, *filter(None, scales)))
            if total.in_blocks and any(scale.varies is Varies.BY_COLUMN for scale in total.scales):
                fix = "apply it after the collective, if all ranks have the same factor"
                return blame(node, "scales each column of a matmul that has one scale for 128 of them", fix)
            # The scales of float8 operands are a quantisation's, and come in no particular order.
            if applies_in_order(total.scales) or total.matmuls[0].left.meta["val"].dtype in FLOAT8S:
                return Held(total, held.map, (term,))
            fix = "multiply the scales together first, or scale by row before scaling by column"
            return blame(node, "is one scale too many, or comes too late: another order could overflow", fix)
    return refusal
