"""Bulk copies: the loop in which a warp pulls pieces across the link, and copies or sums them.

A *piece* fills the warp's buffer once. Each lane names one row of it, which may come from any rank, so several peers
are in flight at once. An operator supplies only a `Round`, which says where a piece's rows are and where they go.

All ranks claim pieces in an order in which none needs a later one, and only running warps claim. So the earliest piece
that is not done can always be finished.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..device import copies, flags, ptx
from ..device.flags import Warp
from ..device.state import RECEIVED
from ..device.sums import headroom, reduced
from . import CompiledIn


@dataclass(frozen=True, repr=False)
class Round(CompiledIn):
    """Each function takes a `Warp` and the params, then what is listed here, and last the transport's hooks."""

    claims: int  # the word of the state that counts the pieces handed out
    locate: Any  # (number of a piece): the `Piece`
    deliver: Any  # (piece, buffer): empty the buffer, and tell any warp that waits for the piece
    flag: int | None = None  # of progress, if the pieces are not all there once the call is announced


class Piece(NamedTuple):
    source: tl.tensor  # this and the next three differ between lanes
    target: tl.tensor
    used: tl.tensor
    remote: tl.tensor
    size: tl.tensor  # bytes of each row
    rows: tl.tensor  # of a sum, each of which takes one lane for each rank
    part: tl.tensor  # that it belongs to, and which the round's flag must have passed


@triton.jit
def copy(warp: Warp, params: tl.tuple, piece: Piece, buffer: tl.tensor, hooks: tl.constexpr) -> None:
    copies.put(buffer, hooks.width, piece.target, piece.size, piece.used, hooks.hopper)


@triton.jit
def add_up(
    warp: Warp,
    params: tl.tuple,
    piece: Piece,
    buffer: tl.tensor,
    hooks: tl.constexpr,
    in_slot_too: tl.constexpr = False,
) -> None:
    """Sum each row over the ranks, in float32 and in rank order. It may also replace this rank's own term."""
    ranks: tl.constexpr = hooks.ranks
    offset, factor = ptx.lane() * 16, headroom(params.divisor)
    for row in range(piece.rows):
        start = buffer + row * ranks * hooks.width + offset % hooks.width
        terms, totals = (), ()
        for peer in tl.static_range(ranks):
            terms += (copies.read_numbers(start + peer * hooks.width, hooks.dtype),)  # type: ignore[assignment]
        for index in tl.static_range(len(terms[0])):  # type: ignore[misc]
            total = factor * terms[0][index]  # type: ignore[misc]
            for peer in tl.static_range(1, ranks):
                total += factor * terms[peer][index]
            totals += (total,)  # type: ignore[assignment]
        if params.divisor != 1:
            totals = [reduced(each, params.divisor) for each in totals]  # type: ignore[assignment,var-annotated]
        vector = copies.as_vector(totals, hooks.dtype)
        copies.store_vector(ptx.from_lane(piece.target, row * ranks) + offset, offset < piece.size, vector)
        if in_slot_too:
            own = ptx.from_lane(piece.source, row * ranks + warp.call.rank)
            copies.store_vector(own + offset, offset < piece.size, vector)


@triton.jit
def _barrier(buffer: tl.tensor, hooks: tl.constexpr) -> tl.tensor:
    return buffer + hooks.lanes * hooks.width


@triton.jit
def set_up(buffer: tl.tensor, hooks: tl.constexpr) -> tl.tensor:
    """Ready a warp's buffer. Returns how many pieces it has fetched, for `pull`."""
    copies.set_up(_barrier(buffer, hooks), hooks.hopper)
    return buffer * 0


@triton.jit
def _fetch(piece: Piece, buffer: tl.tensor, way: tl.constexpr, hooks: tl.constexpr) -> None:
    if way.flag is not None:
        copies.follow_acquires(hooks.hopper)
    copies.fetch(buffer, hooks.width, piece.source, piece.size, piece.used, _barrier(buffer, hooks), hooks.hopper)


@triton.jit
def pull(
    warp: Warp,
    params: tl.tuple,
    buffer: tl.tensor,
    fetched: tl.tensor,
    pieces: tl.tensor,
    way: tl.constexpr,
    hooks: tl.constexpr,
) -> tl.tensor:
    """Once all ranks have announced the call, pull the pieces that this warp claims. Returns its `fetched` so far.

    The link must not idle, so claiming and looking at flags happen while a fetch is under way. Delivering does not:
    its release would wait for the fetch.
    """
    index = flags.claim(warp, way.claims)
    flags.await_announcements(warp)
    copies.follow_acquires(hooks.hopper)
    piece, under_way, received = way.locate(warp, params, tl.minimum(index, pieces - 1), hooks), index < 0, 0
    while index < pieces:
        if not under_way:
            if way.flag is not None:
                flags.await_progress(warp, way.flag, piece.part + 1)
            _fetch(piece, buffer, way, hooks)
        index = flags.claim(warp, way.claims)
        following, under_way = way.locate(warp, params, tl.minimum(index, pieces - 1), hooks), index < pieces
        if way.flag is not None:
            under_way &= flags.has_progressed(warp, way.flag, following.part + 1)
        copies.await_fetch(_barrier(buffer, hooks), fetched, hooks.hopper)
        way.deliver(warp, params, piece, buffer, hooks)
        if under_way:
            _fetch(following, buffer, way, hooks)
        received += tl.where(piece.used & piece.remote, piece.size // 16, 0)
        piece, fetched = following, fetched + 1
    copies.complete_stores(hooks.hopper)
    ptx.tally(warp.call.state + RECEIVED, received)
    return fetched
