"""Time the fused operators on a rig, beside async-TP, no fusion and the floor."""

import argparse
import os
import sys
from pathlib import Path

import torch.distributed as dist

from . import all_reduce, results, timing
from .operators import peer_bytes, problem
from .rigs import Loopback, Real, Rig
from .shapes import SUITES, Shape, suite


def _measure(rig: Rig, shape: Shape, profile: bool) -> results.Row:
    if isinstance(rig, Loopback):
        dist.destroy_process_group(rig.group)
        rig.join(dist.new_group())
    contest = (all_reduce.problem if shape.kind == "all-reduce" else problem)(rig, shape)
    contest.check()
    for run in contest.runs.values():
        run()  # every workspace reaches its size before any graph is captured
    row = {"shape": str(shape), "device_us": timing.device_microseconds(contest.runs)}
    row["host_us"] = {name: timing.host_microseconds(contest.runs[name]) for name in results.contenders(row)[:2]}
    if isinstance(rig, Loopback):
        row["workspace_bytes"] = len(rig.workspace)
    if profile:
        row["timeline_us"] = timing.timeline(contest.runs["tpbackend"])
    contest.check()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rig", choices=("solo", "link", "real"), help="real runs under torchrun, with a GPU a rank")
    parser.add_argument("--suite", nargs="+", choices=SUITES, help="default: balanced on link, and llama elsewhere")
    parser.add_argument("--ranks", type=int, choices=range(2, 9), default=8, help="of the solo and link rigs")
    parser.add_argument("--only", default="", help="time the rows whose name holds this text")
    parser.add_argument("--profile", action="store_true", help="show when each of our kernels starts and ends")
    parser.add_argument("--out", type=Path, default=results.FOLDER, help="folder for the JSON and the plot")
    arguments = parser.parse_args()
    results.require_gpu()
    if arguments.rig == "real" and "WORLD_SIZE" not in os.environ:
        sys.exit("Start the real rig with: torchrun --nproc-per-node 8 -m tpbackend.benchmarks real")

    ranks = int(os.environ["WORLD_SIZE"]) if arguments.rig == "real" else arguments.ranks
    names = arguments.suite or ["balanced" if arguments.rig == "link" else "llama"]
    suites = {name: [shape for shape in suite(name, ranks) if arguments.only in str(shape)] for name in names}
    if not all(suites.values()):
        sys.exit(f"No row's name holds {arguments.only!r}.")
    size = max(map(peer_bytes, suites.values()))
    rig = Real() if arguments.rig == "real" else Loopback(ranks, size, link=arguments.rig == "link")
    hardware = results.hardware()
    if isinstance(rig, Real) and rig.shares_gpu:
        hardware += "; the ranks take turns on one GPU, so the times mean nothing"

    def say(text: str) -> None:
        if rig.rank == 0:
            print(text, flush=True)

    for name, shapes in suites.items():
        title = f"{arguments.rig} rig, {name} shapes, {ranks} ranks, {'fp8' if shapes[0].float8 else 'bf16'}"
        say(f"\n{title}: {hardware}")
        rows = []
        for shape in shapes:
            rows.append(_measure(rig, shape, arguments.profile))
            if len(rows) == 1:
                say(results.header(rows[0]))
            say(f"{results.line(rows[-1])}  {rows[-1].get('timeline_us', '')}".rstrip())
        say(results.summary(rows))
        if rig.rank == 0:
            stem = arguments.out / f"{arguments.rig}-{name}-{ranks}"
            run = {"rig": arguments.rig, "suite": name, "ranks": ranks, "hardware": hardware, "rows": rows}
            results.save(stem.with_suffix(".json"), run)
            results.plot(stem.with_suffix(".png"), f"{title}\n{hardware}", rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
