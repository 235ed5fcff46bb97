"""Prove that an all-to-all deals out the rows or columns of a product, or that matmuls read what it brings.

Either way, a matrix is made of one `[outer, inner, width]` chunk for each rank. It is `[outer * ranks * inner, width]`
or, by columns, `[outer, inner * ranks * width]`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from ..compat.fx import depends_on_data
from ..graph.aliases import base_of
from ..graph.all_to_alls import contiguous
from ..graph.chains import follow_all, moves_after, needed_since
from ..graph.collectives import Collective
from ..graph.index_map import Axis, Factor, IndexMap, is_contiguous, is_dense, length
from ..graph.matmuls import MATMULS, Matmul, as_matmul, is_fused, matmuls_after, matmuls_before
from ..graph.placement import Placement, may_precede
from ..graph.refusals import FIX_SIZES, FIX_TAKEN, Refusal, blame, describe, refuse_unsupported
from ..graph.sizes import Size, can_emit_sizes, count_of, divide, product, shape_of
from ..graph.views import rearrange
from .epilogues import Extra
from .gathers import Consumers, Matrix, Use, break_in_chain, holds_rank
from .scatters import deal
from .sums import NOT_WHOLE, UNKNOWN_SIZES, Partial, linear_sources, prove_partial

_FIX_SPLITS = "if its chunks have a bound, pad each to that, give no splits, and drop the padding afterwards"
_FIX_ORDER = "keep the chunks whole and in rank order up to the matmul, and rearrange on its other side"
_NO_MATMUL = "no unfused matmul comes directly before or after it"


class Cut(NamedTuple):
    """How a matrix divides into chunks."""

    outer: Size
    inner: Size
    width: Size
    by_columns: bool


@dataclass(frozen=True)
class SentProduct:
    """A sum of matmuls, whose chunks the all-to-all sends."""

    partial: Partial
    cut: Cut
    chunk: Axis  # the order of a chunk of the collective's input, in positions of `[outer, inner, width]`

    @property
    def matmuls(self) -> list[Matmul]:
        return self.partial.matmuls

    @property
    def result(self) -> Axis:
        """The order of the collective's result, in positions of `[ranks, outer, inner, width]`."""
        return Factor(self.partial.collective.ranks, length(self.chunk)), *self.chunk


@dataclass(frozen=True)
class Receivers(Consumers):
    """Matmuls on the matrix of the chunks that arrive. `gather` is the all-to-all, and `shard` the map of a chunk."""

    by_columns: bool

    def prepare(self) -> fx.Node:
        """Move the weights before the all-to-all, and return its input as `[ranks, outer, inner, width]`."""
        exchange, chunk = self.gather, self.shard
        self.placement.make_ready(self.inputs)
        order = (Factor(exchange.ranks, length(chunk.flat)), *chunk.flat)
        sent = rearrange(exchange.node, exchange.inputs[0], (exchange.ranks, *chunk.shape), want=order)
        return contiguous(exchange.node, sent)


def prove_all_to_all(exchange: Collective, alignment: int = 1) -> SentProduct | Receivers | Refusal:
    """The matmuls before it come first, since no later collective could have them.

    A row of a chunk must be a multiple of `alignment` bytes, unless its size is symbolic.
    """
    if refusal := _refuse_splits(exchange):
        return refusal
    before = _prove_sent(exchange, alignment, grouped=True)
    if isinstance(before, SentProduct):
        return before
    # A batched matmul that the operator cannot take may still be an addend of one that it can.
    if isinstance(simpler := _prove_sent(exchange, alignment, grouped=False), SentProduct):
        return simpler
    follows_matmul = bool(matmuls_before(source := exchange.inputs[0], summed=True))
    if not before.nodes:  # which would name the arithmetic in between, so any that there is could have joined
        follows_matmul |= any(node.target in MATMULS for node in linear_sources(source))
    if not matmuls_after(exchange.node):
        return before if follows_matmul else _no_matmul(exchange, before)
    after = refuse_unsupported(exchange) or _prove_received(exchange, alignment)
    if isinstance(after, Receivers) or not follows_matmul or after == before:
        return after
    return Refusal(f"{before.reason}; and {after.reason}", before.fix, [*before.nodes, *after.nodes])


def _refuse_splits(exchange: Collective) -> Refusal | None:
    received, sent = exchange.splits
    if depends_on_data(exchange.node.meta["val"]):
        return Refusal("its splits depend on data", _FIX_SPLITS)
    if not exchange.is_even:
        how = "are uneven" if all(isinstance(size, int) for size in (*received, *sent)) else "may be uneven"
        return Refusal(f"its splits {how}: it sends {sent} rows, and receives {received}", _FIX_SPLITS)
    if shape_of(exchange.inputs[0]) != shape_of(exchange.node):
        fix = "give its input a first dimension of one entry for each rank, and no splits"
        return Refusal(f"its input's rows are not provably the sum of its splits, {sent}", fix)
    return None


