"""Time `fuse="auto"` beside no fusion and every path that it could take, from one token to 32,768."""

import argparse
import functools
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from tpbackend.compat.distributed import c10d
from tpbackend.cost import profiles, rates
from tpbackend.cost.model import Work, path_times
from tpbackend.runtime import journal

from . import results, running, timing
from .copying_group import copying_rig
from .operators import as_compiled, gathered_products, operator_for, partial_product
from .results import Row
from .rigs import DTYPE, LOOPBACKS, SCALE, SCALE_MULTIPROCESSORS, Real
from .shapes import MODELS, Model, Shape

_NARROWING = 16  # of the models on CPU
_POINT_S = 1.5  # the time to spend on a point on CPU, within the least and the most rounds


def scaled_rates() -> rates.Rates:
    """The default rates for NVLink, shrunk as the scale rig is. Its plain collectives are the link rig's copies."""
    whole, paths = rates.NVLINK, rates.NVLINK.paths * len(rates.KINDS)
    shrunk = [(small_us, small / SCALE, large_us, large / SCALE) for small_us, small, large_us, large in whole.lines]
    choices = zip(paths, rates.PCIE.lines, shrunk, strict=True)
    lines = tuple(copied if path is rates.Path.PLAIN else own for path, copied, own in choices)
    teraflops = whole.teraflops * SCALE_MULTIPROCESSORS / whole.multiprocessors
    return whole._replace(multiprocessors=SCALE_MULTIPROCESSORS, teraflops=teraflops, lines=lines)


class Bench:
    """A group on a rig, with a way to time calls on it."""

    def __init__(self, rig: str, ranks: int, rounds: int) -> None:
        self.rounds = rounds
        self.device, self.dtype = ("cpu", torch.float32) if rig == "cpu" else ("cuda", DTYPE)
        if rig == "cpu":
            self.group = dist.group.WORLD
            self.hardware = f"{len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"
        else:
            self.group, self.hardware = (Real() if rig == "real" else copying_rig(rig, ranks)).group, results.hardware()
        self.rough_rates = {"scale": scaled_rates(), "link": rates.PCIE}.get(rig, rates.NVLINK)
        self.leads = self.group.rank() == 0

    def microseconds(self, runs: dict[str, timing.Run], work: Work) -> dict[str, float]:
        for run in runs.values():
            run()  # every workspace reaches its size before any graph is captured
        if self.device == "cpu":
            return timing.on_cpu_ranks(runs, _POINT_S, range(15, 400))
        # A replay must outlast its launch, and hardly needs repeating once it takes milliseconds.
        expected_us = path_times(work, self.rough_rates)[rates.Path.SERIAL]
        calls = min(max(int(400 / expected_us), 1), 32)
        return timing.device_microseconds(runs, calls, self.rounds if expected_us < 2000 else min(self.rounds, 9))


def runs_of(bench: Bench, shape: Shape, profile: str | None) -> tuple[Work, dict[str, timing.Run]]:
    op = operator_for(shape, bench.group, bench.device, bench.dtype)
    (group, ranks, *_), work = op.settings, op.work()
    if shape.kind == "gather":
        shard, whole = op.shard[0], op.shard[0].repeat(ranks, 1)
        matmul = functools.partial(gathered_products, op, whole)
    else:
        matmul = functools.partial(partial_product, op)
    unfused = {
        "gather": lambda: gathered_products(op, c10d.wait_tensor(c10d.all_gather_into_tensor(shard, ranks, group))),
        "scatter": lambda: c10d.wait_tensor(c10d.reduce_scatter_tensor(matmul(), "sum", ranks, group)),
        "all-reduce": lambda: c10d.wait_tensor(c10d.all_reduce_(matmul(), "sum", group)),
    }[shape.kind]
    paths = [str(path) for path in rates.PATHS[bench.device] if path is not rates.Path.PACKETS or work.fits_packets]
    fused = {path: replace(op, settings=op.settings._replace(path=path, profile=profile)) for path in (*paths, "auto")}
    runs = {path: as_compiled(each) for path, each in fused.items()}
    return work, {"no fusion": unfused, "matmul": matmul, **runs, "no fusion again": unfused}


def measure(bench: Bench, shape: Shape, profile: str | None) -> Row:
    work, runs = runs_of(bench, shape, profile)
    journal.events.clear()
    times = bench.microseconds(runs, work)
    row = {"shape": f"{shape.kind} {shape.name}", "tokens": shape.tokens, "work": work, "us": times}
    if bench.device == "cuda" and work.is_small:
        row["host_us"] = {name: timing.host_microseconds(run) for name, run in runs.items() if name != "matmul"}
    return row | {"choice": str(list(journal.events)[-1].path)}


