"""Measure the cost of each tile, for the table in triton_kernels/tuning.py, and show how well its rule chooses."""

import statistics
import sys
from unittest import mock

import torch

from tpbackend.triton_kernels import tuning
from tpbackend.triton_kernels.launch import chip_of

from . import timing
from .operators import peer_bytes, problem
from .rigs import DTYPE, Loopback
from .shapes import suite


def _with_tile(run: timing.Run, tile: tuning.Tile) -> timing.Run:
    def patched() -> object:
        with mock.patch.object(tuning, "choose_tile", return_value=tile):
            return run()

    return patched


def _name(tile: tuning.Tile) -> str:
    return f"{tile.m}x{tile.n}" + (f"+{tile.side}" if tile.side else "")


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and PyTorch sees none.")
    shapes = suite("llama", 8)
    rig, chip = Loopback(8, peer_bytes(shapes), link=False), chip_of(torch.device("cuda", 0))
    tiles = tuning.candidates(chip, DTYPE.itemsize)
    costs: dict[tuning.Tile, list[float]] = {tile: [] for tile in tiles}
    print(f"{'microseconds; * is chosen':34}" + "".join(f"{_name(tile):>12}" for tile in tiles))
    for shape in shapes:
        run = problem(rig, shape).runs["tpbackend"]
        usable = [tile for tile in tiles if len(shape.widths) > 1 or not tile.side]
        times = timing.device_microseconds({_name(tile): _with_tile(run, tile) for tile in usable})
        chosen = tuning.choose_tile(chip, DTYPE.itemsize, shape.tokens, shape.widths)
        cells = [f"{'*' * (tile == chosen)}{times[_name(tile)]:.0f}" if tile in usable else "" for tile in tiles]
        print(f"{shape!s:34}" + "".join(f"{cell:>12}" for cell in cells), flush=True)
        rates = {tile: times[_name(tile)] / tuning.work(chip, tile, shape.tokens, shape.widths) for tile in usable}
        for tile in usable:
            costs[tile].append(rates[tile] / rates[tiles[0]])
    print(f"{'cost':34}" + "".join(f"{statistics.median(costs[tile]):>12.2f}" for tile in tiles))


if __name__ == "__main__":
    main()
