"""What the benchmarks' commands have in common."""

import argparse
import os
import subprocess
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

FOLDER = Path("build/benchmarks")


def new_parser(description: str | None, rigs: Sequence[str], out: Path = FOLDER) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if rigs:
        parser.add_argument("rig", choices=rigs, help="real runs under torchrun, with a GPU a rank" * ("real" in rigs))
    parser.add_argument("--ranks", type=int, choices=range(2, 9), default=8, help="of the rigs with one GPU")
    parser.add_argument("--out", type=Path, default=out, help=f"where the results go; default: {out}")
    return parser


def start(rig: str) -> None:
    """End the process unless the rig can run here. For the CPU rig, run the command again on two ranks."""
    command = ["-m", __package__, sys.argv[0].split()[-1], *sys.argv[1:]]
    if rig == "cpu" and "WORLD_SIZE" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        sys.exit(subprocess.call([*torchrun, *command]))
    if rig == "real" and "WORLD_SIZE" not in os.environ:
        sys.exit(f"Start the real rig with: torchrun --nproc-per-node 8 {' '.join(command)}")
    if rig == "cpu":
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // 2, 1))
        dist.init_process_group("gloo")
    elif not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and PyTorch sees none.")


def say(text: str) -> None:
    """Print on rank 0 only."""
    if dist.get_rank() == 0:
        print(text, flush=True)


def compiled(function: Any, **settings: Any) -> Callable[..., Any]:
    """Dynamo keeps compiled code by code object, and each contender needs its own."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, fullgraph=True, dynamic=False, **settings)
