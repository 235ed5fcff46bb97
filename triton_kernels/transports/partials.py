"""The transports that pull every rank's partial product, by bulk copies, while the matmuls are still at work.

A rank writes its product to its own slot, in *units* of two panels of one block of rows. Whatever their tiles, all
ranks compute the units in the same order, so one flag says how far a rank has got. A flag queues on the link behind
the data, and takes longer than a tile. So one warp does nothing else: each time it sends all progress since the last.

- A reduce-scatter sums this rank's rows. Segment `s` of `inner` rows belongs to rank `s % ranks`.
- An all-reduce in one shot sums all rows.
- In two shots, rank `r` sums every row `r` modulo `ranks`, writes the sums over those rows of its own slot, which no
  other rank reads before, and tells of that in a second flag. It copies the other rows from their owners. A warp takes
  no copy while there are sums to claim, unless another in its program does the sums.
- A gather of products copies all rows from every slot.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..device import copies, flags, ptx, tiles
from ..device.flags import Warp
from ..device.state import ARRIVED, COMPUTED, COPIES_CLAIMED, FIRST_CLAIMED, SUMMED, SUMS_CLAIMED
from ..device.tiles import Order
from ..launch import TRITON_DTYPES, Chip, ceil_div, operands, tuning
from . import Hooks, Transport, bulk
from .bulk import Piece

_BATCHES = tl.constexpr(16)  # of units: as many as one look of `ptx.await_either` takes in, and as make a wave of tiles


class Params(NamedTuple):
    out: tl.int64  # an address
    out_pitch: tl.int64  # bytes from one of its rows to the next
    own: tl.int64  # of a gather, the bytes from one rank's part of `out` to the next. Of a push, this rank's product.
    pitch: tl.int32  # bytes of a row in a slot
    m: tl.int32
    outer: tl.int32
    inner: tl.int32
    divisor: tl.int32
    columns: tl.int32  # of units
    positions: tl.int32  # blocks that are pulled
    band: tl.int32  # of those, in one sweep over the columns
    strips: tl.int32  # pieces down a unit, to sum
    copied_strips: tl.int32
    batch: tl.int32  # units that share a counter of tiles, and the next one, of pieces of sums
    computed: tl.int32  # units that an earlier kernel has left in the slot
    order: Order


class _Place(NamedTuple):
    position: tl.tensor
    column: tl.tensor
    strip: tl.tensor
    start: tl.tensor  # byte of a row
    size: tl.tensor


@triton.jit
def _pieces(params: Params, strips: tl.tensor, hooks: tl.constexpr) -> tl.tensor:
    return params.positions * params.columns * strips * (hooks.dtype.primitive_bitwidth // 16)


@triton.jit
def _place(params: Params, index: tl.tensor, strips: tl.tensor, hooks: tl.constexpr) -> _Place:
    """A buffer is as wide as a unit of 16-bit numbers."""
    across: tl.constexpr = hooks.dtype.primitive_bitwidth // 16
    lead = tl.minimum(params.band, params.positions)
    position, column = tiles.swept(index // (strips * across), params.positions, params.columns, lead, params.band)
    start = (column * across + index // strips % across) * hooks.width
    return _Place(position, column, index % strips, start, tl.minimum(params.pitch - start, hooks.width))


@triton.jit
def _row_in_slot(warp: Warp, params: Params, peer: tl.tensor, row: tl.tensor, place: _Place) -> tl.tensor:
    return flags.slot_of(warp, peer) + row.to(tl.int64) * params.pitch + place.start


@triton.jit
def _sum_of(
    warp: Warp,
    params: Params,
    place: _Place,
    block: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    step: tl.constexpr,
    shift: tl.tensor,
    hooks: tl.constexpr,
) -> Piece:
    """One strip of every `step`-th row from `first` to `stop`. In `out`, the rows lie `shift` further on."""
    height: tl.constexpr = hooks.lanes // hooks.ranks
    first += place.strip * height * step
    rows = tl.where(place.size > 0, tl.minimum(tl.cdiv(tl.maximum(stop - first, 0), step), height), 0)
    down, peer = ptx.lane() // hooks.ranks, ptx.lane() % hooks.ranks
    source = _row_in_slot(warp, params, peer, first + down * step, place)
    target = params.out + (first + down * step + shift) * params.out_pitch + place.start
    unit = tiles.number_of(params.order, block, place.column, params.columns)
    return Piece(source, target, down < rows, peer != warp.call.rank, place.size, rows, unit)


@triton.jit
def _own_rows(warp: Warp, params: Params, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    """A segment's blocks come in the matmul's order: those that start in it, then the one in which it starts."""
    place = _place(params, index, params.strips, hooks)
    o, nth = place.position % params.outer, place.position // params.outer
    start = (o * hooks.ranks + warp.call.rank) * params.inner
    stop, first_block = start + params.inner, tl.cdiv(start, hooks.block)
    later = tl.cdiv(stop, hooks.block) - first_block
    block = tl.where(nth < later, first_block + nth, start // hooks.block)
    block_end, head_end = tl.minimum(stop, (block + 1) * hooks.block), tl.minimum(stop, first_block * hooks.block)
    stop = tl.where(nth <= later, tl.where(nth < later, block_end, head_end), 0)
    first = tl.maximum(start, block * hooks.block)
    return _sum_of(warp, params, place, block, first, stop, 1, o * params.inner - start, hooks)


@triton.jit
def _pushed_rows(warp: Warp, params: Params, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    """The peers' terms lie in this rank's slot, one rank after another."""
    place, rank, peer = _place(params, index, params.strips, hooks), warp.call.rank, ptx.lane() % hooks.ranks
    o, first = place.position % params.outer, place.position // params.outer * hooks.block
    stop = tl.minimum(first + hooks.block, params.inner)
    piece = _sum_of(warp, params, place, place.position, first, stop, 1, o * params.inner, hooks)
    within = piece.source - flags.slot_of(warp, peer)
    segment = tl.where(peer == rank, o * hooks.ranks + rank, peer * params.outer + o)
    source = tl.where(peer == rank, params.own, flags.slot_of(warp, rank)) + within
    source += (segment * params.inner).to(tl.int64) * params.pitch
    return Piece(source, piece.target, piece.used, peer < 0, piece.size, piece.rows, piece.part)


@triton.jit
def _all_rows(warp: Warp, params: Params, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    place = _place(params, index, params.strips, hooks)
    first = place.position * hooks.block
    return _sum_of(warp, params, place, place.position, first, tl.minimum(first + hooks.block, params.m), 1, 0, hooks)


@triton.jit
def _dealt_rows(warp: Warp, params: Params, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    place = _place(params, index, params.strips, hooks)
    top = place.position * hooks.block
    first = top + (warp.call.rank + hooks.ranks - top % hooks.ranks) % hooks.ranks
    stop = tl.minimum(top + hooks.block, params.m)
    return _sum_of(warp, params, place, place.position, first, stop, hooks.ranks, 0, hooks)


@triton.jit
def _summed_rows(warp: Warp, params: Params, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    place = _place(params, index, params.copied_strips, hooks)
    row = place.position * hooks.block + place.strip * hooks.lanes + ptx.lane()
    owner, unit = row % hooks.ranks, tiles.number_of(params.order, place.position, place.column, params.columns)
    used = (ptx.lane() < hooks.lanes) & (row < params.m) & (owner != warp.call.rank) & (place.size > 0)
    source, target = _row_in_slot(warp, params, owner, row, place), params.out + row * params.out_pitch + place.start
    return Piece(source, target, used, used, place.size, index, unit)


@triton.jit
def _gathered_rows(warp: Warp, params: Params, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    piece, peer = _all_rows(warp, params, index, hooks), ptx.lane() % hooks.ranks
    target = piece.target + peer * params.own
    return Piece(piece.source, target, piece.used, piece.remote, piece.size, piece.rows, piece.part)


@triton.jit
def await_slot(warp: Warp, params: tl.tuple, hooks: tl.constexpr) -> None:
    flags.await_free_slot(warp)
    copies.follow_acquires(hooks.hopper)


@triton.jit
def _count_tile(warp: Warp, params: Params, block: tl.tensor, tile: tl.tensor, hooks: tl.constexpr) -> None:
    ptx.count(flags.counter(warp, ARRIVED, tile // (params.order.abreast * params.batch) * 2), "gpu")


@triton.jit
def _add_up_for_all(warp: Warp, params: Params, piece: Piece, buffer: tl.tensor, hooks: tl.constexpr) -> None:
    bulk.add_up(warp, params, piece, buffer, hooks, in_slot_too=True)
    if hooks.publish is not None:
        ptx.count(flags.counter(warp, ARRIVED, piece.part // params.batch * 2 + 1), "gpu")


@triton.jit
def _tell_progress(warp: Warp, params: Params, hooks: tl.constexpr) -> None:
    """Send the peers all progress, to the end. Half the lanes watch counters of tiles, and half those of sums."""
    units, of_sums = params.order.blocks * params.columns, ptx.lane() // _BATCHES
    each = tl.where(of_sums == 1, params.strips * (hooks.dtype.primitive_bitwidth // 16), params.order.abreast)
    batches = tl.cdiv(units, params.batch)
    computed, summed, all_told = batches * 0, batches * (0 if hooks.second is not None else 1), batches > 0
    while (computed < batches) | (summed < batches):
        batch = tl.where(of_sums == 1, summed, computed) + ptx.lane() % _BATCHES
        counters = flags.counter(warp, ARRIVED, tl.minimum(batch, batches - 1) * 2 + of_sums)
        counts = tl.where(batch < batches, tl.minimum(units - batch * params.batch, params.batch) * each, 1 << 30)
        more_computed, more_summed = ptx.await_either(counters, counts, all_told)
        computed, summed = computed + more_computed, summed + more_summed
        all_told = (tl.maximum(more_computed, more_summed) < _BATCHES) | (tl.minimum(computed, summed) == batches)
        if all_told:
            computed_units = tl.minimum(computed * params.batch, units)
            flags.tell_progress(warp, computed_units, tl.minimum(summed * params.batch, units))


@triton.jit
def _move(warp: Warp, params: Params, buffer: tl.tensor, mover: tl.tensor, hooks: tl.constexpr) -> None:
    """Beside a matmul, a program's second warp may be the one to tell of progress, and leaves the sums to its first."""
    first: tl.constexpr = hooks.first
    second: tl.constexpr = hooks.second
    fetched = bulk.set_up(buffer, hooks)
    if (hooks.publish is None) or mover == 1:  # noqa: SIM102 - Triton would evaluate both sides of an `and`
        if flags.claim(warp, FIRST_CLAIMED) == 0:
            flags.await_free_slot(warp)
            flags.announce(warp, params.computed)
            if hooks.publish is not None:
                _tell_progress(warp, params, hooks)
    if (second is None) or mover == 0:
        pieces = _pieces(params, params.strips, hooks)
        fetched = bulk.pull(warp, params, buffer, fetched, pieces, first, hooks)
        # Alone, no warp can be spared, so the last to end its sums tells of them all.
        if (second is not None) and (hooks.publish is None):  # noqa: SIM102
            if fetched > 0:  # noqa: SIM102
                if flags.completes(flags.counter(warp, ARRIVED), fetched, pieces):
                    flags.tell_progress(warp, params.computed, params.computed)
    if second is not None:
        bulk.pull(warp, params, buffer, fetched, _pieces(params, params.copied_strips, hooks), second, hooks)


