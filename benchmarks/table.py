"""Time the fused operators on a rig, beside async-TP, no fusion and the floor."""

import argparse
import os
import sys
from dataclasses import replace

import torch.distributed as dist

from . import all_reduce, block_scales, experts, operators, results, running, shapes, timing, ulysses
from .milestones import milestones
from .rigs import LOOPBACKS, Loopback, Real, Rig
from .shapes import SUITES, Shape


def problem(rig: Rig, shape: Shape) -> operators.Problem:
    kinds = {"all-reduce": all_reduce, "experts": experts, "to heads": ulysses, "to tokens": ulysses}
    return (block_scales if shape.float8 == "blocks" else kinds.get(shape.kind, operators)).problem(rig, shape)


def _measure(rig: Rig, shape: Shape, arguments: argparse.Namespace) -> results.Row:
    if isinstance(rig, Loopback):
        dist.destroy_process_group(rig.group)
        rig.join(dist.new_group())
    contest = problem(rig, shape)
    if arguments.functional:
        contest.runs["functional"] = operators.as_function(rig, shape)
    contest.check()
    for run in contest.runs.values():
        run()  # every workspace reaches its size before any graph is captured
    row, rounds = {"shape": str(shape), "tokens": shape.tokens}, arguments.rounds
    row["device_us"] = timing.device_microseconds(contest.runs, rounds=rounds)
    if arguments.held:
        row["held_us"] = timing.device_microseconds(contest.runs, rounds=rounds, held_multiprocessors=arguments.held)
    row["host_us"] = {name: timing.host_microseconds(contest.runs[name]) for name in results.contenders(row)[:2]}
    if isinstance(rig, Loopback):
        row["workspace_bytes"], row["moved_bytes"] = rig.workspace_bytes("tpbackend"), {}
        for name in (*results.contenders(row), "transfer"):
            with rig.watching():
                contest.runs[name]()
            row["moved_bytes"][name] = rig.moved_bytes
        # Packets are not counted.
        least = row["moved_bytes"]["transfer"] - contest.repeated_bytes
        if row["moved_bytes"]["tpbackend"] < 0.99 * least and (shape.experts or not rig.has_packets):
            raise AssertionError(f"fewer bytes crossed the link than the floor's: {row['moved_bytes']}")
    if arguments.profile:
        row["timeline_us"] = "; ".join([timing.timeline(ours := contest.runs["tpbackend"]), *milestones(ours)])
    contest.check()
    return row


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    def shape(text: str) -> Shape:
        try:
            return shapes.parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    own = "time your own: one rank's share of a gather, scatter or all-reduce, such as gather:8192,4096,512+128+128"
    parser.add_argument("--shape", type=shape, action="append", metavar="KIND:TOKENS,K,N", help=own)
    parser.add_argument("--suite", nargs="+", choices=SUITES, help="default: balanced on link, and llama elsewhere")
    parser.add_argument("--only", default="", help="time the rows whose name holds this text")


def chosen_suites(
    arguments: argparse.Namespace, ranks: int, default: str, scaled: bool, sized_for: int = 0
) -> dict[str, list[Shape]]:
    """The suites' weights may be `sized_for` another number of ranks."""
    names = arguments.suite or ([] if arguments.shape else [default])
    suites = {name: shapes.suite(name, sized_for or ranks, scaled) for name in names}
    if sized_for:
        for suite in suites.values():
            suite[:] = [replace(shape, tokens=shape.tokens // ranks * ranks) for shape in suite]
    if arguments.shape:
        suites["given"] = arguments.shape
    for shape in arguments.shape or ():
        if shape.kind != "all-reduce" and shape.tokens % ranks:
            sys.exit(f"{ranks} ranks do not divide the {shape.tokens} tokens of a {shape.kind}.")
    suites = {name: [shape for shape in each if arguments.only in str(shape)] for name, each in suites.items()}
    if not all(suites.values()):
        sys.exit(f"No row's name holds {arguments.only!r}.")
    return suites


def main() -> None:
    parser = running.new_parser(__doc__, (*LOOPBACKS, "real"))
    add_shape_arguments(parser)
    parser.add_argument("--held", type=int, default=0, metavar="SMS", help="also time with SMs held by another kernel")
    parser.add_argument("--rounds", type=int, default=15, help="timings of each contender; default: 15")
    parser.add_argument("--profile", action="store_true", help="show when our kernels, their copies and tiles run")
    parser.add_argument("--functional", action="store_true", help="also time the calls of tpbackend.functional")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 0 <= arguments.held <= 64 or (arguments.held and arguments.rig == "scale"):
        parser.error("--rounds must be positive, and --held from 0 to 64 on a rig with the whole GPU")
    ranks = int(os.environ.get("WORLD_SIZE", 1)) if arguments.rig == "real" else arguments.ranks
    default = "balanced" if arguments.rig == "link" else "llama"
    suites = chosen_suites(arguments, ranks, default, scaled=arguments.rig == "scale")
    every_row = [shape for suite in suites.values() for shape in suite]
    if arguments.functional and any(
        each.float8 or each.depths[1:] or each.kind not in operators.FUNCTIONS for each in every_row
    ):
        parser.error("--functional takes gathers, and scatters and all-reduces of one term, in bf16")
    running.start(arguments.rig)
    rig = Real() if arguments.rig == "real" else Loopback(arguments.rig, ranks)
    hardware = results.hardware()
    if isinstance(rig, Real) and rig.shares_gpu:
        hardware += "; the ranks take turns on one GPU, so the times mean nothing"
    for name, suite in suites.items():
        precision = "fp8" if suite[0].float8 else "bf16"
        title = f"{results.rig_title(arguments.rig)}, {name} shapes, {ranks} ranks, {precision}"
        running.say(f"\n{title}: {hardware}")
        rows = []
        for shape in suite:
            rows.append(_measure(rig, shape, arguments))
            if len(rows) == 1:
                running.say(results.header(rows[0]))
            running.say(f"{results.line(rows[-1])}  {rows[-1].get('timeline_us', '')}".rstrip())
        running.say(results.summary(rows))
        if rig.rank == 0:
            stem = arguments.out / f"{arguments.rig}-{name}-{ranks}"
            run = {"rig": arguments.rig, "suite": name, "ranks": ranks, "hardware": hardware, "rows": rows}
            run |= {"held": arguments.held} if arguments.held else {}
            results.save(stem.with_suffix(".json"), run)
            results.plot(stem.with_suffix(".png"), f"{title}\n{hardware}", rows)
    dist.destroy_process_group()
