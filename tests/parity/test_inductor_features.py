"""Inductor's other ways to schedule, differentiate and emit a graph."""

import functools
import os
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code

import tpbackend
from tests.parity.comparing import (
    all_gather,
    all_gather_autograd,
    assert_same,
    compare,
    fused,
    reduce_scatter,
    reduce_scatter_autograd,
)
from tests.parity.meshes import WIDTH, Block, seeded
from tests.support.llama import mesh
from tests.support.programs import compile_program, observed, pending_work, randn

KINDS = ["all_gather", "all_gather", "reduce_scatter", "all_reduce"]

on_both = pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)


class Mixed(torch.nn.Module):
    """A collective for each fused operator, and between them two that are free to move."""

    def forward(self, x, w):
        group = dist.group.WORLD.group_name
        largest = funcol.all_reduce(w + 1, "max", group)
        hidden = all_gather(x, 0, group) @ w
        others = all_gather(w, 0, group)
        part = reduce_scatter(hidden @ largest, "sum", 0, group)
        return all_gather(funcol.all_reduce(part @ w, "sum", group) @ w, 1, group), others


def _inputs():
    return randn(4, 8), randn(8, 8)


def _fused_kinds(compiled):
    return sorted(kind for _, kind in fused(compiled))


def _compiled_autograd():
    options, start = {"codegen": "inductor", "strict": True}, randn(2, 3, WIDTH)

    def gradients(wrap):
        block, x = seeded(Block).shard(mesh()), start.clone().requires_grad_()
        wrap(block)(x).sin().sum().backward()
        return x.grad, [parameter.grad for parameter in block.parameters()]

    compiler = functools.partial(compile_program, **options)
    counters.clear()
    with observed() as compiled, torch._dynamo.compiled_autograd._enable(compiler):
        actual = gradients(compiler)
    assert_same(actual, gradients(lambda block: block))
    return counters["compiled_autograd"]["captures"], sorted(fused(compiled))


def _compiled_autograd_by_flag():
    """Without DTensor parameters, which this way to turn it on refuses under Inductor too."""
    group, starts = dist.group.WORLD, _inputs()

    def gradients(run):
        x, w = (start.clone().requires_grad_() for start in starts)
        run(x, w)
        return x.grad, w.grad

    def step(x, w):
        hidden = all_gather_autograd(x, 0, group) @ w
        reduce_scatter_autograd(hidden.relu() @ w, "sum", 0, group).square().sum().backward()

    counters.clear()
    with observed() as compiled, torch._dynamo.config.patch(compiled_autograd=True):
        actual = gradients(torch.compile(step, backend="tpbackend", options={"codegen": "eager"}))
    assert_same(actual, gradients(step))
    return counters["compiled_autograd"]["captures"], sorted(fused(compiled))


@on_both
@pytest.mark.parametrize("program", [_compiled_autograd, _compiled_autograd_by_flag])
def test_compiled_autograd(ranks, where, program):
    # Compiled autograd hands the backward over as a graph that needs no gradients itself.
    expected = [(phase, kind) for phase in ("forward", "inference") for kind in ("all_gather", "reduce_scatter")]
    assert ranks(2, where).run(program) == [(1, expected)] * 2


def _reordered(graph_partition):
    options = {
        "reorder_for_compute_comm_overlap": True,
        "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms", "reorder_compute_for_overlap"],
        "graph_partition": graph_partition,
    }
    return _fused_kinds(compare(Mixed(), *_inputs(), codegen="inductor", **options))


@on_both
@pytest.mark.parametrize("graph_partition", [False, True])
def test_reordering_for_overlap(ranks, where, graph_partition):
    assert ranks(2, where).run(_reordered, graph_partition) == [sorted(KINDS)] * 2


def _cpp_wrapper():
    group = dist.group.WORLD.group_name

    def program(x, w, bias):
        hidden = torch.addmm(bias, all_gather(x, 0, group), w)
        part = reduce_scatter(hidden @ w, "sum", 0, group)
        total = funcol.all_reduce(torch.addmm(bias, part, w), "sum", group)
        plain = [funcol.all_reduce(x + 1, "max", group)]
        if not torch.__version__.startswith("2.13"):  # whose C++ wrapper can call no other plain collective
            plain += [all_gather(w, 0, group), funcol.broadcast(x + 2, 0, group)]
        return all_gather(total @ w, 1, group), plain

    inputs = *_inputs(), randn(8)
    torch._dynamo.maybe_mark_dynamic(inputs[0], 0)
    compiled, codes = run_and_get_code(lambda: compare(program, *inputs, codegen="inductor", cpp_wrapper=True))
    assert "CppWrapperCodeCache" in codes[0]
    return _fused_kinds(compiled)


@on_both
def test_cpp_wrapper(ranks, where):
    assert ranks(2, where).run(_cpp_wrapper) == [sorted(KINDS)] * 2


def _ahead_of_time():
    inputs = _inputs()
    # In one cache folder, the ranks would overwrite one another's files.
    with tempfile.TemporaryDirectory() as folder, fresh_cache(), observed() as compiled:
        package = torch._inductor.aoti_compile_and_package(
            torch.export.export(Mixed(), inputs),
            package_path=os.path.join(folder, "mixed.pt2"),
            inductor_configs=tpbackend.inductor_configs({"verify": True}),
        )
        pending = pending_work()
        actual = torch._inductor.aoti_load_package(package)(*inputs)
        assert pending_work() <= pending
    assert_same(actual, Mixed()(*inputs))
    stood_down = sorted(made.kind for made in compiled.decisions if "AOTInductor cannot call" in made.reason)
    return stood_down, sorted(compiled.outcomes)


@on_both
def test_fusions_stand_down_under_aotinductor_and_the_other_passes_apply(ranks, where):
    assert ranks(2, where).run(_ahead_of_time) == [(sorted(KINDS), ["in place"] * 5 + ["left"])] * 2
