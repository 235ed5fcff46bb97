"""Choose tiles and transports by rule.

Kernels that wait cannot be autotuned: each rank would rerun them a different number of times.
"""

import functools
from typing import NamedTuple

from .launch import Build, Chip


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    cost: float  # time for one multiply-add, relative to the first tile's; `python -m benchmarks.tiles` measures it
    side: int = 0  # columns of the second and third weights that a gather's tile holds beside `n` of the first

    def columns(self, widths: tuple[int, ...]) -> int:
        """How many tiles lie side by side."""
        if self.side:
            return max(-(-widths[0] // self.n), sum(-(-width // self.side) for width in widths[1:]))
        return sum(-(-width // self.n) for width in widths)


# For 16-bit operands.
_LARGE = (Tile(128, 256, 64, 8, 1.0), Tile(256, 128, 64, 8, 1.03))
_SMALL = (Tile(128, 128, 64, 8, 1.25), Tile(64, 128, 64, 4, 1.8))
# Block sizes are powers of two, which tile q, k and v badly. A block of q and a thin one of k or v tile them well.
_PAIRED = (Tile(128, 128, 64, 8, 1.12, 64), Tile(128, 128, 64, 8, 1.2, 32), Tile(128, 64, 64, 8, 1.5, 32))
_FLOAT32 = (Tile(128, 128, 32, 8, 1.0), Tile(64, 64, 32, 4, 1.6))
_INTERPRETED = (Tile(32, 64, 64, 4, 1.0), Tile(32, 64, 64, 4, 1.0, 32))

# The small kernel must fit on an SM beside the matmul: 8 x 32 x 184 + 4 x 32 x 136 registers are under 65,536.
_MATMUL_REGISTERS = 184
_COMPANION_REGISTERS = 136
_COMPANION_SHARED_BYTES = 2048


def candidates(chip: Chip, itemsize: int) -> tuple[Tile, ...]:
    if chip.capability == 0:
        return _INTERPRETED
    if itemsize == 4:
        return _FLOAT32
    return _LARGE + _SMALL + _PAIRED if chip.shared_bytes > 200 << 10 else _SMALL


def work(chip: Chip, tile: Tile, rows: int, widths: tuple[int, ...]) -> int:
    """The elements that the busiest SM computes."""
    count = -(-rows // tile.m) * tile.columns(widths)
    return -(-count // chip.multiprocessors) * tile.m * (tile.n + tile.side)


@functools.lru_cache(maxsize=4096)
def choose_tile(chip: Chip, itemsize: int, rows: int, widths: tuple[int, ...]) -> Tile:
    """The tile whose last wave ends first."""
    usable = [tile for tile in candidates(chip, itemsize) if len(widths) > 1 or not tile.side]
    return min(usable, key=lambda tile: work(chip, tile, rows, widths) * tile.cost)


def uses_copy_engine(chip: Chip, fast_link: bool, message_bytes: int) -> bool:
    """Whether the copy engine moves messages of this size, rather than a small kernel beside the matmul.

    The kernel has the least latency. But while its loads queue on a slow link, they stall the matmul on the same SM,
    and before Hopper it cannot run beside the matmul at all.
    """
    return message_bytes >= 256 << 10 and not (fast_link and chip.hopper)


@functools.cache
def matmul_build(chip: Chip, tile: Tile, itemsize: int, *, early: bool) -> Build:
    """As many stages of loads as fit beside the epilogue's half tile and a program of the small kernel."""
    width = tile.n + tile.side
    room = chip.shared_bytes - _COMPANION_SHARED_BYTES - tile.m * width // 2 * itemsize
    # Blackwell keeps a second copy of a float32 operand.
    stages = min(room // ((tile.m + width) * tile.k * itemsize), 6 if itemsize == 2 else 4)
    return Build(tile.warps, stages, _MATMUL_REGISTERS if chip.hopper else None, launch_pdl=early and chip.hopper)


@functools.cache
def companion_build(chip: Chip, *, early: bool) -> Build:
    return Build(4, 1, _COMPANION_REGISTERS, launch_pdl=early and chip.hopper)
