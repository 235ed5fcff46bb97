"""Prove that the input of an all-reduce, or of an all-gather such as that of logits, is a whole sum of matmuls."""

from dataclasses import dataclass

import torch
from torch import fx

from ..compat.distributed import find_group
from ..graph.chains import as_piece, follow_all, moves_after, operands
from ..graph.collectives import Collective
from ..graph.experts import experts_before
from ..graph.index_map import Factor, IndexMap, is_dense, merged
from ..graph.matmuls import FLOATS, matmuls_before
from ..graph.padding import keeps_only_start, readers_of_end
from ..graph.refusals import FIX_PADDING, Refusal, blame, refuse_unsupported
from ..graph.sizes import Size, count_of, product, shape_of
from ..graph.wire import merged_sum
from .epilogues import Extra, Varies
from .gathers import holds_rank
from .sums import FIX_BLOCKS, NOT_WHOLE, Held, Partial, Sum, prove_partial

aten = torch.ops.aten


def _prove_either_way(collective: Collective) -> Partial | Refusal:
    """A matmul with scales for 1x128 blocks on its right is computed as its transpose."""
    partial = prove_partial(collective)
    on_the_right = isinstance(partial, Refusal) and partial.fix == FIX_BLOCKS
    return prove_partial(collective, transposed=True) if on_the_right else partial


def prove_reduced_product(reduce: Collective) -> Partial | Refusal:
    partial = _prove_either_way(reduce)
    if isinstance(partial, Refusal):
        return partial
    if not partial.held.is_whole or not is_dense(reduce.node):
        return NOT_WHOLE
    return _refuse_unknown_group(reduce) or partial


def _refuse_unknown_group(reduce: Collective) -> Refusal | None:
    if find_group(reduce.group) is not None:
        return None
    reason = f"its process group {reduce.group!r} does not exist in this process"
    return Refusal(reason, "make the process group before compiling")


def prove_reduced_experts(reduce: Collective) -> Partial | Refusal | None:
    """The input as a sum with no matmul and one addend: itself. None unless it is what experts have computed."""
    source = reduce.inputs[0]
    shape, tensor = shape_of(source), source.meta["val"]
    if not (shape and experts_before(source)) or merged_sum(reduce):
        return None
    if refusal := refuse_unsupported(reduce) or _refuse_unknown_group(reduce):
        return refusal
    if tensor.dtype not in FLOATS or reduce.reduction not in ("sum", "avg") or not is_dense(reduce.node):
        reason = "it is not the sum or the average of a dense tensor in bfloat16, float16 or float32"
        return Refusal(reason, "none: the kernels reduce nothing else")
    order, matrix = IndexMap.identity(shape), (product(shape[:-1]), shape[-1])
    total = Sum(source, matrix, (), (), (Extra(source, 1, Varies.BY_BOTH, order),))
    return Partial(reduce, Held(total, order), False, [], None, (total,))


@dataclass(frozen=True)
class GatheredProduct:
    partial: Partial
    chain: list[fx.Node]
    maps: dict[fx.Node, IndexMap]  # into every rank's product, stacked
    joined: fx.Node | None  # a cat that puts the products side by side, which the operator then does


def prove_gathered_product(gather: Collective) -> GatheredProduct | Refusal | None:
    """None if no matmul comes directly before it."""
    if not matmuls_before(gather.inputs[0], summed=True):
        return None
    partial = _prove_either_way(gather)
    if isinstance(partial, Refusal):
        return partial
    (m, n), own = partial.held.shape, partial.held.map
    if not partial.held.is_whole or not own.axes:
        return NOT_WHOLE
    chain, rank = moves_after(gather.node), Factor(gather.ranks, product((m, n)))
    maps = follow_all(chain, IndexMap((merged((rank, *own.axes[0])), *own.axes[1:])))
    if cut := next((node for node in chain if _unpads(node, maps, product(rank), rank.stride)), None):
        return blame(cut, "cuts its shards short, so some ranks may pad their matmul's result", FIX_PADDING)
    side_by_side = merged((Factor(m, n), rank, Factor(n, 1)))
    cats = [node for node in maps if node.target is aten.cat.default and is_dense(node)]
    joined = next((node for node in cats if maps[node].flat == side_by_side and maps[node].offset == 0), None)
    return GatheredProduct(partial, chain, maps, joined)


def _unpads(node: fx.Node, maps: dict[fx.Node, IndexMap], total: Size, shard: Size) -> bool:
    """Every rank sees the slice that follows an uneven gather, but only some see a pad before it.

    That slice drops the end of the joined shards, or of one shard, and nothing else reads that end.
    """
    if (
        not keeps_only_start(node)
        or count_of(whole := operands(node)[0]) not in (total, shard)
        or readers_of_end(whole)
    ):
        return False
    piece, index_map = as_piece(node), maps.get(whole)
    if piece is None or index_map is None or not index_map.covers(total):
        return True
    return holds_rank(index_map.axes[piece.dim], total) and count_of(node) != shard
