"""Time every path on this machine, and write the rates that fit, for the option `profile`."""

import numpy as np
import torch
import torch.distributed as dist

from tpbackend.cost import model, profiles, rates
from tpbackend.cost.rates import Rates
from tpbackend.triton_kernels.launch import chip_of

from . import running, sweep
from .results import Row
from .shapes import LLAMA_8B

_GB_PER_S = np.geomspace(0.01, 10_000, 300)  # among which a line's rate is first sought


def _line(rows: list[Row], path: rates.Path, device: Rates, most_gb_per_s: float = np.inf) -> tuple[float, float]:
    """The latency and rate with the least squares of relative errors."""
    works, times = [row["work"] for row in rows], np.array([row["us"][path] for row in rows])
    overlaps = path is rates.Path.OVERLAPPED
    matmuls = [model.kernel_us(row["work"], device) if overlaps else row["us"]["matmul"] for row in rows]

    def fit_at(rate: float) -> tuple[float, float, float]:
        rest = times - [model.busy_us(work, path, rate, us) for work, us in zip(works, matmuls, strict=True)]
        latency = max(np.average(rest, weights=times**-2), 0)
        return np.sum(((rest - latency) / times) ** 2), latency, rate

    _, _, rough = min(map(fit_at, np.minimum(_GB_PER_S, most_gb_per_s)))
    # Where transfers take far longer than the latency, a slightly wrong rate makes a very wrong latency.
    step = _GB_PER_S[1] / _GB_PER_S[0]
    _, latency, rate = min(map(fit_at, np.minimum(np.geomspace(rough / step, rough * step, 500), most_gb_per_s)))
    return round(float(latency), 1), float(f"{rate:.4g}")


def fit(rows: list[Row], device: Rates) -> Rates:
    """`device` with the lines that fit these rows of a sweep."""
    lines = []
    for kind in rates.KINDS:
        for path in device.paths:
            taken = [row for row in rows if row["work"].kind == kind and path in row["us"]]
            small, large = ([row for row in taken if row["work"].is_small is size] for size in (True, False))
            # Small messages say little about a rate, but they travel no faster than large ones.
            latency, rate = _line(large or small, path, device)
            lines.append((*_line(small or large, path, device, rate), latency, rate))
    return device._replace(lines=tuple(lines))


def _device(bench: sweep.Bench, rows: list[Row]) -> Rates:
    def teraflops(row: Row) -> float:
        work = row["work"]
        flops = 2 * work.rows * sum(work.depths) * sum(work.widths) * model.SLOWNESS[work.itemsize]
        return flops / row["us"]["matmul"] / 1e6

    source = torch.randn(64 << 20, dtype=bench.dtype, device=bench.device)
    target, heaviest = torch.empty_like(source), max((row["work"] for row in rows), key=lambda work: work.rows)
    memory = 2 * source.nbytes / bench.microseconds({"copy": lambda: target.copy_(source)}, heaviest)["copy"] / 1e3
    multiprocessors = chip_of(source.device).multiprocessors if bench.device == "cuda" else 1
    fastest = sorted(map(teraflops, rows))[-len(rows) // 10]
    return Rates("by the profile", bench.device, multiprocessors, float(f"{fastest:.3g}"), float(f"{memory:.3g}"), ())


def main() -> None:
    arguments = sweep.new_parser(__doc__, 8192, running.FOLDER / "profile.json").parse_args()
    bench = sweep.start(arguments)
    points = sweep.shapes([LLAMA_8B], bench.group.size(), arguments.rig == "cpu", arguments.most)
    rows = sweep.sweep(bench, list(points), None)
    fitted = fit(rows, _device(bench, rows))
    if bench.leads:
        profiles.save(fitted, f"{arguments.rig} rig, {bench.group.size()} ranks, {bench.hardware}", arguments.out)
        print(f"Wrote {arguments.out}. Give it to every rank, in TPBACKEND_PROFILE or as the option 'profile'.")
    dist.destroy_process_group()
