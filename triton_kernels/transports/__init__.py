"""The ways in which rows cross the link.

A `Transport` moves rows between ranks and says which have arrived. It runs inside the matmul's kernel, which knows only
its hooks, or in a kernel of its own when cuBLAS does the arithmetic. A peer cannot tell which.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..device import copies, flags
from ..device.flags import CallInfo
from ..device.state import Call
from ..device.tiles import Order
from ..launch import Build, Chip, Launch


@dataclass(frozen=True, repr=False)
class CompiledIn:
    """Device functions and constants that a kernel takes as one `constexpr`."""

    name: str

    @property
    def cache_key(self) -> str:
        """For Triton, which would not see a change to a function that arrives as an argument."""
        values = [getattr(self, field.name) for field in fields(self)]
        return "-".join(str(getattr(value, "cache_key", value)) for value in values)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Hooks(CompiledIn):
    """What is compiled into a transport. Each hook is a device function of one warp, and any may be absent.

    It takes a `Warp` and the transport's params, then what is listed here, and last these hooks.
    """

    hopper: bool
    # Every warp that will multiply runs this first.
    prepare: Any = None
    # Wait until this rank's own rows may be loaded.
    await_own: Any = None
    # (first row, end, byte): wait until that byte of a block's rows may be loaded, and return how many bytes may.
    await_rows: Any = None
    # (block, number of the tile): a tile of the product is in memory.
    publish: Any = None
    # (buffer, number of the warp): move data, until there is none left to claim.
    move: Any = None
    ends_call: bool = True  # no later kernel or copy reads a slot in this call
    block: int = 0  # rows of a block, and columns of a panel
    lanes: int = 0  # rows of a warp's buffer
    width: int = 0  # bytes in each
    ranks: int = 0  # if it sums over them
    dtype: Any = None  # of what it sums
    first: Any = None  # the `bulk.Round`s that it moves data in
    second: Any = None
    find: Any = None  # a function of the transport's own, by which its forms differ

    @property
    def buffer_bytes(self) -> int:
        """With the barrier that follows the rows, and the room that keeps the next buffer aligned."""
        return self.lanes * self.width + 128


class TileOrder(NamedTuple):
    """The params of a transport that moves nothing itself. The matmul takes its order from any transport's."""

    order: Order


class Transport(NamedTuple):
    hooks: Hooks
    params: tuple[Any, ...] = ()  # the hooks' sizes and addresses
    pieces: int = 1  # how many warps it has work for
    counted_words: int = 0  # of the state's counters, to clear at the end

    def call_info(self, call: Call) -> CallInfo:
        return CallInfo(call.state, call.signature, call.timeout_ns, call.rank, int(call.mirrored), self.counted_words)

    def alone(self, chip: Chip, call: Call) -> Launch:
        """A kernel that runs the transport with no matmul."""
        programs = min(_WARPS_ALONE * chip.multiprocessors if chip.capability else chip.multiprocessors, self.pieces)
        return Launch(transport_alone, programs, (self.call_info(call), self.params), (self.hooks,), Build(num_warps=1))


_WARPS_ALONE = 8  # on each SM


@triton.jit
def transport_alone(call: CallInfo, params: tl.tuple, hooks: tl.constexpr) -> None:
    buffer = copies.reserve(hooks.buffer_bytes)
    warp = flags.begin(call)
    if hooks.prepare is not None:
        hooks.prepare(warp, params, hooks)
    if hooks.move is not None:
        hooks.move(warp, params, buffer, 0, hooks)
    flags.leave(warp, 1, hooks.ends_call)
