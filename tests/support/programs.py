"""Write small distributed programs, compile them, and compare them with eager."""

import contextlib
import os
import zlib
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _get_work_registry_size
from torch.utils._pytree import tree_leaves

import tpbackend
from tests.support.operators import overriding
from tests.support.ranks import device
from tpbackend.compat.inductor import compile_eagerly
from tpbackend.pipeline.runner import Pipeline

c10d = torch.ops._c10d_functional
wait = c10d.wait_tensor

# The relative error of a whole tensor that rounding explains.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def world():
    return dist.group.WORLD.group_name


def start_gather(x):
    return c10d.all_gather_into_tensor(x.contiguous(), dist.get_world_size(), world())


def gather(x, dim=0):
    whole = wait(start_gather(x))
    return whole if dim == 0 else torch.cat(whole.chunk(dist.get_world_size()), dim)


def scatter(x, dim=0, reduction="sum"):
    ranks = dist.get_world_size()
    dealt = x if dim == 0 else torch.cat(x.chunk(ranks, dim))
    return wait(c10d.reduce_scatter_tensor(dealt.contiguous(), reduction, ranks, world()))


def reduce(x, reduction="sum"):
    return wait(c10d.all_reduce(x.contiguous(), reduction, world()))


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(device(), dtype)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_equal(actual, expected, tolerance=None):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        error, scale = (ours.double() - theirs.double()).norm().item(), theirs.double().norm().item()
        assert error <= (tolerance or TOLERANCE[theirs.dtype]) * scale, f"error {error:.3g} in a norm of {scale:.3g}"


def pending_work():
    return _get_work_registry_size()


def calls_of(function):
    """How often a call of `function` enters each operator."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return Counter(event.name for event in profile.events())


@dataclass
class Compiled:
    graphs: list[list[str]] = field(default_factory=list)  # each graph's operators, after the passes
    decisions: list[tpbackend.Decision] = field(default_factory=list)

    @property
    def outcomes(self):
        return [decision.outcome for decision in self.decisions]

    @property
    def tally(self):
        """How many collectives were fused, and how many there were."""
        return self.outcomes.count("fused"), len(self.outcomes)

    @property
    def plain_collectives(self):
        names = ("all_gather_into", "reduce_scatter", "all_reduce", "merged_reduction", "deferred_all_gather")
        return [name for name in self.operators if name.startswith(names)]

    @property
    def matmuls(self):
        return [name for name in self.operators if name in ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm")]

    @property
    def operators(self):
        return [name for graph in self.graphs for name in graph]


@contextlib.contextmanager
def observed():
    """What the pipeline makes of the graphs that are compiled meanwhile. Inductor's graph caches are off."""
    compiled, apply = Compiled(), Pipeline.__call__

    def observe(self, graph):
        apply(self, graph)
        calls = [node.target for node in graph.nodes if node.op == "call_function"]
        compiled.graphs.append([target.__name__.split(".")[0] for target in calls])

    tpbackend.decisions(clear=True)
    with (
        mock.patch.object(Pipeline, "__call__", observe),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield compiled
    compiled.decisions = tpbackend.decisions(clear=True)


@contextlib.contextmanager
def on_triton():
    """Run what is already compiled as `kernels="triton"` would, which spares a large program a second compilation."""
    with overriding(kernels="triton", path="overlapped") as parse:
        yield
    assert parse.called


def on_both_kernels(function):
    """What `function` returns with the device's own kernels and, on CPU, with Triton's."""
    results = [function()]
    if device().type == "cpu":
        with on_triton():
            results.append(function())
    return results


def meeting_after_compiling():
    """Ranks then start each compiled graph together, so that a short timeout does not depend on their compile times."""

    def compile_then_meet(*arguments):
        compiled = compile_eagerly(*arguments)
        return lambda *inputs: (dist.barrier(), compiled(*inputs))[1]

    return mock.patch("tpbackend.compat.inductor.compile_eagerly", compile_then_meet)


def compile_program(function, dynamic=False, **options):
    """At the tests' sizes the cost model would never reach the overlapped kernels, so those are the default here."""
    if options.get("kernels") == "triton" or (dist.is_initialized() and device().type == "cuda"):
        options.setdefault("fuse", "always")
    options = {"codegen": "eager", "verify": True, "timeout_s": 200, **options}
    return torch.compile(function, backend="tpbackend", fullgraph=True, dynamic=dynamic, options=options)


def check(function, *inputs, eager=None, tolerance=None, **options):
    """Assert that the compiled function returns and leaves what eager does. Returns what was compiled.

    One program in `DEFAULT_OPTIONS` (a variable; by default 12) is also compiled as users compile it, with no options.
    """
    originals, copies = ([x.clone() for x in inputs] for _ in range(2))
    expected = (eager or function)(*copies)

    def compare(compiled_function, arguments):
        pending = pending_work()
        torch.compiler.reset()
        with observed() as compiled:
            actual = compiled_function(*arguments)
        assert pending_work() <= pending
        assert_equal(actual, expected, tolerance)
        assert_equal(list(arguments), copies)
        return compiled

    # By its name, so that all ranks choose alike.
    number = zlib.crc32(getattr(function, "__qualname__", "").encode())
    if number % int(os.environ.get("DEFAULT_OPTIONS", 12)) == 0 and not {"passes", "codegen"} & set(options):
        dynamic = options.get("dynamic", False)
        with torch._inductor.config.patch(emulate_precision_casts=True):  # or Inductor skips roundings that eager makes
            compare(torch.compile(function, backend="tpbackend", fullgraph=True, dynamic=dynamic), originals)
    return compare(compile_program(function, **options), inputs)


def check_both(function, *inputs, **options):
    """`check`, over shared memory and through the Triton kernels. On a GPU only the second differs from eager."""
    results = [check(function, *inputs, kernels=kernels, **options) for kernels in ("aten", "triton")]
    assert results[0] == results[1]
    return results[0]
