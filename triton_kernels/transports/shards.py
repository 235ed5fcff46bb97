"""The transports of an all-gather, whose rows a matmul is waiting for.

The gathered matrix is cut into `outer * ranks` segments of `inner` rows, and segment `s` comes from rank `s % ranks`.
A rank first *stages* its shard, in its slot and in its place in the matrix, and announces that. Then it pulls the rest.

Bulk copies cut rows into parts, and bring the first part of all the rows that a wave of tiles needs before the second.
So the matmul follows them step by step, and ends soon after the last byte. The copy engine pulls one segment at a time,
and one counter says how far it has got.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ..device import copies, flags, ptx, tiles
from ..device.flags import Warp
from ..device.job import WHOLE_ROW
from ..device.state import ARRIVED, BLOCK_WORDS, COPIES_CLAIMED, FIRST_CLAIMED, STAGED, Call
from ..device.tiles import Order
from ..launch import Chip, ceil_div, tuning
from ..launch.steps import Copy, Step, Write
from . import Hooks, Transport, bulk
from .bulk import Piece

PARTS = tl.constexpr(2 * BLOCK_WORDS.value)  # the most in a row: one for each lane
_STAGED_VECTORS = tl.constexpr(8)  # that a lane has in flight
_STAGED_BYTES = tl.constexpr(_STAGED_VECTORS.value * 512)


class Params(NamedTuple):
    shard: tl.int64  # this and the next are addresses of rows that are `pitch` bytes apart
    gathered: tl.int64
    pitch: tl.int32
    ranks: tl.int32
    outer: tl.int32
    inner: tl.int32
    strips: tl.int32  # pieces down a block
    width: tl.int32  # of a piece, in bytes
    across: tl.int32  # pieces along a row
    part_shift: tl.int32  # `1 << part_shift` of those make a part
    order: Order


@triton.jit
def staged_pieces(size: tl.tensor) -> tl.tensor:
    """At least one, so that some warp announces the call."""
    return tl.maximum((size + _STAGED_BYTES - 1) // _STAGED_BYTES, 1).to(tl.int32)


@triton.jit
def stage(warp: Warp, source: tl.tensor, segments: tl.tensor, segment_bytes: tl.tensor, gathered: tl.tuple) -> None:
    """Copy segments to this rank's slot and announce them. They may also take their places in a `gathered` matrix.

    That is its address and the number of ranks. The loads are ordinary ones, which stall nothing on this device.
    """
    segment_pieces = staged_pieces(segment_bytes)
    pieces = segments * segment_pieces
    slot, index, done = flags.slot_of(warp, warp.call.rank), flags.claim(warp, FIRST_CLAIMED), 0
    while index < pieces:
        o, start = index // segment_pieces, (index % segment_pieces).to(tl.int64) * _STAGED_BYTES
        start += ptx.lane() * 16
        own, vectors = o * segment_bytes + start, ()
        for each in tl.static_range(_STAGED_VECTORS):
            vectors += (copies.load_vector(source + own + each * 512, start + each * 512 < segment_bytes),)  # type: ignore[assignment]
        index = flags.claim(warp, FIRST_CLAIMED)
        if done == 0:
            flags.await_free_slot(warp)
        for each in tl.static_range(_STAGED_VECTORS):
            within = start + each * 512 < segment_bytes
            copies.store_vector(slot + own + each * 512, within, vectors[each])
            if len(gathered) > 0:
                place = gathered[0] + (o * gathered[1] + warp.call.rank) * segment_bytes + start
                copies.store_vector(place + each * 512, within, vectors[each])
        done += 1
    if done > 0:  # noqa: SIM102 - Triton would evaluate both sides of an `and`
        if flags.completes(flags.counter(warp, STAGED), done, pieces):
            flags.announce(warp, 0)


@triton.jit
def _stage(warp: Warp, params: Params, hooks: tl.constexpr) -> None:
    stage(warp, params.shard, params.outer, params.inner.to(tl.int64) * params.pitch, (params.gathered, params.ranks))


@triton.jit
def _await_staged(warp: Warp, params: Params, hooks: tl.constexpr) -> None:
    pieces = params.outer * staged_pieces(params.inner.to(tl.int64) * params.pitch)
    ptx.await_counts(flags.counter(warp, STAGED), pieces, 0, "gpu")


@triton.jit
def _locate(warp: Warp, params: Params, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    """The bands are the matmul's, less the blocks that hold only this rank's own rows."""
    order, lane = params.order, ptx.lane()
    blocks = order.blocks - order.own
    lead, band = ((blocks - 1) % order.band + 1) * params.strips, order.band * params.strips
    strip, across = tiles.swept(index, blocks * params.strips, params.across, lead, band)
    block = tiles.block_at(order, order.own + strip // params.strips)
    row, start = block * hooks.block + strip % params.strips * hooks.lanes + lane, across * params.width
    segment = row // params.inner
    o, peer = segment // params.ranks, segment % params.ranks
    source = flags.slot_of(warp, peer) + (row + (o - segment) * params.inner).to(tl.int64) * params.pitch + start
    used = (lane < hooks.lanes) & (o < params.outer) & (peer != warp.call.rank)
    target = params.gathered + row.to(tl.int64) * params.pitch + start
    size = tl.minimum(params.pitch - start, params.width)
    return Piece(source, target, used, used, size, index, block * PARTS + (across >> params.part_shift))


@triton.jit
def deliver(warp: Warp, params: tl.tuple, piece: Piece, buffer: tl.tensor, hooks: tl.constexpr) -> None:
    bulk.copy(warp, params, piece, buffer, hooks)
    copies.complete_stores(hooks.hopper)
    ptx.count(flags.counter(warp, ARRIVED, piece.part), "gpu")


@triton.jit
def _pull(warp: Warp, params: Params, buffer: tl.tensor, mover: tl.tensor, hooks: tl.constexpr) -> None:
    way: tl.constexpr = hooks.first
    pieces = (params.order.blocks - params.order.own) * params.strips * params.across
    bulk.pull(warp, params, buffer, bulk.set_up(buffer, hooks), pieces, way, hooks)


_SHARDS = bulk.Round("shards", COPIES_CLAIMED.value, _locate, deliver)


@triton.jit
def _counter_of(warp: Warp, params: tl.tuple, block: tl.tensor, strips: tl.tensor, part: tl.tensor) -> tl.tuple:
    """The counter of a part of a block's rows, and what it shows once they have arrived."""
    pieces = tl.minimum(params.across - (part << params.part_shift), 1 << params.part_shift) * strips
    return flags.counter(warp, ARRIVED, block * PARTS + part), pieces


