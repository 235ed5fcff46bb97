"""Matmuls that `overlap_scheduling` moves into a fused reduce-scatter, to run while it travels."""

from itertools import dropwhile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import tpbackend
from tests.support import llama
from tests.support.operators import BULK, ENGINE, overriding, settings
from tests.support.programs import (
    assert_equal,
    check,
    compile_program,
    gather,
    observed,
    randn,
    reduce,
    scatter,
    start_gather,
    wait,
)
from tpbackend import ops
from tpbackend.passes.overlap_scheduling import independent_matmuls
from tpbackend.pipeline.runner import Pipeline
from tpbackend.runtime import topology
from tpbackend.testing import check_pass, programs
from tpbackend.triton_kernels.fused import scatter as launcher
from tpbackend.triton_kernels.launch import steps, tuning

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def _slow_link():
    return mock.patch.object(topology, "has_fast_links", return_value=False)


def _joined(program, *inputs, **options):
    """How many join each fused scatter. The default inputs are three 6 x 6 matrices."""
    module = make_fx(program, tracing_mode="fake")(*inputs or (randn(6, 6) for _ in range(3)))
    Pipeline.configure({"codegen": "eager", "verify": True, "kernels": "triton", **options})[0](module.graph)
    calls = map(ops.operator_of, module.graph.nodes)
    return [len(call.independent) // 2 for call in calls if isinstance(call, ops.MatmulReduceScatter)]


def before_and_after(g, w, x):
    early = (g.T @ x).T.double()
    return early, scatter(g @ w), x.sigmoid().T @ g


def needs_the_result(g, w, x):
    return scatter(g @ w).exp() @ x


def is_read(g, w, x):
    return scatter(g @ w), (g.T @ x).relu()


def across_a_write(g, w, x):
    early = g.T @ x
    x.add_(1)
    result = scatter(g @ w)
    g.add_(1)
    return early, result, g @ w


def across_an_unfused_collective(g, w, x):
    return g.T @ x, reduce(w.sin()), scatter(g @ w)


def behind_a_wait_on_another_view(g, w, x):
    whole = start_gather(x)
    result = scatter(g @ w)
    wait(whole.view(-1))
    return result, whole @ w


def from_random_numbers(g, w, x):
    return scatter(g @ w), torch.rand_like(x).T @ g


@pytest.mark.usefixtures("fake_group")
class TestChoice:
    def test_returned_products_join_from_either_side_and_the_decision_says_so(self):
        tpbackend.decisions(clear=True)
        assert _joined(before_and_after) == [2]
        assert "overlap_scheduling: 2 more may run while it travels" in tpbackend.decisions(clear=True)[0].reason

    @pytest.mark.parametrize(
        "program",
        [
            needs_the_result,
            is_read,
            across_a_write,
            across_an_unfused_collective,
            behind_a_wait_on_another_view,
            from_random_numbers,
        ],
    )
    def test_others_stay(self, program):
        assert _joined(program, passes={"all_gather_matmul": False}) == [0]

    @pytest.mark.parametrize("options", [{"passes": {"overlap_scheduling": False}}, {"kernels": "aten"}])
    def test_none_joins_without_the_pass_or_the_kernels(self, options):
        assert _joined(before_and_after, **options) == [0]

    def test_none_joins_on_a_fast_link(self):
        with mock.patch.object(topology, "has_fast_links", return_value=True):
            assert _joined(before_and_after) == [0]

    def test_they_fit_the_memory_budget(self):
        assert [_joined(before_and_after, overlap_memory_mib=size / 2**20) for size in (0, 144, 288)] == [[0], [1], [2]]

    def test_what_one_transfer_cannot_hide_goes_to_the_next_and_no_further(self):
        def program(g, w, x, y):
            return *(x @ y for _ in range(4)), scatter(g @ w), scatter(g @ w.T), scatter(g.T @ w)

        assert _joined(program, randn(6, 6), randn(6, 6), randn(100, 100), randn(100, 100)) == [1, 1, 0]


def _both_sides(codegen):
    """Only the first rank has independent matmuls."""

    def program(g, w, x):
        return before_and_after(g, w, x) if rank == 0 else scatter(g @ w)

    rank = dist.get_rank()
    inputs = randn(6, 8), randn(8, 16), randn(6, 4)
    with _slow_link():
        compiled = check(program, *inputs, kernels="triton", codegen=codegen, dynamic=True)
    return compiled.tally, compiled.matmuls


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("codegen", ["eager", pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.versions])])
def test_they_equal_eager(ranks, where, codegen):
    assert ranks(2, where).run(_both_sides, codegen) == [((1, 1), [])] * 2


