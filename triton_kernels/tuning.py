"""Choose a matmul's tile by rule.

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
    cost: float  # time for one multiply-add, relative to the best tile's


# For 16-bit operands on Hopper and later.
_LARGE = (Tile(128, 256, 64, 8, 1.0), Tile(256, 128, 64, 8, 1.0))
_SMALL = (Tile(128, 128, 64, 8, 1.15), Tile(64, 128, 64, 4, 1.6))
_FLOAT32 = (Tile(128, 128, 32, 8, 1.0), Tile(64, 64, 32, 4, 1.6))
_INTERPRETED = (Tile(32, 64, 64, 4, 1.0),)

# A program of the small kernel must fit on an SM beside one of the matmul: 8 x 32 x 208 + 4 x 32 x 96 = 65,536.
_MATMUL_REGISTERS = 208
_COMPANION_REGISTERS = 96
_COMPANION_SHARED_BYTES = 2048


def candidates(chip: Chip, itemsize: int) -> tuple[Tile, ...]:
    if chip.capability == 0:
        return _INTERPRETED
    if itemsize == 4:
        return _FLOAT32
    return _LARGE + _SMALL if chip.hopper else _SMALL


@functools.lru_cache(maxsize=4096)
def choose_tile(chip: Chip, itemsize: int, rows: int, widths: tuple[int, ...]) -> Tile:
    """The tile whose last wave ends first."""

    def duration(tile: Tile) -> float:
        count = -(-rows // tile.m) * sum(-(-width // tile.n) for width in widths)
        return -(-count // chip.multiprocessors) * tile.m * tile.n * tile.cost

    return min(candidates(chip, itemsize), key=duration)


def matmul_build(chip: Chip, tile: Tile, itemsize: int, *, second: bool) -> Build:
    """As many stages of loads as fit beside the epilogue's half tile and a program of the small kernel."""
    room = chip.shared_bytes - _COMPANION_SHARED_BYTES - tile.m * tile.n // 2 * itemsize
    stages = min(room // ((tile.m + tile.n) * tile.k * itemsize), 6)
    registers = _MATMUL_REGISTERS if chip.hopper else None
    return Build(tile.warps, stages, registers, launch_pdl=second and chip.hopper)


def companion_build(chip: Chip, *, second: bool) -> Build:
    return Build(4, 1, _COMPANION_REGISTERS, launch_pdl=second and chip.hopper)