_FIRST_ROUNDS = {
    way.name: way
    for way in (
        bulk.Round("scatter", SUMS_CLAIMED.value, _own_rows, bulk.add_up, flag=COMPUTED.value),
        # It starts once this rank's copies are complete, so its announcement tells the peers that they have their rows.
        bulk.Round("sum_pushed", SUMS_CLAIMED.value, _pushed_rows, bulk.add_up),
        bulk.Round("one_shot", SUMS_CLAIMED.value, _all_rows, bulk.add_up, flag=COMPUTED.value),
        bulk.Round("two_shots", SUMS_CLAIMED.value, _dealt_rows, _add_up_for_all, flag=COMPUTED.value),
        bulk.Round("gather_products", COPIES_CLAIMED.value, _gathered_rows, bulk.copy, flag=COMPUTED.value),
    )
}
_SECOND_SHOT = bulk.Round("second_shot", COPIES_CLAIMED.value, _summed_rows, bulk.copy, flag=SUMMED.value)


class Partials(NamedTuple):
    """What is the same on every rank. Only a scatter's rows are cut into segments, and otherwise `inner` is `m`."""

    way: str
    ranks: int
    m: int
    inner: int
    n: int
    dtype: torch.dtype
    average: bool

    @property
    def received(self) -> float:
        """Bytes from the peers, for each element of the product."""
        shares = {"scatter": 1, "two_shots": 2}.get(self.way, self.ranks)
        return self.dtype.itemsize * (self.ranks - 1) * shares / self.ranks


