"""The copy engine as a transport of products: the kernels that keep it in step with the matmul and with the peers.

The engine cannot wait for a peer, since a stream's wait has no deadline. So a small kernel does that for it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..device import flags, ptx
from ..device.flags import Warp
from ..device.state import ARRIVED, COMPUTED, Call
from ..device.tiles import Order
from ..launch import Chip, Launch
from . import Hooks, TileOrder, Transport
from .partials import await_slot

COUNTERS = 32  # the most bands of tiles in a push


class _Offer(NamedTuple):
    parts: tl.int32


@triton.jit
def _count_tile(warp: Warp, params: TileOrder, block: tl.tensor, tile: tl.tensor, hooks: tl.constexpr) -> None:
    """A peer sees the copies only once the sum, which the stream starts when they are complete, has announced them."""
    order = params.order
    ptx.count(flags.counter(warp, ARRIVED, (block + order.blocks - order.first) % order.blocks // order.band), "sys")


@triton.jit
def _offer(warp: Warp, params: _Offer, hooks: tl.constexpr) -> None:
    flags.await_free_slot(warp)
    flags.announce(warp, params.parts)
    flags.await_announcements(warp)
    flags.await_progress(warp, COMPUTED, params.parts)


def counting(chip: Chip, order: Order) -> Transport:
    """For a matmul that counts the finished tiles of each band, which releases the engine to send them."""
    return Transport(Hooks("count_tiles", chip.hopper, publish=_count_tile, ends_call=False), TileOrder(order))


def counter_address(call: Call, band: int) -> int:
    return call.address(ARRIVED.value) + 4 * band


def await_slots(chip: Chip, call: Call) -> Launch:
    """Wait until every slot may be written."""
    return Transport(Hooks("await_slots", chip.hopper, prepare=await_slot, ends_call=False)).alone(chip, call)


def offer(chip: Chip, call: Call, parts: int) -> Launch:
    """Tell the peers how many parts earlier kernels have left in this rank's slot, and wait until all say the same.

    The stream orders those kernels before the release, and the copies that follow after the acquires.
    """
    return Transport(Hooks("offer", chip.hopper, prepare=_offer, ends_call=False), _Offer(parts)).alone(chip, call)


def leave(chip: Chip, call: Call) -> Launch:
    """End the call, after the last copy."""
    return Transport(Hooks("leave", chip.hopper)).alone(chip, call)
