"""The transports of an all-to-all, or of tokens to their experts, whose rows a matmul is waiting for.

A rank stages all that it sends in its slot, and announces that. Then it pulls the rows of its matrix from every slot,
its own too. As in a gather, the first part of a band's rows comes before the second, and blocks of rows have a counter
for each part. A row consists of one segment, or of one from each rank in turn.

Ranks start with their own segments, and so read from different peers at any moment.

A token that has chosen several of a rank's experts is copied from its first row, if that has arrived by then.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..device import copies, flags, ptx, tiles
from ..device.flags import Warp
from ..device.job import WHOLE_ROW
from ..device.state import BLOCK_WORDS, COPIES_CLAIMED
from ..device.tiles import Groups, Order
from ..launch import Chip, ceil_div, tuning
from . import Hooks, Transport, bulk, shards
from .bulk import Piece
from .shards import PARTS


class Source(NamedTuple):
    """A slot holds `[ranks, outer, inner]` segments. If they are routed, it has `outer` tokens with `inner` choices."""

    ranks: tl.int32
    outer: tl.int32
    inner: tl.int32
    segment: tl.int32  # in bytes
    choices: tl.int64 = 0  # if routed: the address of each row's place among all ranks' `[ranks, outer, inner]` choices
    first_rows: tl.int64 = 0  # and that of the first row with the same token


class Params(NamedTuple):
    source: Source
    sent: tl.int64  # an address
    sent_bytes: tl.int64
    matrix: tl.int64
    m: tl.int32  # unless the table of the groups says otherwise
    segments: tl.int32  # in a row
    first_segment: tl.int32
    per_segment: tl.int32  # pieces
    across: tl.int32  # pieces along a row
    part_shift: tl.int32  # `1 << part_shift` of those make a part
    groups: Groups
    order: Order  # of the matmul's blocks


@triton.jit
def _locate(warp: Warp, counted: tl.tuple, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    """`hooks.find` gives the rank that has a row's segment, and its number in that rank's slot."""
    height: tl.constexpr = hooks.block // hooks.lanes
    params, m = counted
    order, size = params.order, params.source.segment
    strips = tl.maximum(tl.cdiv(m, hooks.lanes), 1)
    strip, across = tiles.swept(tl.maximum(index, 0), strips, params.across, order.lead * height, order.band * height)
    strip = (strip + order.first * height) % strips
    segment = (params.first_segment + across // params.per_segment) % params.segments
    row, start = strip * hooks.lanes + ptx.lane(), across % params.per_segment * hooks.width
    used = (ptx.lane() < hooks.lanes) & (row < m)
    peer, number = hooks.find(params.source, warp.call.rank, tl.where(used, row, 0), segment)
    source = flags.slot_of(warp, tl.where(used, peer, 0)) + number * size + start
    target = params.matrix + (row.to(tl.int64) * params.segments + segment) * size + start
    part, remote = across >> params.part_shift, peer != warp.call.rank
    if params.source.first_rows != 0:
        first = tl.load(params.source.first_rows.to(tl.pointer_type(tl.int32)) + row, used, 0)
        is_here = shards.has_arrived(warp, params, first // hooks.block, height, part)
        copies.follow_acquires(hooks.hopper)
        source, remote = tl.where(is_here, params.matrix + first.to(tl.int64) * size + start, source), remote & ~is_here
    return Piece(
        source, target, used, remote, tl.minimum(size - start, hooks.width), index, strip // height * PARTS + part
    )


@triton.jit
def _by_columns(source: Source, rank: tl.tensor, row: tl.tensor, segment: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    number = (rank * source.outer + row).to(tl.int64) * source.inner + segment // source.ranks
    return segment % source.ranks, number


@triton.jit
def _by_rows(source: Source, rank: tl.tensor, row: tl.tensor, segment: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    stretch = row // source.inner
    number = (rank * source.outer + stretch // source.ranks).to(tl.int64) * source.inner + row % source.inner
    return stretch % source.ranks, number


@triton.jit
def _routed(source: Source, rank: tl.tensor, row: tl.tensor, segment: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    token = tl.load(source.choices.to(tl.pointer_type(tl.int32)) + row) // source.inner
    return token // source.outer, (token % source.outer).to(tl.int64)


@triton.jit
def _stage(warp: Warp, params: Params, hooks: tl.constexpr) -> None:
    shards.stage(warp, params.sent, 1, params.sent_bytes, ())


@triton.jit
def _pull(warp: Warp, params: Params, buffer: tl.tensor, mover: tl.tensor, hooks: tl.constexpr) -> None:
    way: tl.constexpr = hooks.first
    m = tiles.counted(params.groups, 1, params.m)
    bulk.pull(
        warp, (params, m), buffer, bulk.set_up(buffer, hooks), tl.cdiv(m, hooks.lanes) * params.across, way, hooks
    )


@triton.jit
def _await_rows(
    warp: Warp, params: Params, row: tl.tensor, end: tl.tensor, byte: tl.tensor, hooks: tl.constexpr
) -> tl.tensor:
    """Bytes count from the first segment on. A group's block may lie across two of those that have counters."""
    m, size, pieces = tiles.counted(params.groups, 1, params.m), params.source.segment, params.across
    last = byte // size * params.per_segment + byte % size // hooks.width
    for block in range(row // hooks.block, tl.cdiv(tl.minimum(end, m), hooks.block)):
        strips = tl.cdiv(tl.minimum(m - block * hooks.block, hooks.block), hooks.lanes)
        pieces = tl.minimum(pieces, shards.await_pieces(warp, params, block, strips, last))
    copies.follow_acquires(hooks.hopper)
    arrived = pieces // params.per_segment * size + pieces % params.per_segment * hooks.width
    return tl.where(pieces < params.across, arrived, WHOLE_ROW)


BY_COLUMNS, BY_ROWS, ROUTED = _by_columns, _by_rows, _routed
_ROWS = bulk.Round("rows", COPIES_CLAIMED.value, _locate, shards.deliver)


def in_bulk(
    chip: Chip,
    way: triton.JITFunction,
    source: Source,
    sent: torch.Tensor,
    matrix: torch.Tensor,
    groups: Groups,
    order: Order,
    first_segment: int = 0,
) -> Transport:
    block, (lanes, width), m = tuning.block_rows(chip), tuning.row_buffer(chip), len(matrix)
    segments, per_segment = source.inner * source.ranks if way is BY_COLUMNS else 1, ceil_div(source.segment, width)
    across, sent_bytes = segments * per_segment, len(sent) * source.segment
    sizes = (m, segments, first_segment, per_segment, across, shards.part_shift(across))
    params = Params(source, sent.data_ptr(), sent_bytes, matrix.data_ptr(), *sizes, groups, order)
    functions = {"prepare": _stage, "await_rows": _await_rows, "move": _pull, "first": _ROWS, "find": way}
    hooks = Hooks(f"pull{way.__name__}", chip.hopper, block=block, lanes=lanes, width=width, **functions)
    pieces = max(ceil_div(m, lanes) * across, shards.pieces_to_stage(sent_bytes))
    return Transport(hooks, params, pieces, ceil_div(m, block) * BLOCK_WORDS.value)