def counters_needed(chip: Chip, m: int, n: int) -> int:
    block = tuning.block_rows(chip)
    return ceil_div(m, block) * ceil_div(n, 2 * block)


@functools.lru_cache(maxsize=4096)
def _outline(chip: Chip, partials: Partials, rank: int, panels: int) -> Transport:
    """The transport, with zeros for addresses. With no `panels`, the product is there before it starts."""
    way, ranks, m, inner, n, dtype, average = partials
    block, (lanes, width) = tuning.block_rows(chip), tuning.buffer(chip)
    blocks, columns, band = ceil_div(m, block), ceil_div(n, 2 * block), tuning.BAND_ROWS // block
    outer, positions, pulled_band, rows = 1, blocks, band, min(m, block)
    order = tiles.in_sequence(blocks, 0, band, 2 // (panels or 2))
    if way in ("scatter", "sum_pushed"):
        outer, band, rows = m // (ranks * inner), ceil_div(band, ranks) * ranks, min(inner, block)
        # Compute all ranks' rows at the same pace, since a rank can sum a unit only once every rank has computed it.
        order = order._replace(own=0, hands=outer * ranks, length=inner, unit=block, lead=min(band, blocks), band=band)
        starts = [(o * ranks + rank) * inner % block for o in range(min(outer, block))] if way == "scatter" else [0]
        positions, pulled_band = outer * ceil_div(max(starts) + inner, block), band * block // (ranks * rows)
    strips = ceil_div(ceil_div(rows, ranks) if way == "two_shots" else rows, lanes // ranks)
    batch, units = max(chip.multiprocessors // _BATCHES.value, 1), blocks * columns
    computed = 0 if panels or way == "sum_pushed" else units
    sizes = (columns, positions, pulled_band, strips, ceil_div(rows, lanes), batch, computed)
    params = Params(0, 0, 0, operands.row_bytes(n, dtype), m, outer, inner, ranks if average else 1, *sizes, order)
    rounds = {"move": _move, "first": _FIRST_ROUNDS[way], "second": _SECOND_SHOT if way == "two_shots" else None}
    beside_matmul = {"prepare": await_slot, "publish": _count_tile} if panels else {}
    constants = {"block": block, "lanes": lanes, "width": width, "ranks": ranks, "dtype": TRITON_DTYPES[dtype]}
    hooks = Hooks(way, chip.hopper, **rounds, **beside_matmul, **constants)
    return Transport(hooks, params, positions * columns * strips, ceil_div(units, batch))


def in_bulk(chip: Chip, rank: int, partials: Partials, panels: int, out: torch.Tensor, own: int = 0) -> Transport:
    """For a matmul whose tiles have this many `panels`, or none if cuBLAS has written the product."""
    transport = _outline(chip, partials, rank, panels)
    addresses = (out.data_ptr(), out.stride(-2) * out.itemsize, own)
    return transport._replace(params=Params(*addresses, *transport.params[3:]))
