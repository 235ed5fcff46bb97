"""Prove that a reduce-scatter deals out the rows of a sum of matmuls by rank."""

import dataclasses
from dataclasses import dataclass

from torch import fx

from ..graph.collectives import Collective
from ..graph.editing import erase_unused, reshape
from ..graph.index_map import Axis, Factor, IndexMap, dense_order, length, merged
from ..graph.matmuls import Matmul
from ..graph.refusals import FIX_PADDING, Refusal
from ..graph.sizes import Size, can_emit_sizes, divide, product, shape_of
from ..graph.views import replace_reduction
from .sums import FIX_BLOCKS, NOT_WHOLE, UNKNOWN_SIZES, Partial, prove_partial

_NOT_ROWS = Refusal(
    "its shards are neither whole rows nor whole columns of the matmul's result",
    "scatter along one dimension of the product, and reshape afterwards",
)


@dataclass(frozen=True)
class Producers:
    """Matmuls whose sum, seen as `[outer, ranks, inner, n]`, is scattered on its second dimension."""

    scatter: Collective
    outer: Size
    inner: Size
    result: Axis  # the order of the scatter's result, in positions of `[outer, inner, n]`
    partial: Partial

    @property
    def matmuls(self) -> list[Matmul]:
        return self.partial.matmuls

    @property
    def is_plain(self) -> bool:
        """Whether the sum is of `left @ right` alone, and nothing else reads it."""
        partial, dtype = self.partial, self.scatter.inputs[0].meta["val"].dtype
        plain = all(matmul.is_plain and matmul.left.meta["val"].dtype == dtype for matmul in self.matmuls)
        extras = partial.held.sum.scales or partial.held.sum.addends or partial.parts[1:]
        return plain and not (extras or partial.transposed or partial.kept or partial.held.padding)

    def prepare(self) -> list[fx.Node]:
        """For a plugin's operator: each left operand as `[outer, ranks * inner, k]`."""
        if not self.is_plain:
            raise ValueError("prepare() serves plain proofs only; leave the scatter unless the proof is_plain")
        shapes = [(self.outer, divide(m, self.outer), k) for m, k, _ in (matmul.shape for matmul in self.matmuls)]
        return [reshape(self.scatter.node, each.left, shape) for each, shape in zip(self.matmuls, shapes, strict=True)]

    def replace_scatter(self, rows: fx.Node) -> None:
        """Serve the scatter's readers from this rank's `rows`, and remove it and the matmuls."""
        replace_reduction(self.scatter.node, rows, self.result)
        erase_unused(self.partial.nodes)


def prove_producers(scatter: Collective) -> Producers | Refusal:
    if isinstance(proof := _prove(scatter, transposed=False), Producers):
        return proof
    # To scatter a product's columns is to scatter the rows of its transpose.
    if isinstance(other := _prove(scatter, transposed=True), Producers):
        return other
    # Scales for blocks rule out one of the two. That is the cause only if the other has no rows to deal out.
    if FIX_BLOCKS not in (proof.fix, other.fix):
        return proof
    ruled_out, allowed = (proof, other) if proof.fix == FIX_BLOCKS else (other, proof)
    return ruled_out if allowed == _NOT_ROWS else allowed


def _prove(scatter: Collective, *, transposed: bool) -> Producers | Refusal:
    partial = prove_partial(scatter, transposed=transposed)
    if isinstance(partial, Refusal):
        return partial
    held, rows = partial.held, product((scatter.ranks, shape_of(scatter.node)[0]))
    if held.map.shape[0] != rows:
        # Symbolic rows that the ranks must divide for the program to be valid. The operator checks that they do.
        if isinstance(rows, int) or (even := held.padded(0, rows)) is None:
            reason = f"its {held.map.shape[0]} rows are not provably a multiple of the {scatter.ranks} ranks"
            return Refusal(reason, FIX_PADDING)
        held, partial = even, dataclasses.replace(partial, held=even)
    dealt = deal(held.map, held.shape, scatter.ranks)
    if isinstance(dealt, Refusal):
        return dealt
    outer, result = dealt
    if held.padding and held.padding.outer != outer:
        return Refusal("it pads another dimension than the one it scatters", "pad that dimension after the collective")
    if not can_emit_sizes(scatter.node.graph, [outer, held.shape[0], *(factor.size for factor in result)]):
        return UNKNOWN_SIZES
    return Producers(scatter, outer, divide(held.shape[0], outer * scatter.ranks), result, partial)


def deal(index_map: IndexMap, shape: tuple[Size, ...], ranks: Size) -> tuple[Size, Axis] | Refusal:
    """The scatter gives each rank one stretch of its input. Find those stretches among the product's rows."""
    total, n = product(shape), shape[1]
    if not index_map.covers(total):
        return NOT_WHOLE
    if ranks == 1:
        return 1, index_map.flat
    dealt = index_map.reshape((ranks, divide(total, ranks)))
    if dealt is None or len(dealt.axes[0]) != 1:
        fix = "reorder the rows of the matmul's left operand, and not those of its result"
        return Refusal("it deals the matmul's rows out of rank order", fix)
    (rank,), rest = dealt.axes
    if divide(rank.stride, n) is None:
        return _NOT_ROWS
    # Without the rank's digit, the digits above it count in smaller steps.
    order = dense_order((rank, *rest))
    assert order is not None
    above = {index - 1 for index in order[: order.index(0)]}
    result = [Factor(f.size, divide(f.stride, ranks)) if index in above else f for index, f in enumerate(rest)]
    return length(rest[index] for index in above), merged(result)