@triton.jit
def await_pieces(warp: Warp, params: tl.tuple, block: tl.tensor, strips: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Wait for a block's pieces along its rows, up to number `last`. Returns how many of them have arrived."""
    counters, counts = _counter_of(warp, params, block, strips, ptx.lane())
    shift = params.part_shift
    return ptx.await_counts(counters, counts, tl.minimum(last >> shift, PARTS - 1), "gpu") << shift


@triton.jit
def has_arrived(warp: Warp, params: tl.tuple, block: tl.tensor, strips: tl.tensor, part: tl.tensor) -> tl.tensor:
    """For each lane's block. If so, the lane has acquired that part of the rows."""
    counter, count = _counter_of(warp, params, block, strips, part)
    return ptx.read_count(counter) >= count


@triton.jit
def _await_parts(
    warp: Warp, params: Params, row: tl.tensor, end: tl.tensor, byte: tl.tensor, hooks: tl.constexpr
) -> tl.tensor:
    order, block, arrived = params.order, row // hooks.block, row * 0 + WHOLE_ROW
    if (block + order.blocks - order.first) % order.blocks >= order.own:
        pieces = await_pieces(warp, params, block, params.strips, byte // params.width)
        if pieces < params.across:
            arrived = pieces * params.width
    copies.follow_acquires(hooks.hopper)
    return arrived


@triton.jit
def _meet(warp: Warp, params: Params, buffer: tl.tensor, mover: tl.tensor, hooks: tl.constexpr) -> None:
    flags.await_announcements(warp)


@triton.jit
def _await_engine(
    warp: Warp, params: Params, row: tl.tensor, end: tl.tensor, byte: tl.tensor, hooks: tl.constexpr
) -> tl.tensor:
    """The counter counts rows from this rank's first, around the end. An earlier kernel has staged its own."""
    m, own_row = params.outer * params.ranks * params.inner, warp.call.rank * params.inner
    end = tl.minimum(end, m)
    distance = tl.where(row >= own_row, end - own_row, tl.minimum(end + m - own_row, m))
    ptx.await_counts(flags.counter(warp, ARRIVED), tl.where(distance > params.inner, distance, 0), 0, "sys")
    copies.follow_acquires(hooks.hopper)
    return row * 0 + WHOLE_ROW


class Shards(NamedTuple):
    """What is the same on every rank."""

    outer: int
    ranks: int
    inner: int
    pitch: int

    @property
    def m(self) -> int:
        return self.outer * self.ranks * self.inner


def part_shift(across: int) -> int:
    return (ceil_div(across, PARTS.value) - 1).bit_length()


def pieces_to_stage(size: int) -> int:
    return ceil_div(size, _STAGED_BYTES.value)


def counters_needed(rows: int) -> int:
    return ceil_div(rows, tuning.LEAST_BLOCK_ROWS) * BLOCK_WORDS.value


@functools.lru_cache(maxsize=4096)
def _params(chip: Chip, shards: Shards, rank: int, band: int, dealt: bool) -> Params:
    """The params, with zeros for addresses. Bands are counted from the end, so that the last one is a whole wave."""
    outer, ranks, inner, pitch = shards
    block, (lanes, _) = tuning.block_rows(chip), tuning.shard_buffer(chip)
    width = tuning.piece_width(chip, shards.m, pitch)
    blocks, first = ceil_div(shards.m, block), ceil_div(rank * inner, block)
    own = max((rank + 1) * inner // block - first, 0)
    hands = min(outer * ranks - 1, 32) if dealt else 1
    order = Order(blocks, first % blocks, own, hands, blocks - own, hands, (blocks - 1) % band + 1, band, 1)
    strips, across = ceil_div(min(shards.m, block), lanes), ceil_div(pitch, width)
    return Params(0, 0, pitch, ranks, outer, inner, strips, width, across, part_shift(across), order)


def _hooks(chip: Chip, name: str, **hooks: object) -> Hooks:
    return Hooks(name, chip.hopper, block=tuning.block_rows(chip), **hooks)  # type: ignore[arg-type]


def in_bulk(chip: Chip, call: Call, shards: Shards, shard: int, gathered: int, band: int) -> Transport:
    params = _params(chip, shards, call.rank, band, True)._replace(shard=shard, gathered=gathered)
    lanes, width = tuning.shard_buffer(chip)
    waits = {"await_own": _await_staged, "await_rows": _await_parts}
    hooks = _hooks(chip, "pull_shards", prepare=_stage, move=_pull, first=_SHARDS, lanes=lanes, width=width, **waits)
    blocks = params.order.blocks
    pieces = max(blocks * params.strips * params.across, shards.outer * pieces_to_stage(shards.inner * shards.pitch))
    return Transport(hooks, params, pieces, blocks * BLOCK_WORDS.value)


def by_engine(
    chip: Chip, call: Call, shards: Shards, shard: int, gathered: int, band: int
) -> tuple[Transport, Transport]:
    """The transport that stages the shard before the `engine_copies`, and the one that waits for their rows."""
    params = _params(chip, shards, call.rank, band, False)._replace(shard=shard, gathered=gathered)
    offer = _hooks(chip, "offer_shard", prepare=_stage, move=_meet, ends_call=False)
    follow = _hooks(chip, "follow_engine", await_rows=_await_engine)
    pieces = shards.outer * pieces_to_stage(shards.inner * shards.pitch)
    return Transport(offer, params, pieces), Transport(follow, params, counted_words=2)


def engine_copies(call: Call, shards: Shards, gathered: int, due: Sequence[int]) -> Iterator[Step]:
    """In the matmul's order. The counter is written whenever the number of copies that are left is `due`."""
    outer, ranks, inner, pitch = shards
    size, distances = inner * pitch, [distance for distance in range(outer * ranks) if distance % ranks]
    for sent, distance in enumerate(distances, 1):
        segment = (call.rank + distance) % (outer * ranks)
        o, peer = divmod(segment, ranks)
        yield Copy(gathered + segment * size, call.slots[peer] + o * size, size)
        if len(distances) - sent in due:
            yield Write(call.address(ARRIVED.value), (distance + 1) * inner)
