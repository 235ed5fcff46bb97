"""The transports that pull rows of every rank's product, for an all-to-all or to combine the experts' outputs.

A rank writes its product to its own slot, in sweeps that each hold something for every peer. If the peers take
columns, a sweep is a band of rows. If they take rows, as tokens do from their experts, it is a few columns of all rows.
One flag says how many blocks of rows, or panels of columns, are complete. So ranks may differ in their tiles, their
groups and their numbers of rows.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..device import flags, ptx, tiles
from ..device.flags import Warp
from ..device.state import ARRIVED, COMPUTED, FIRST_CLAIMED, SIGNATURE_BITS, SUMS_CLAIMED
from ..device.tiles import Groups, Order
from ..launch import TRITON_DTYPES, Chip, ceil_div, tuning
from ..launch.tuning import Tile
from . import Hooks, Transport, bulk
from .bulk import Piece
from .partials import await_slot

_EVERYTHING = tl.constexpr((1 << SIGNATURE_BITS.value) - 1)


class Target(NamedTuple):
    """The result is `[ranks, outer, inner]` segments. If they are routed, it is the sums over `[outer, inner]` rows."""

    way: Any
    ranks: int
    outer: int
    inner: int
    segment: int  # in bytes
    out: int  # an address
    places: int = 0  # if routed: the address of each term's `row * ranks + rank`


class Params(NamedTuple):
    ranks: tl.int32
    outer: tl.int32
    inner: tl.int32
    segment: tl.int32
    out: tl.int64
    places: tl.int64
    strips: tl.int32  # pieces down the result
    across: tl.int32  # pieces along a segment
    pieces: tl.int32
    divisor: tl.int32
    columns: tl.int32  # of tiles
    sweep_columns: tl.int32
    sweep_parts: tl.int32  # the blocks or panels that a sweep completes
    groups: Groups
    order: Order


@triton.jit
def _by_columns(warp: Warp, params: Params, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    height: tl.constexpr = hooks.lanes // hooks.ranks
    strip, across = index // (params.inner * params.across), index % (params.inner * params.across)
    i, start = across // params.across, across % params.across * hooks.width
    down, peer = ptx.lane() // hooks.ranks, ptx.lane() % hooks.ranks
    row = (strip * height + down).to(tl.int64)
    source = flags.slot_of(warp, peer) + ((row * params.inner + i) * hooks.ranks + warp.call.rank) * params.segment
    target = params.out + ((peer * params.outer + row) * params.inner + i) * params.segment
    used, size = (down < height) & (row < params.outer), tl.minimum(params.segment - start, hooks.width)
    block = (tl.minimum((strip + 1) * height, params.outer) - 1) // hooks.block
    return Piece(source + start, target + start, used, peer != warp.call.rank, size, index, block)


@triton.jit
def _in_columns(params: Params, index: tl.tensor, hooks: tl.constexpr) -> tl.tuple:
    """A piece's first row of the result, its first byte there, its size, and the last panel that it needs."""
    strips = tl.maximum(params.strips, 1)
    first, start = tl.maximum(index, 0) % strips * (hooks.lanes // hooks.ranks), index // strips * hooks.width
    size = tl.minimum(params.segment - start, hooks.width)
    return first, start, size, (start + size - 1) // (hooks.block * hooks.dtype.primitive_bitwidth // 8)


@triton.jit
def _by_rows(warp: Warp, params: Params, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    first, start, size, panel = _in_columns(params, index, hooks)
    down, peer, rows = ptx.lane() // hooks.ranks, ptx.lane() % hooks.ranks, params.outer * params.inner
    row = first + down
    own = (row // params.inner * hooks.ranks + warp.call.rank) * params.inner + row % params.inner
    source = flags.slot_of(warp, peer) + own.to(tl.int64) * params.segment + start
    target = params.out + (peer * rows + row).to(tl.int64) * params.segment + start
    used = (down < hooks.lanes // hooks.ranks) & (row < rows)
    return Piece(source, target, used, peer != warp.call.rank, size, index, panel)


@triton.jit
def _routed(warp: Warp, params: Params, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    """A sum's terms are a token's choices, so `hooks.ranks` counts those."""
    first, start, size, panel = _in_columns(params, index, hooks)
    rows, down = tl.minimum(params.outer - first, hooks.lanes // hooks.ranks), ptx.lane() // hooks.ranks
    choice = tl.where(down < rows, first * hooks.ranks + ptx.lane(), 0)
    place = tl.load(params.places.to(tl.pointer_type(tl.int32)) + choice)
    peer, row = place % params.ranks, place // params.ranks
    source = flags.slot_of(warp, peer) + row.to(tl.int64) * params.segment + start
    target = params.out + (first + down).to(tl.int64) * params.segment + start
    return Piece(source, target, down < rows, peer != warp.call.rank, size, rows, panel)


@triton.jit
def _tiles(params: Params) -> tuple[tl.tensor, tl.tensor]:
    """How many there are in all, and in a sweep."""
    blocks = tiles.counted(params.groups, 0, params.order.blocks)
    return blocks * params.columns, tl.maximum(tl.minimum(params.order.band, blocks), 1) * params.sweep_columns


@triton.jit
def _count_tile(warp: Warp, params: Params, block: tl.tensor, tile: tl.tensor, hooks: tl.constexpr) -> None:
    ptx.count(flags.counter(warp, ARRIVED, tile // _tiles(params)[1]), "gpu")


@triton.jit
def _tell_progress(warp: Warp, params: Params) -> None:
    total, each = _tiles(params)
    sweeps = tl.cdiv(total, each)
    done = sweeps * 0
    while done < sweeps:
        sweep = done + ptx.lane()
        counters = flags.counter(warp, ARRIVED, tl.minimum(sweep, sweeps - 1))
        counts = tl.where(sweep < sweeps, tl.minimum(total - sweep * each, each), 1 << 30)
        done += ptx.await_counts(counters, counts, 0, "gpu")
        flags.tell_progress(warp, done * params.sweep_parts, done * 0)


@triton.jit
def _move(warp: Warp, params: Params, buffer: tl.tensor, mover: tl.tensor, hooks: tl.constexpr) -> None:
    """Beside a matmul, one program's second warp tells of progress before it pulls."""
    way: tl.constexpr = hooks.first
    fetched = bulk.set_up(buffer, hooks)
    if (hooks.publish is None) or mover == 1:  # noqa: SIM102 - Triton would evaluate both sides of an `and`
        if flags.claim(warp, FIRST_CLAIMED) == 0:
            flags.await_free_slot(warp)
            flags.announce(warp, tl.where(_tiles(params)[0] == 0, _EVERYTHING, 0))
            if hooks.publish is not None:
                _tell_progress(warp, params)
    bulk.pull(warp, params, buffer, fetched, params.pieces, way, hooks)


BY_COLUMNS = bulk.Round("columns_of_products", SUMS_CLAIMED.value, _by_columns, bulk.copy, flag=COMPUTED.value)
BY_ROWS = bulk.Round("rows_of_products", SUMS_CLAIMED.value, _by_rows, bulk.copy, flag=COMPUTED.value)
ROUTED = bulk.Round("combine", SUMS_CLAIMED.value, _routed, bulk.add_up, flag=COMPUTED.value)


def counters_needed(m: int, n: int) -> int:
    return ceil_div(max(m, n), tuning.LEAST_BLOCK_ROWS)


def most_terms(chip: Chip) -> int:
    return tuning.buffer(chip)[0]


def in_bulk(
    chip: Chip, target: Target, n: int, dtype: torch.dtype, tile: Tile | None, groups: Groups, blocks: int
) -> Transport:
    """For a matmul of at most this many `blocks`. With no `tile`, the product is there before the transport starts."""
    way, ranks, outer, inner, segment, out, places = target
    block, (lanes, width), terms = tuning.block_rows(chip), tuning.buffer(chip), inner if way is ROUTED else ranks
    strips, across = ceil_div(outer * inner if way is BY_ROWS else outer, lanes // terms), ceil_div(segment, width)
    pieces, columns = strips * across * (inner if way is BY_COLUMNS else 1), ceil_div(n, tile.n) if tile else 0
    if way is BY_COLUMNS:
        band = max(chip.multiprocessors // max(columns, 1), 1)
        order, sweep = tiles.in_sequence(blocks, 0, band), (max(columns, 1), band)
    else:
        abreast = tuning.columns_abreast(tile, n) if tile else 1
        order, sweep = tiles.in_sequence(blocks, 0, blocks, abreast), (abreast, abreast * tile.panels if tile else 0)
    params = Params(
        ranks, outer, inner, segment, out, places, strips, across, pieces, 1, columns, *sweep, groups, order
    )
    beside_matmul = {"prepare": await_slot, "publish": _count_tile} if tile else {}
    constants = {"block": block, "lanes": lanes, "width": width, "ranks": terms, "dtype": TRITON_DTYPES[dtype]}
    hooks = Hooks(way.name, chip.hopper, move=_move, first=way, **beside_matmul, **constants)
    sweeps = ceil_div(blocks, order.band) * columns // sweep[0]
    return Transport(hooks, params, max(pieces, 1), ceil_div(sweeps, 2))
