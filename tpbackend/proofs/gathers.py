"""Prove that matmuls read an all-gather's result as a matrix whose rows are sharded by rank."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from ..compat.fx import GROUPED_MMS
from ..graph.advice import fix_between_gather_and_matmul
from ..graph.aliases import base_of
from ..graph.block_scales import as_block_scaled
from ..graph.chains import follow_all, moves_after, reachable
from ..graph.collectives import Collective
from ..graph.index_map import Axis, Factor, IndexMap, is_dense, length
from ..graph.matmuls import Matmul, as_matmul, is_fused, matmul_near, matmuls_after, refuse_grouped
from ..graph.padding import Padding, as_unpadded, readers_of_end
from ..graph.placement import Placement
from ..graph.refusals import FIX_SIZES, FIX_TAKEN, Refusal, describe, refuse_unsupported
from ..graph.sizes import Size, can_emit_sizes, count_of, divide, product, shape_of
from ..graph.views import rearrange, replace_gather

# How a matmul meets the gathered matrix, by the side it is on and whether it is transposed there.
_FORMS = {("left", False): "G @ W", ("left", True): "G.T @ W", ("right", False): "W @ G", ("right", True): "G @ W"}
_FIX_ORDER = "keep the shards whole and in rank order up to the matmul, and rearrange on its other side"


class Matrix(NamedTuple):
    """What the matmuls of one operator must have in common."""

    form: str
    map: IndexMap  # of the gathered matrix, into the gather's result viewed as the matrix's dtype
    padding: Padding | None  # rows of it that the matmuls leave out
    dtypes: tuple[torch.dtype, torch.dtype]  # its own and the products'
    fast_accumulation: bool


@dataclass(frozen=True)
class Use:
    """One matmul on the gathered matrix."""

    matmul: Matmul
    matrix: Matrix
    side: str
    owner: fx.Node  # of the memory that holds the matrix
    bias: fx.Node | None  # the matmul's addend, if the operator can add it
    carries_scales: bool = False  # the rows arrive with their scales

    @property
    def flipped(self) -> bool:
        """Whether it is `W @ G.T`, which is computed as the transpose of `G @ W.T`."""
        return self.side == "right" and self.matrix.form == "G @ W"

    @property
    def inputs(self) -> list[fx.Node]:
        weight = self.matmul.right if self.side == "left" else self.matmul.left
        return [weight, *self.matmul.scales, *filter(None, [self.bias])]

    @property
    def row_scale(self) -> fx.Node:
        """Of a matmul with scales: the one that belongs to the gathered matrix."""
        return self.matmul.scales[self.side == "right"]


@dataclass(frozen=True)
class Consumers:
    """Matmuls on one matrix: the shards, each seen as `[outer, inner, k]`, joined on `inner`."""

    gather: Collective
    uses: list[Use]
    shard: IndexMap  # of `[outer, inner, k]`, into the gather's input
    maps: dict[fx.Node, IndexMap]  # of the nodes between the gather and its readers, into the gather's result
    placement: Placement

    @property
    def matmuls(self) -> list[Matmul]:
        return [use.matmul for use in self.uses]

    @property
    def inputs(self) -> list[fx.Node]:
        """All that the matmuls need, but for the gathered matrix."""
        return [node for use in self.uses for node in use.inputs]

    @property
    def inputs_but_row_scales(self) -> list[fx.Node]:
        inputs = self.inputs
        for use in self.uses:
            inputs.remove(use.row_scale)  # once, since a node may be the other operand's scale too
        return inputs

    @property
    def read_elsewhere(self) -> bool:
        chain = self.placement.chain
        inside = {*chain, *(matmul.node for matmul in self.matmuls)}
        added = any(matmul.addend in chain for matmul in self.matmuls)
        return added or any(user not in inside for node in chain for user in node.users)

    @property
    def is_plain(self) -> bool:
        """Whether each matmul is `left @ right + addend`, with the whole matrix on its left and a weight at hand."""
        form, _, padding, (dtype, _), _ = self.uses[0].matrix
        plain = all(use.side == "left" and use.matmul.is_plain for use in self.uses) and form == "G @ W" and not padding
        return plain and dtype == self.gather.node.meta["val"].dtype and not self.placement.delays_gather(self.inputs)

    def prepare(self) -> fx.Node:
        """For a plugin's operator: move the weights before the gather, and return its input as `[outer, inner, k]`."""
        if not self.is_plain:
            raise ValueError("prepare() serves plain proofs only; leave the gather unless the proof is_plain")
        self.placement.make_ready(self.inputs)
        return rearrange(self.gather.node, self.gather.inputs[0], self.shard.shape, want=self.shard.flat)

    def remove_gather(self, gathered: fx.Node | None) -> None:
        """Once the matmuls are gone, serve the gather's other readers from the `gathered` matrix."""
        first = self.uses[0]
        replace_gather(self.placement.chain, self.maps, first.owner, gathered, first.matrix.map.flat)


