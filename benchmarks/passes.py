"""Time the passes on ever larger graphs, beside the whole compilation. It needs no GPU."""

import argparse
import sys
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import fx
from torch.testing._internal.distributed.fake_pg import FakeStore

import tpbackend
from tpbackend.compat.distributed import c10d
from tpbackend.pipeline.runner import Pipeline

RANKS, WIDTH = 4, 8
_NODES_IN_A_LAYER = 25

Program = tuple[Callable[..., torch.Tensor], object]  # a function of an input and weights, and those weights


def _gather(x: torch.Tensor) -> torch.Tensor:
    return torch.cat(c10d.wait_tensor(c10d.all_gather_into_tensor(x, RANKS, "0")).chunk(RANKS), 1)


def _scatter(x: torch.Tensor) -> torch.Tensor:
    return c10d.wait_tensor(c10d.reduce_scatter_tensor(torch.cat(x.chunk(RANKS, 1)), "sum", RANKS, "0"))


def layers(size: int) -> Program:
    """Feed-forward layers with sequence parallelism, whose graph has about `size` nodes."""

    def program(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = x + _scatter((_gather(x) @ up.T).relu() @ down)
        return x

    return program, [torch.ones(WIDTH, WIDTH) for _ in range(size // _NODES_IN_A_LAYER * 2)]


def chain(size: int) -> Program:
    """A gather and a scatter, each `size` views away from its matmul."""

    def wander(x: torch.Tensor) -> torch.Tensor:
        for _ in range(size // 4):
            x = x.transpose(0, 1).unsqueeze(0).transpose(1, 2).select(0, 0)
        return x

    def program(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return _scatter(wander((wander(_gather(x)) @ weight).relu() @ weight))

    return program, torch.ones(WIDTH, WIDTH)


def measure(program: Program, codegen: str, dynamic: bool) -> str:
    def timed(pipeline: Pipeline, graph: fx.Graph) -> None:
        nodes.append(len(graph.nodes))
        start = time.process_time()
        apply(pipeline, graph)
        seconds.append(time.process_time() - start)

    (function, weights), options = program, {"codegen": codegen, "strict": True}
    apply, nodes, seconds, x = Pipeline.__call__, [], [], torch.ones(2, 6, WIDTH)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    torch.compiler.reset()
    with mock.patch.object(Pipeline, "__call__", timed), torch._inductor.config.patch(fx_graph_cache=False):
        start = time.process_time()
        torch.compile(function, backend="tpbackend", fullgraph=True, dynamic=False, options=options)(x, weights)
        whole = time.process_time() - start
    fused = sum(decision.outcome == "fused" for decision in tpbackend.decisions(clear=True))
    passes, count = sum(seconds), sum(nodes)
    return f"{count:>7}{fused:>7}{passes:>10.2f}{passes / count * 1e6:>11.0f}{whole:>11.1f}{passes / whole:>8.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[1000, 10000], help="sizes of the graphs of layers")
    parser.add_argument("--depths", type=int, nargs="*", default=[100, 1000], help="lengths of the chains of views")
    parser.add_argument("--codegen", choices=("inductor", "eager"), default="inductor")
    parser.add_argument("--dynamic", action="store_true", help="with a symbolic number of tokens")
    arguments = parser.parse_args()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 20 * max(arguments.depths, default=0)))  # for Inductor's views
    measure(layers(_NODES_IN_A_LAYER), arguments.codegen, arguments.dynamic)  # imports, and Inductor's own set-up
    print("Seconds of this process, so without the C++ compiler's.")
    print(f"{'':14}{'nodes':>7}{'fused':>7}{'passes s':>10}{'us a node':>11}{'compile s':>11}{'share':>8}")
    for make, sizes in ((layers, arguments.nodes), (chain, arguments.depths)):
        for size in sizes:
            print(f"{make.__name__:7}{size:>7}{measure(make(size), arguments.codegen, arguments.dynamic)}", flush=True)


if __name__ == "__main__":
    main()
