"""The `tpbackend` command. It starts without PyTorch, so that `doctor` can say why that does not import."""

import argparse
import math
import sys
from collections.abc import Sequence

from .findings import version_of


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tpbackend", description="Inspect, check and time tpbackend on this machine.")
    parser.add_argument("--version", action="version", version=f"tpbackend {version_of('tpbackend')}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("passes", help="list the passes in order, with their origin")
    doctor = commands.add_parser("doctor", help="check that fused operators work here, and say what to fix")
    doctor.epilog = "The exit status is 1 if a check fails, and 0 if there are only warnings."
    doctor.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: GPUs if there are any")
    ranks_help, timeout_help = "default: one a GPU, and at least 2", "for the checks, and again for the ranks"
    doctor.add_argument("--ranks", type=int, choices=range(2, 9), metavar="2..8", help=ranks_help)
    doctor.add_argument("--timeout", type=_seconds, default=180, metavar="SECONDS", help=timeout_help)
    commands.add_parser("bench", help="run a benchmark; see 'tpbackend bench --help'")
    return parser


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else list(words)
    if words[:1] == ["bench"]:  # the rest is the benchmark's to parse
        from ..benchmarks.__main__ import main as bench

        bench(words[1:], "tpbackend bench")
        return 0
    arguments = _parser().parse_args(words)
    if arguments.command == "passes":
        from .listing import list_passes

        return list_passes()
    from .doctor import examine

    try:
        return examine(arguments.device, arguments.ranks, arguments.timeout)
    except KeyboardInterrupt:
        return 130