def _with_two(path, transport):
    """A scatter in two slices. Returns how many matmuls ran between the first copy and the join, in each."""
    g, w, x, y = randn(8, 16), randn(16, 512), randn(8, 3), randn(8, 5)
    how = settings(transport, path=path, workspace_mib=None if path == "low latency" else 8192 / 2**20)
    op = ops.MatmulReduceScatter(how, [g], [w], g.dtype, keep=True, inner=4, independent=[g.T, x, x.T, y])
    with (
        mock.patch.object(launcher, "_LONG_TRANSFER", 0),
        mock.patch.object(steps, "run", side_effect=steps.run) as run,
    ):
        results = ops.call(op)
    assert_equal(results, [scatter(g @ w)[None], g @ w, g.T @ x, x.T @ y])
    later = [list(dropwhile(lambda step: type(step) is not steps.Copy, call.args[0])) for call in run.call_args_list]
    addresses = [result.data_ptr() for result in results[2:]]
    return [
        sum(type(step) is steps.Multiply and step.out.data_ptr() in addresses for step in each)
        for each in later
        if each
    ]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(
    ("path", "transport", "inside"),
    [("overlapped", ENGINE, [1, 1]), ("overlapped", BULK, []), ("low latency", BULK, []), ("plain", BULK, [])],
)
def test_every_path_computes_them_and_the_copy_engine_hides_them(ranks, where, path, transport, inside):
    assert ranks(2, where).run(_with_two, path, transport) == [inside] * 2


def _replay_as_on_a_slow_link():
    def program(x, w):
        whole = gather(x, 1)
        first = (whole @ w).relu()
        second = (gather(scatter(first @ w.T, 1), 1) @ w).relu()
        return scatter(second @ w.T, 1), *(each.flatten(0, 1).T @ whole.flatten(0, 1) for each in (first, second))

    x, w, signalled = randn(2, 1024, 1024).bfloat16(), randn(1024, 256).bfloat16(), tuning.signalled
    with (
        _slow_link(),
        overriding(transport=ENGINE),
        mock.patch.object(tuning, "signalled", lambda _, *sizes: signalled(False, *sizes)),
        mock.patch.object(launcher, "_LONG_TRANSFER", 0),
        observed() as compiled,
    ):
        (step := compile_program(program))(x, w)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = step(x, w)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert_equal(results, program(x, w))
    return compiled.tally, compiled.matmuls


@pytest.mark.gpu
def test_cuda_graph_of_several_calls_with_independent_matmuls_sees_new_values(ranks):
    assert ranks(3, "cuda").run(_replay_as_on_a_slow_link) == [((4, 4), [])] * 3


def _llama():
    layer, inputs = llama.block()
    arguments = inputs(2, 4)
    with _slow_link(), observed() as compiled:
        actual = llama.step(compile_program(layer, kernels="triton"), *arguments)
    assert_equal(actual, llama.step(layer, *arguments), 1e-4)
    return compiled.tally, compiled.matmuls


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_all_weight_gradients_of_a_llama_block_join_a_scatter(ranks, where):
    assert ranks(2, where).run(_llama) == [((8, 8), [])] * 2


@pytest.mark.exhaustive
def test_random_programs_keep_their_values():
    passes = ["wait_insertion", "matmul_reduce_scatter", "overlap_scheduling", "collective_inplacing"]
    with mock.patch.object(independent_matmuls, "_join", side_effect=independent_matmuls._join) as join:
        check_pass(passes, programs(gradients=True), examples=1000, options={"kernels": "triton"})
    assert join.call_count >= 50