def prove_consumers(gather: Collective, *, rows_only: bool = False) -> Consumers | Refusal:
    """With `rows_only`, it takes only the matmuls that have the gathered rows on their left."""
    nearby = matmuls_after(gather.node)
    if not nearby:
        return _no_matmul(gather)
    if refusal := refuse_unsupported(gather):
        return refusal
    maps, placement = follow_gather(gather)
    matmuls = (as_block_scaled(node) or as_matmul(node) for node in nearby)
    proofs = [each if isinstance(each, Refusal) else prove_use(each, maps, placement, rows_only) for each in matmuls]
    uses = [use for use in proofs if isinstance(use, Use)]
    if not uses:
        return next(refusal for refusal in proofs if isinstance(refusal, Refusal))
    # Rows on the left overlap best. The matmuls that read another matrix keep reading the gathered tensor.
    first = min(uses, key=lambda use: (use.side, use.matrix.form) != ("left", "G @ W"))
    shard = shard_map(gather, first.matrix.map)
    assert shard is not None
    return Consumers(gather, [use for use in uses if use.matrix == first.matrix], shard, maps, placement)


def follow_gather(gather: Collective) -> tuple[dict[fx.Node, IndexMap], Placement]:
    """The maps of the nodes that only move a gather's bytes, and where its operator can stand."""
    chain = moves_after(gather.node, any_dtype=True)
    return follow_all(chain, IndexMap.identity(shape_of(gather.node))), Placement(gather, chain)


def _count_as(gather: Collective, node: fx.Node) -> Size | None:
    """How many elements of the node's dtype the gather's result holds."""
    return divide(product((count_of(gather.node), gather.node.meta["val"].itemsize)), node.meta["val"].itemsize)


def _no_matmul(gather: Collective) -> Refusal:
    reason, chain = "no matmul reads its result directly", dict.fromkeys(moves_after(gather.node, any_dtype=True))
    for reader in sorted({user for node in chain for user in node.users if user not in chain}):
        if is_fused(reader):
            return Refusal(reason, FIX_TAKEN)
        if reader.target in GROUPED_MMS:
            return refuse_grouped(reader)
        if matmul_near(reader, lambda node: node.users):
            return Refusal(reason, fix_between_gather_and_matmul(reader), [reader])
    return Refusal(reason, "none: no unfused matmul follows it")