def shapes(models: Sequence[Model], bench_ranks: int, on_cpu: bool, most: int) -> Iterator[Shape]:
    """One rank's share of eight on any group. A rank of a gather or a scatter has one token at least."""
    for model in models:
        layers = model.shapes(0, 8)
        for layer in [*layers, *(replace(layer, kind="all-reduce") for layer in layers[2:])]:
            if on_cpu:
                depths, widths = (tuple(size // _NARROWING for size in sizes) for sizes in (layer.depths, layer.widths))
                layer = replace(layer, depths=depths, widths=widths)
            unit = 1 if layer.kind == "all-reduce" else bench_ranks
            counts = {2**power // unit * unit for power in range(most.bit_length())} - {0}
            yield from (replace(layer, tokens=tokens) for tokens in sorted(counts))


def slowdown(row: Row) -> float:
    return row["us"]["auto"] / statistics.mean([row["us"]["no fusion"], row["us"]["no fusion again"]])


def regret(row: Row) -> float:
    return row["us"]["auto"] / min(us for name, us in row["us"].items() if name in list(rates.Path))


def summary(rows: list[Row]) -> str:
    worst = max(rows, key=slowdown)
    noise = [abs(row["us"]["no fusion again"] / row["us"]["no fusion"] - 1) for row in rows]
    return (
        f"{len(rows)} points. auto / no fusion: {statistics.geometric_mean(map(slowdown, rows)):.2f} on average, over "
        f"1.03 at {sum(slowdown(row) > 1.03 for row in rows)}, and {slowdown(worst):.3f} at worst ({worst['shape']}, "
        f"{worst['tokens']}). Within 10% of the best path at {sum(regret(row) <= 1.1 for row in rows)}. "
        f"No fusion differs from itself by {statistics.median(noise):.1%} in the median, and {max(noise):.1%} at most."
    )


def plot(path: Path, title: str, rows: list[Row]) -> None:
    if (figure := results.new_figure(path, (10, 3.6))) is None:
        return
    kinds = list(dict.fromkeys(row["shape"].split()[0] for row in rows))
    for kind, axes in zip(kinds, figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0], strict=True):
        for name in dict.fromkeys(row["shape"] for row in rows if row["shape"].split()[0] == kind):
            points = [row for row in rows if row["shape"] == name]
            tokens = [row["tokens"] for row in points]
            (line,) = axes.plot(tokens, list(map(slowdown, points)), marker=".", label=name.partition(" ")[2])
            if "overlapped" in points[0]["us"]:
                always = [row["us"]["overlapped"] / row["us"]["no fusion"] for row in points]
                axes.plot(tokens, always, ":", color=line.get_color(), linewidth=1)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=8)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set(title=kind, xlabel="tokens", ylim=(0, 2))
        axes.legend(fontsize=8)
    figure.axes[0].set_ylabel("time ÷ no fusion")
    dotted = '; dotted: fuse="always"' if "overlapped" in rows[0]["us"] else ""
    figure.suptitle(f'{title}. Solid: fuse="auto"{dotted}', fontsize=10)
    figure.savefig(path, dpi=110)


def new_parser(description: str | None, most: int, out: Path = running.FOLDER) -> argparse.ArgumentParser:
    parser = running.new_parser(description, (*LOOPBACKS, "real", "cpu"), out)
    parser.add_argument("--rounds", type=int, default=15, help="timings of each path on a GPU; default: 15")
    parser.add_argument("--most", type=int, default=most, help=f"the most tokens; default: {most}")
    return parser


def start(arguments: argparse.Namespace) -> Bench:
    if arguments.most < arguments.ranks or arguments.rounds < 1:
        sys.exit("--most must leave each rank a token, and --rounds must be positive.")
    running.start(arguments.rig)
    return Bench(arguments.rig, arguments.ranks, arguments.rounds)


def sweep(bench: Bench, points: Sequence[Shape], profile: str | None) -> list[Row]:
    rows = []
    for shape in points:
        rows.append(row := measure(bench, shape, profile))
        times = "".join(f"  {name} {us:.0f}" for name, us in row["us"].items() if name != "no fusion again")
        running.say(f"{shape!s:30}{slowdown(row):5.2f} x  {row['choice']:12}{times}")
    return rows


def main() -> None:
    parser = new_parser(__doc__, most=32768)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=["8B", "70B"])
    parser.add_argument("--only", default="", help="time the rows whose name holds this text")
    parser.add_argument("--profile", type=Path, help="the rates by which to choose; default: the built-in ones")
    arguments = parser.parse_args()
    default = scaled_rates() if arguments.rig == "scale" else None
    try:
        profile = profiles.load(arguments.profile) if arguments.profile else default
    except ValueError as error:
        parser.error(str(error))
    models = [MODELS[name] for name in arguments.model]
    bench = start(arguments)
    points = shapes(models, bench.group.size(), arguments.rig == "cpu", arguments.most)
    rows = sweep(bench, [shape for shape in points if arguments.only in str(shape)], profile and str(profile))
    if not rows:
        sys.exit(f"No row's name holds {arguments.only!r}.")
    if bench.leads:
        for model in models:
            if own := [row for row in rows if row["shape"].partition(" ")[2].startswith(model.name)]:
                print(f"{model.name}: {summary(own)}")
        stem = arguments.out / f"sweep-{arguments.rig}"
        results.save(stem.with_suffix(".json"), {"rig": arguments.rig, "hardware": bench.hardware, "rows": rows})
        plot(stem.with_suffix(".png"), f"{results.rig_title(arguments.rig)}, {bench.hardware}", rows)
    dist.destroy_process_group()