def _no_matmul(exchange: Collective, before: Refusal) -> Refusal:
    if before.nodes:  # arithmetic lies in between, as a norm or a rotary embedding does
        return Refusal(before.reason, "none: it can only run beside other matmuls", before.nodes)
    is_taken = any(is_fused(user) for node in moves_after(exchange.node) for user in node.users)
    return Refusal(
        _NO_MATMUL, FIX_TAKEN if is_taken or before.fix == FIX_TAKEN else "none: it has no matmul to overlap"
    )


def _refuse_narrow(width: Size, dtype: torch.dtype, alignment: int) -> Refusal | None:
    if isinstance(width, int) and (size := width * dtype.itemsize) % alignment:
        reason = f"a row of the matrix travels in pieces of {size} bytes, and the kernels move multiples of {alignment}"
        return Refusal(reason, f"give each rank whole rows, or consecutive columns, of a multiple of {alignment} bytes")
    return None


def _prove_sent(exchange: Collective, alignment: int, *, grouped: bool) -> SentProduct | Refusal:
    partial = prove_partial(exchange, grouped=grouped)
    if isinstance(partial, Refusal):
        return partial
    if not partial.held.is_whole:
        return NOT_WHOLE
    (m, n), ranks = partial.held.shape, exchange.ranks
    dealt = deal(partial.held.map, (product((m, n)), 1), ranks)
    if isinstance(dealt, Refusal):
        return dealt
    stretches, chunk = dealt
    run = divide(length(chunk), stretches)  # the consecutive elements of the product that go to one rank
    if (rows := divide(run, n)) is not None:
        cut = Cut(stretches, rows, n, by_columns=False)
    elif (inner := divide(stretches, m)) is not None:
        cut = Cut(m, inner, run, by_columns=True)
    else:
        fix = "deal out one dimension of the product, and reshape afterwards"
        return Refusal("its chunks are neither whole rows nor whole columns of the matmul's result", fix)
    if not can_emit_sizes(exchange.node.graph, [*cut[:3], *(factor.size for factor in chunk)]):
        return UNKNOWN_SIZES
    refusal = _refuse_groups(partial) or _refuse_narrow(cut.width, exchange.node.meta["val"].dtype, alignment)
    return refusal or SentProduct(partial, cut, chunk)


def _refuse_groups(partial: Partial) -> Refusal | None:
    """The kernel has one division of the rows into groups, and one row to add for each group."""
    first, *others = partial.matmuls
    if odd := next((matmul for matmul in others if matmul.groups != first.groups), None):
        fix = "none: the terms of one sum must divide their rows into the same groups"
        return blame(odd.node, f"is added to {first.node.name}, and has another number of weights", fix)
    rows, n = partial.held.shape
    for addend in partial.held.sum.addends if first.groups else ():
        if addend.tensor and not _is_one_row_for_each_group(addend, divide(rows, first.groups), n):
            fix = "none: the kernel adds one row to each matrix of a batch"
            return blame(addend.tensor, f"is added to the batch of {first.node.name}, and is more than a bias", fix)
    return None


def _is_one_row_for_each_group(addend: Extra, height: Size, n: Size) -> bool:
    assert addend.tensor is not None
    assert addend.onto is not None
    axes = zip(shape_of(addend.tensor)[::-1], addend.onto.axes[::-1], strict=False)
    along = [factor for size, axis in axes if size != 1 for factor in axis]
    by_group = [divide(factor.stride, product((height, n))) is not None for factor in along]
    by_column = [divide(n, product(factor)) is not None for factor in along]
    return height == 1 or all(map(max, by_group, by_column))


def _prove_received(exchange: Collective, alignment: int) -> Receivers | Refusal:
    chain = moves_after(exchange.node)
    maps, placement = follow_all(chain, IndexMap.identity(shape_of(exchange.node))), Placement(exchange, chain)
    proofs = [_prove_use(node, maps, placement, alignment) for node in matmuls_after(exchange.node)]
    uses = [use for use in proofs if isinstance(use, Use)]
    if not uses:
        return next(refusal for refusal in proofs if isinstance(refusal, Refusal))
    # In backward, that is the input's gradient. The weight's gradient then reads the same matrix, without a copy.
    first = min(uses, key=lambda use: use.flipped or not is_contiguous(use.matmul.left))
    alike = [use for use in uses if (use.matrix, use.matmul.groups) == (first.matrix, first.matmul.groups)]
    chunk = _chunk_map(exchange, first.matrix.map)
    assert chunk is not None
    return Receivers(exchange, alike, chunk[0], maps, placement, by_columns=chunk[1])


