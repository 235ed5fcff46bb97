"""Time each tile on each shape, for the table in `tuning.py`, and show how well its rule chooses."""

import argparse
import statistics
from unittest import mock

import torch

from tpbackend.triton_kernels.launch import chip_of, tuning

from . import running, timing
from .operators import problem
from .rigs import DTYPE, Loopback
from .shapes import suite


def _with_tile(run: timing.Run, tile: tuning.Tile) -> timing.Run:
    def patched() -> object:
        with mock.patch.object(tuning, "choose_tile", return_value=tile):
            return run()

    return patched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rig", choices=("scale", "solo"), nargs="?", default="solo")
    arguments = parser.parse_args()
    running.start(arguments.rig)
    shapes = suite("llama", 8, arguments.rig == "scale")
    rig, chip = Loopback(arguments.rig, 8), chip_of(torch.device("cuda", 0))
    tiles = {f"{tile.m}x{tile.n}": tile for tile in tuning.candidates(chip, DTYPE.itemsize)}
    print(f"{'microseconds; * is chosen':34}" + "".join(f"{name:>10}" for name in tiles))
    regrets, wave_times = [], {name: [] for name in tiles}
    for shape in shapes:
        run = problem(rig, shape).runs["tpbackend"]
        times = timing.device_microseconds({name: _with_tile(run, tile) for name, tile in tiles.items()})
        sizes, depth = (shape.tokens, shape.widths), shape.depths[0] if shape.kind == "gather" else 0
        with mock.patch.object(tuning, "choose_tile", wraps=tuning.choose_tile) as rule, rig.watching():
            run()
        chosen = "{}x{}".format(*tuning.choose_tile(*rule.call_args.args))
        cells = [f"{'*' * (name == chosen)}{time:.0f}" for name, time in times.items()]
        print(f"{shape!s:34}" + "".join(f"{cell:>10}" for cell in cells), flush=True)
        regrets.append(times[chosen] / min(times.values()))
        per_wave = [times[name] / tuning.schedule(chip, tile, *sizes, depth).waves for name, tile in tiles.items()]
        for samples, time in zip(wave_times.values(), per_wave, strict=True):
            samples.append(time / per_wave[0])
    print(f"{'time of a wave':34}" + "".join(f"{statistics.median(each):>10.2f}" for each in wave_times.values()))
    mean = statistics.geometric_mean(regrets)
    print(f"The rule's choice takes {mean:.3f} x the best tile's time, and {max(regrets):.3f} x at worst.")


if __name__ == "__main__":
    main()