def prove_use(matmul: Matmul, maps: dict[fx.Node, IndexMap], placement: Placement, rows_only: bool) -> Use | Refusal:
    gather, node, (m, k, n) = placement.gather, matmul.node, matmul.shape

    def refuse(why: str, fix: str) -> Refusal:
        return Refusal(f"{node.name} {why}", fix, [node])

    on_left = matmul.left in placement.chain
    side, operand, shape = ("left", matmul.left, (m, k)) if on_left else ("right", matmul.right, (k, n))
    tensor, padding, total = operand, None, _count_as(gather, operand)
    is_whole = operand in maps and maps[operand].covers(total)
    cut = as_unpadded(operand, shape[1]) if operand in placement.chain and not is_whole else None
    if cut and not any(map(matmuls_after, readers_of_end(cut[0]))):  # or it is the first of several chunks
        tensor, padding = cut
        shape = (product((padding.outer, padding.full)), shape[1])
    if tensor not in maps:
        culprit = break_in_chain(matmul, maps)
        return Refusal(f"{describe(culprit)} does more than regroup the shards in rank order", _FIX_ORDER, [culprit])
    whole = maps[tensor].reshape(shape) if maps[tensor].covers(total) else None
    if whole is None or (padding and not _pads_last_shards(gather, whole, padding)):
        fix = "slice each shard before the gather, or slice the product"
        return refuse("reads only part of the gathered tensor", fix)
    turned = gather.ranks != 1 and not holds_rank(whole.axes[0], total)
    whole, form = whole.permute((1, 0)) if turned else whole, _FORMS[side, turned]
    if (shard := shard_map(gather, whole)) is None:
        return refuse("reads the shards out of rank order", _FIX_ORDER)

    rows_on_left, dtypes = on_left and not turned, (operand.meta["val"].dtype, node.meta["val"].dtype)
    if rows_only and not rows_on_left:
        return refuse("does not have the gathered rows on its left", "")
    if form != "G @ W" and (padding or matmul.scales or dtypes[0] != dtypes[1]):
        fix = "make the shards even, and multiply without scales and in one dtype"
        return refuse("contracts over the gathered dimension with padding, scales or another dtype", fix)
    if matmul.blocks and matmul.blocks.side != side:
        fix = "none: the kernels gather only the operand that has scales for 1x128 blocks"
        return refuse("has scales for 128x128 blocks of the gathered operand", fix)
    if form != "G @ W" and matmul.alpha != 1 and dtypes[1] == torch.float16:
        fix = "multiply in bfloat16, or apply alpha to the weight"
        return refuse("contracts over the gathered dimension, and could overflow before its alpha applies", fix)
    owner = base_of(tensor)
    if not maps[owner].covers(_count_as(gather, owner)) or not is_dense(owner):
        why = "reads part of a tensor that repeats gathered elements"
        return refuse(why, "expand the product, and not the gathered tensor")
    sizes = [factor.size for factor in (*shard.flat, *maps[owner].flat, *whole.flat)]
    if not can_emit_sizes(node.graph, [*sizes, *matmul.shape, *shape_of(node), *(padding or ())]):
        return refuse("has sizes that do not follow from the sizes of the graph's inputs", FIX_SIZES)

    bias = matmul.addend if rows_on_left and matmul.beta == 1 else None
    if bias is not None and (shape_of(bias)[-1:] != (n,) or count_of(bias) != n or placement.blocker([bias], node)):
        bias = None
    if bias is not matmul.addend and dtypes[1] == torch.float16:
        fix = "multiply in bfloat16, or add after the matmul"
        return refuse("has an addend that the operator cannot take, and could overflow in float16 without it", fix)
    use = Use(matmul, Matrix(form, whole, padding, dtypes, matmul.fast_accumulation), side, owner, bias)
    if blocker := placement.blocker(use.inputs, node):
        reason = f"the weight of {node.name} is not ready when the gather starts: it follows {describe(blocker)}"
        fix = (
            "unless the weight needs the gathered tensor, compute it before the gather, and write to no tensor between"
        )
        return Refusal(reason, fix, [blocker, node])
    return use


def _pads_last_shards(gather: Collective, whole: IndexMap, padding: Padding) -> bool:
    """Whether the slice is along the axis that the ranks share. Any other would waste most of the matmul."""
    shard = shard_map(gather, whole)
    return shard is not None and shard.shape[0] == padding.outer


def break_in_chain(matmul: Matmul, maps: dict[fx.Node, IndexMap]) -> fx.Node:
    """The first node on the way to a matmul that has no index map."""
    first = next(iter(maps))
    upstream = reachable(matmul.node, lambda node: node.all_input_nodes if node > first and node not in maps else [])
    return next(node for node in upstream if node not in maps and any(each in maps for each in node.all_input_nodes))


def holds_rank(axis: Axis, total: Size) -> bool:
    """The rank is the slowest digit of a position in the gather's result, which has `total` elements."""
    return any(product(factor) == total for factor in axis)


def shard_map(gather: Collective, matrix: IndexMap) -> IndexMap | None:
    """Split the matrix's rows into `outer`, the rank and `inner`, and leave the rank out."""
    rows, columns = matrix.axes
    if gather.ranks == 1:
        return IndexMap(((), rows, columns))
    for index, factor in enumerate(rows):
        if holds_rank((factor,), length(matrix.flat)) and (rest := divide(factor.size, gather.ranks)) is not None:
            return IndexMap((rows[:index], (Factor(rest, factor.stride), *rows[index + 1 :]), columns))
    return None