def _prove_use(node: fx.Node, maps: dict[fx.Node, IndexMap], placement: Placement, alignment: int) -> Use | Refusal:
    exchange, matmul = placement.gather, as_matmul(node, grouped=True)
    if isinstance(matmul, Refusal):
        return matmul
    (m, k, n), total, on_left = matmul.shape, count_of(exchange.node), matmul.left in placement.chain
    operand = matmul.left if on_left else matmul.right
    if operand not in maps:
        return blame(break_in_chain(matmul, maps), "does more than regroup the chunks in rank order", _FIX_ORDER)
    if matmul.groups and not on_left:
        fix = "swap and transpose the operands, and transpose the product"
        return blame(node, "has what arrives as the right operand of a batch", fix)
    owner = base_of(operand)
    if not (maps[operand].covers(total) and maps[owner].covers(total) and is_dense(owner)):
        return blame(node, "does not read each element that arrives once", "slice or expand on the matmul's other side")
    # `W @ X` is computed as the transpose of `X.T @ W.T`.
    whole = maps[operand].reshape((m, k) if on_left else (k, n))
    whole = whole if on_left or whole is None else whole.permute((1, 0))
    if whole is None or (chunk := _chunk_map(exchange, whole)) is None:
        return blame(node, "reads the chunks out of rank order", _FIX_ORDER)
    dtypes = operand.meta["val"].dtype, node.meta["val"].dtype
    if refusal := _refuse_narrow(chunk[0].shape[-1], dtypes[0], alignment):
        return refusal
    sizes = [factor.size for each in (chunk[0], maps[owner], whole) for factor in each.flat]
    if not can_emit_sizes(node.graph, [*sizes, *chunk[0].shape, *matmul.shape, *shape_of(node)]):
        return blame(node, "has sizes that do not follow from the sizes of the graph's inputs", FIX_SIZES)
    bias = matmul.addend if on_left and _adds_a_bias(matmul, placement) else None
    if bias is not matmul.addend and dtypes[1] == torch.float16:
        why = "has an addend that the operator cannot take, and could overflow in float16 without it"
        return blame(node, why, "multiply in bfloat16, or add after the matmul")
    matrix = Matrix("G @ W", whole, None, dtypes, matmul.fast_accumulation)
    use = Use(matmul, matrix, "left" if on_left else "right", owner, bias)
    if blocker := _blocker(placement, use.inputs, node):
        reason = f"the weight of {node.name} is not ready when the all-to-all starts: it follows {describe(blocker)}"
        fix = "unless the weight needs what arrives, compute it first, and write to no tensor until the matmul"
        return Refusal(reason, fix, [blocker, node])
    return use


def _blocker(placement: Placement, inputs: list[fx.Node], matmul: fx.Node) -> fx.Node | None:
    """Unlike a gather, an all-to-all is never put off until its weights are there."""
    needs = needed_since(placement.gather.node, inputs)
    late = next((node for node in needs if not may_precede(node, placement.gather)), None)
    return late or placement.blocker(inputs, matmul)


def _adds_a_bias(matmul: Matmul, placement: Placement) -> bool:
    """Whether its addend is one row, or one for each group, that is ready in time."""
    if (addend := matmul.addend) is None or matmul.beta != 1 or shape_of(addend)[-1:] != matmul.shape[2:]:
        return False
    is_row = count_of(addend) == matmul.shape[2] or (bool(matmul.groups) and shape_of(addend)[-2] == 1)
    return is_row and not _blocker(placement, [addend], matmul.node)


def _chunk_map(exchange: Collective, matrix: IndexMap) -> tuple[IndexMap, bool] | None:
    """The map of `[outer, inner, width]` into a chunk, and whether the rank is among the matrix's columns."""
    rows, columns = matrix.axes
    if exchange.ranks == 1:
        return IndexMap(((), rows, columns)), False
    for by_columns, axis in ((False, rows), (True, columns)):
        for index, factor in enumerate(axis):
            if holds_rank((factor,), length(matrix.flat)) and (rest := divide(factor.size, exchange.ranks)):
                above, below = axis[:index], (Factor(rest, factor.stride), *axis[index + 1 :])
                return IndexMap((rows, above, below) if by_columns else (above, below, columns)), by_columns
    return None
