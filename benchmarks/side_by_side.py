"""Run real ranks at once, each on 16 SMs of one GPU, with random skew. It checks every result, and has no link."""

import functools
import os
import random
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

from tpbackend.runtime.workspace import Workspace
from tpbackend.triton_kernels.device.state import MAX_RANKS, Call, Need, new_state
from tpbackend.triton_kernels.fused import gather, replicate, scatter
from tpbackend.triton_kernels.fused.product import Product
from tpbackend.triton_kernels.launch import ceil_div, chip_of
from tpbackend.triton_kernels.launch.products import Epilogue

from . import results, running, timing
from .partitions import partitions
from .rigs import DTYPE, SCALE_MULTIPROCESSORS
from .shapes import Shape
from .table import add_shape_arguments, chosen_suites

_TIMEOUT_NS = 10 * 10**9
_MOST_SKEW = 200_000  # cycles
_TIMED_CALLS = 8  # in one graph


class _Operator(NamedTuple):
    need: Need
    inputs: list[torch.Tensor]  # each rank's; negating them between calls negates the results
    run: Callable[[Call], torch.Tensor]
    expected: list[torch.Tensor]
    matmul: Callable[[], object]


def _operator(shape: Shape, ranks: int) -> _Operator:
    m, k, n, epilogue = shape.tokens, sum(shape.depths), sum(shape.widths), Epilogue(DTYPE)
    rows = m // ranks if shape.kind == "gather" else m
    inputs = [torch.randn(rows, k, dtype=DTYPE, device="cuda") for _ in range(ranks)]
    weights = [torch.randn(n, k, dtype=DTYPE, device="cuda").T * k**-0.5 for _ in range(ranks)]
    if shape.kind == "gather":
        whole, epilogues = torch.cat(inputs), [epilogue] * len(shape.widths)

        def gathered(call: Call) -> torch.Tensor:
            parts = weights[call.rank].split(shape.widths, 1)
            return gather.all_gather_matmul(call, inputs[call.rank][None], parts, epilogues)[1][0]

        need = gather.requirements(inputs[0][None].shape, DTYPE, ranks)
        expected = [whole @ weight[:, : shape.widths[0]] for weight in weights]
        return _Operator(need, inputs, gathered, expected, lambda: whole @ weights[0])

    launcher, problem = replicate.matmul_replicate, replicate.Problem(ranks, m, n, DTYPE, "sum")
    if shape.kind == "scatter":
        launcher, problem = scatter.matmul_reduce_scatter, scatter.Problem(1, ranks, m // ranks, n, DTYPE, False)

    def reduced(call: Call) -> torch.Tensor:
        terms = list(zip(inputs[call.rank].split(shape.depths, 1), weights[call.rank].split(shape.depths), strict=True))
        return launcher(call, problem, Product(terms, epilogue))

    total = sum((a @ b).float() for a, b in zip(inputs, weights, strict=True))
    need = problem.requirements(chip_of(inputs[0].device))
    expected = list(total.chunk(ranks)) if shape.kind == "scatter" else [total] * ranks
    return _Operator(need, inputs, reduced, expected, lambda: inputs[0] @ weights[0])


def _calls(need: Need, streams: list[torch.cuda.Stream], record: torch.Tensor, mirrored: bool) -> list[Call]:
    """A workspace for each rank. In a `mirrored` one a rank plays its peers, and so can run before they exist."""
    ranks, slot_bytes = len(streams), ceil_div(need.slot_bytes, 1024) * 1024
    memory = torch.zeros(ranks, Workspace.size(ranks, slot_bytes), dtype=torch.uint8, device="cuda")
    calls = []
    for rank, stream in enumerate(streams):
        slots = [memory[rank if mirrored else peer].data_ptr() for peer in range(ranks)]
        inboxes = [slots[rank] + Workspace.size(peer, slot_bytes) for peer in range(ranks)]
        outboxes = [slot + Workspace.size(rank, slot_bytes) for slot in slots]
        state = new_state(slots, inboxes, outboxes, record.data_ptr(), need.counters + 64).cuda()
        own = memory[rank, :slot_bytes]
        calls.append(Call(state, own, slots, rank, ranks, True, mirrored, 1, _TIMEOUT_NS, stream.cuda_stream))
    torch.cuda.synchronize()
    return calls


def _microseconds(graphs: list[torch.cuda.CUDAGraph], streams: list[torch.cuda.Stream]) -> float:
    """Of one call on the slowest rank, with all at work."""
    samples = []
    for _ in range(7):
        events = [[torch.cuda.Event(enable_timing=True) for _ in streams] for _ in range(2)]
        for marks in events:
            for graph, stream, mark in zip(graphs, streams, marks, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
                    mark.record()
        torch.cuda.synchronize()
        samples.append(max(start.elapsed_time(end) for start, end in zip(*events, strict=True)))
    return statistics.median(samples) * 1000 / _TIMED_CALLS


def _measure(shape: Shape, streams: list[torch.cuda.Stream], skewed_calls: int) -> results.Row:
    operator = _operator(shape, len(streams))
    record = torch.zeros(2 * MAX_RANKS.value, dtype=torch.int64, pin_memory=True)
    wrong = torch.zeros(len(streams), dtype=torch.int64, device="cuda")

    def checked(call: Call) -> None:
        """Twice, with inputs of opposite signs, so that nothing that is left from the last call is right."""
        for sign in (1, -1):
            expected = operator.expected[call.rank]
            error = (sign * operator.run(call).float() - expected).norm(dim=1) / expected.float().norm(dim=1)
            wrong[call.rank] += (~(error < 8e-3)).sum()
            operator.inputs[call.rank].neg_()

    # Loading a kernel waits for those that are running, so all are loaded before any rank waits for another.
    for call, stream in zip(_calls(operator.need, streams, record, mirrored=True), streams, strict=True):
        with torch.cuda.stream(stream):
            checked(call), operator.matmul(), torch.cuda._sleep(1)
        torch.cuda.synchronize()
    wrong.zero_()
    pairs = list(zip(_calls(operator.need, streams, record, mirrored=False), streams, strict=True))
    checks = [timing.graph_of(functools.partial(checked, call), stream) for call, stream in pairs]
    for _ in range(skewed_calls // 2):
        for rank in random.sample(range(len(streams)), len(streams)):
            with torch.cuda.stream(streams[rank]):
                torch.cuda._sleep(random.choice([1, random.randrange(_MOST_SKEW)]))
                checks[rank].replay()
    torch.cuda.synchronize()
    if wrong.any():
        raise AssertionError(f"{shape}: the ranks had {wrong.tolist()} wrong rows")

    def timed(run: Callable[[Call], object]) -> float:
        graphs = [timing.graph_of(functools.partial(run, call), stream, _TIMED_CALLS) for call, stream in pairs]
        return _microseconds(graphs, streams)

    times = {"tpbackend": timed(operator.run), "matmul": timed(lambda _: operator.matmul())}
    return {"shape": str(shape), "device_us": times}


def main() -> None:
    parser = running.new_parser(__doc__, ())
    add_shape_arguments(parser)
    parser.add_argument("--calls", type=int, default=100, help="of each shape, with skew; default: 100")
    arguments = parser.parse_args()
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # otherwise streams share queues, and a rank waits behind another
    running.start("side by side")
    parts = partitions(arguments.ranks, SCALE_MULTIPROCESSORS)
    streams = [part.new_stream() for part in parts]
    parts[0].tell_libraries()
    if any(name.startswith("fp8") or name == "backward" for name in arguments.suite or ()):
        parser.error("this rig runs the forward's bf16 shapes only")
    for name, suite in chosen_suites(arguments, len(parts), "llama", scaled=True, sized_for=8).items():
        print(f"\nside by side, {name} shapes, {len(parts)} ranks, bf16: {results.hardware()}")
        print(f"{'':34}{'us':>9}{'/ matmul':>10}   after {arguments.calls // 2 * 2} right calls with skew")
        rows = []
        for shape in suite:
            rows.append(_measure(shape, streams, arguments.calls))
            ours, matmul = rows[-1]["device_us"].values()
            print(f"{shape!s:34}{ours:>9.0f}{ours / matmul:>10.2f}", flush=True)
        run = {"rig": "side-by-side", "suite": name, "ranks": len(parts), "hardware": results.hardware(), "rows": rows}
        results.save(arguments.out / f"side-by-side-{name}.json", run)
