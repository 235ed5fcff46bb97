"""Prove that a reduce-scatter's input is a sum of matmuls whose rows are dealt out by rank."""

from dataclasses import dataclass

import torch
from torch import fx

from ..compat.fx import argument
from .chains import follow, moves_elements, operands, reachable
from .collectives import Collective
from .editing import can_emit_sizes, drop_waits, erase_unused, laid_out_like, rearrange, replace, reshape
from .index_map import Axis, Factor, IndexMap, dense_order, length, merged
from .matmuls import MATMULS, Matmul, as_matmul, matmuls_before
from .refusals import Refusal, describe, mutation_between, refuse_unsupported
from .sizes import Size, divide, product, shape_of

aten = torch.ops.aten


@dataclass(frozen=True)
class Producers:
    """Matmuls whose sum, seen as `[outer, ranks, inner, n]`, is scattered on its second dimension."""

    scatter: Collective
    matmuls: list[Matmul]
    outer: Size
    result: Axis  # the order of the scatter's result, in positions of `[outer, inner, n]`
    nodes: list[fx.Node]  # the matmuls, and all between them and the scatter

    def prepare(self) -> list[fx.Node]:
        """Each left operand as `[outer, ranks * inner, k]`."""
        shapes = [shape_of(matmul.left) for matmul in self.matmuls]
        return [
            reshape(self.scatter.node, matmul.left, (self.outer, divide(rows, self.outer), k))
            for matmul, (rows, k) in zip(self.matmuls, shapes, strict=True)
        ]

    def replace_scatter(self, rows: fx.Node) -> None:
        """Serve the scatter's readers from this rank's `rows`, and remove it and the matmuls."""
        at = self.scatter.node
        result = rearrange(at, rows, IndexMap.identity(shape_of(rows)).flat, self.result, shape_of(at))
        drop_waits(at)
        replace(at, laid_out_like(at, result, at))
        erase_unused(self.nodes)


def _summands(node: fx.Node) -> list[fx.Node]:
    """The nodes whose elements `node` moves or adds up."""
    if moves_elements(node):
        return operands(node)
    if node.target is aten.add.Tensor and argument(node, "alpha") == 1:
        return list(node.args) if all(isinstance(operand, fx.Node) for operand in node.args) else []  # type: ignore[arg-type]
    matmul = as_matmul(node)
    return [matmul.addend] if matmul and matmul.addend else []


def prove_producers(scatter: Collective) -> Producers | Refusal:
    source = scatter.inputs[0]
    if not matmuls_before(source, summed=True):
        return Refusal("its input does not come directly from a matmul that is still unfused")
    if refusal := refuse_unsupported(scatter):
        return refusal
    if scatter.reduction not in ("sum", "avg"):
        return Refusal(f"its reduction is {scatter.reduction or 'not a plain one'}; only sum and avg are fused")
    nodes = reachable(source, _summands)
    traced = _trace(nodes, source.meta["val"].dtype)
    if isinstance(traced, Refusal):
        return traced
    matmuls, index_map = traced
    inside = {*nodes, scatter.node}
    for node in nodes:
        if reader := next((user for user in node.users if user not in inside), None):
            return Refusal(f"{node.name}, on the way from the matmul, is also read by {describe(reader)}")
    if any(operand in inside for matmul in matmuls for operand in (matmul.left, matmul.right)):
        return Refusal("one of its matmuls reads the result of another")
    if blocker := mutation_between(min(matmul.node for matmul in matmuls), scatter.node):
        return Refusal(f"{describe(blocker)} writes to memory between the matmul and the scatter")
    dealt = _deal(index_map, shape_of(matmuls[0].node), scatter.ranks)
    if isinstance(dealt, Refusal):
        return dealt
    outer, result = dealt
    sizes = [outer, *(factor.size for factor in result), *(size for m in matmuls for size in shape_of(m.left))]
    if not can_emit_sizes(source.graph, sizes):
        return Refusal("the sizes of its matmuls do not follow from the sizes of the graph's inputs")
    return Producers(scatter, matmuls, outer, result, nodes)


def _trace(nodes: list[fx.Node], dtype: torch.dtype) -> tuple[list[Matmul], IndexMap] | Refusal:
    """The matmuls whose sum the last node holds, and its map into that sum."""
    terms: dict[fx.Node, list[Matmul]] = {}
    maps: dict[fx.Node, IndexMap] = {}
    for node in nodes:
        parts = _summands(node)
        if matmul := as_matmul(node):
            if node.meta["val"].dtype != dtype:
                return Refusal(f"{node.name} has another dtype than the scatter")
            terms[node], maps[node] = [matmul], IndexMap.identity(shape_of(node))
        elif not parts:
            what = "a plain product of two matrices" if node.target in MATMULS else "a matmul's result, regrouped"
            return Refusal(f"its input includes {describe(node)}, which is not {what}")
        elif moves_elements(node):
            moved = follow(node, maps)
            if moved is None or any(terms[part] != terms[parts[0]] for part in parts):
                return Refusal(f"{describe(node)} does more than regroup the matmul's rows in rank order")
            terms[node], maps[node] = terms[parts[0]], moved
            continue
        else:
            first, *parts = parts
            terms[node], maps[node] = terms[first], maps[first]
        for part in parts:
            if maps[part] != maps[node] or shape_of(terms[part][0].node) != shape_of(terms[node][0].node):
                return Refusal(f"{describe(node)} adds matmuls whose elements do not line up")
            if any(term in terms[node] for term in terms[part]):
                return Refusal(f"{describe(node)} adds a matmul to itself")
            terms[node] = terms[node] + terms[part]
    return terms[nodes[-1]], maps[nodes[-1]]


def _deal(index_map: IndexMap, shape: tuple[Size, ...], ranks: Size) -> tuple[Size, Axis] | Refusal:
    """The scatter gives each rank one stretch of its input. Find those stretches among the product's rows."""
    total, n = product(shape), shape[1]
    if not index_map.covers(total):
        return Refusal("its input is not the matmul's whole result")
    if ranks == 1:
        return 1, index_map.flat
    if (share := divide(total, ranks)) is None or (divide(shape[0], ranks) is None and not isinstance(shape[0], int)):
        return Refusal(f"the matmul's {shape[0]} rows are not provably a multiple of the {ranks} ranks")
    dealt = index_map.reshape((ranks, share))
    if dealt is None or len(dealt.axes[0]) != 1:
        return Refusal("it deals the matmul's rows out of rank order")
    (rank,), rest = dealt.axes
    if divide(rank.stride, n) is None:
        return Refusal("it scatters the matmul's columns, not its rows")
    # Without the rank's digit, the digits above it count in smaller steps.
    order = dense_order((rank, *rest))
    assert order is not None
    above = {index - 1 for index in order[: order.index(0)]}
    result = [Factor(f.size, divide(f.stride, ranks)) if index in above else f for index, f in enumerate(rest)]
    return length(rest[index] for index in above), merged(result)
