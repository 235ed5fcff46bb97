"""Ranks whose graphs, options or speed of compiling differ get eager's result, or an error that says what differs."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import tpbackend
from tests.support.programs import assert_equal, c10d, calls_of, compile_program, meeting_after_compiling, randn, wait
from tpbackend.ops import ALL_GATHER_MATMUL, MATMUL_ALL_REDUCE, UNREAD_ALL_GATHER
from tpbackend.pipeline import Pipeline
from tpbackend.runtime import routes
from tpbackend.runtime.board import polls
from tpbackend.runtime.faults import PeerError

KERNELS = [("cpu", "aten"), ("cpu", "triton"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]


def _collectives():
    """A gather, a scatter and an all-reduce in a new group."""
    name, size = dist.new_group().group_name, dist.get_world_size()
    return (
        lambda x: wait(c10d.all_gather_into_tensor(x, size, name)),
        lambda x: wait(c10d.reduce_scatter_tensor(x, "sum", size, name)),
        lambda x: wait(c10d.all_reduce(x, "sum", name)),
    )


def _fused_and_plain(function):
    calls = calls_of(function)
    fused = sum(count for name, count in calls.items() if name.startswith("tpbackend::") and "unread" not in name)
    return fused, calls["_c10d_functional::wait_tensor"]


def _leave_unread(readers, kernels, codegen):
    (gather, scatter, reduce), reads = _collectives(), dist.get_rank() in readers

    def program(x, w):
        before = gather(x + 1) @ w
        results = gather(x) @ w, scatter(x * 2 @ w), reduce(x * 3 @ w), gather(x * 4 @ w)
        after = gather(x + 2) @ w
        return (before, after, *results) if reads else (before, after)

    compiled = compile_program(program, kernels=kernels, codegen=codegen, timeout_s=60)
    for _ in range(2):
        inputs = randn(6, 8), randn(8, 8)
        assert_equal(compiled(*inputs), program(*inputs))
    return _fused_and_plain(lambda: compiled(*inputs))


@pytest.mark.parametrize(("where", "kernels"), KERNELS)
@pytest.mark.parametrize("readers", [[0, 2], []])
def test_results_that_some_or_all_ranks_leave_unread(ranks, where, kernels, readers):
    # Only the gather before an unread matmul runs plainly.
    expected = [(6 if rank in readers else 5, 1) for rank in range(3)]
    assert ranks(3, where).run(_leave_unread, readers, kernels, "eager") == expected


@pytest.mark.versions
def test_result_that_one_rank_leaves_unread_under_inductor(ranks):
    assert ranks(2).run(_leave_unread, [0], "aten", "inductor") == [(6, 1), (5, 1)]


def _go_on_past_an_unread_gather(kernels):
    name, x, w = dist.new_group().group_name, randn(6, 8), randn(8, 8)

    def reduce():
        return MATMUL_ALL_REDUCE([x], [w], [], x.dtype, False, False, "sum", kernels, 20.0, 2, name)

    def late_polls(timeout_s):
        """Rank 0's first look finds that rank 1 has both posted its plain gather and announced its next call."""
        time.sleep(1)
        return (waited + 1 for waited in polls(timeout_s))

    reduce()
    if dist.get_rank():
        UNREAD_ALL_GATHER(x, 2, name)
        gathered = c10d.all_gather_into_tensor(x, 2, name)
    else:
        with mock.patch.object(routes, "polls", late_polls):
            arguments = (x[None], [w], [], x.dtype, False, "G @ W", True, "", kernels, 20.0, 2, name)
            _, gathered = ALL_GATHER_MATMUL(*arguments, site="here")
    results = [*reduce(), wait(gathered)]
    assert_equal(results, [wait(c10d.all_reduce(x @ w, "sum", name)), wait(c10d.all_gather_into_tensor(x, 2, name))])


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_call_that_follows_an_unread_gather_is_not_taken_for_that_gather(ranks, kernels):
    ranks(2).run(_go_on_past_an_unread_gather, kernels)


def _leave_a_rearranged_gather_unread():
    (gather, _, _), x, w = _collectives(), randn(6, 4), randn(6, 8)

    def program():
        product = torch.cat(gather(x).chunk(2), 1).T @ w
        return product if dist.get_rank() else x + 1

    assert_equal(compile_program(program, timeout_s=60)(), program())
    return [made.outcome for made in tpbackend.decisions()][-1]


def test_unread_gather_pairs_with_one_whose_shards_are_rearranged(ranks):
    assert ranks(2).run(_leave_a_rearranged_gather_unread) == ["in place", "fused"]


def _compile_again_alone(kernels):
    (gather, _, _), x, w = _collectives(), randn(6, 8), randn(8, 8)
    first, second = (compile_program(f, kernels=kernels) for f in (lambda: gather(x) @ w, lambda: (gather(x) @ w) * 1))
    for compiled in (first, second if dist.get_rank() else first):
        assert_equal(compiled(), gather(x) @ w)
    return _fused_and_plain(compiled)


@pytest.mark.parametrize(("where", "kernels"), KERNELS)
def test_new_graph_on_one_rank_meets_an_old_one_on_another(ranks, where, kernels):
    assert ranks(2, where).run(_compile_again_alone, kernels) == [(1, 0)] * 2


def _alternate_two_models():
    (gather, scatter, reduce), x, w = _collectives(), randn(6, 8), randn(8, 8)
    models = [lambda x: scatter(gather(x) @ w @ w.T), lambda x: reduce(x @ w)]
    compiled = [compile_program(model, strict=True) for model in models]
    for index in (0, 1, 1, 0, 1):
        x, expected = compiled[index](x), models[index](x)
        assert_equal(x, expected)
    return _fused_and_plain(lambda: [model(x) for model in compiled])


def test_two_compiled_models_share_a_group(ranks):
    assert ranks(2).run(_alternate_two_models) == [(3, 0)] * 2


def _switch_a_pass_off():
    (gather, _, _), x, w = _collectives(), randn(6, 8), randn(8, 8)
    options = {"passes": {"all_gather_matmul": False}} if dist.get_rank() else {}
    message = None
    compiled = compile_program(lambda: gather(x) @ w, timeout_s=1, **options)
    with meeting_after_compiling():
        try:
            compiled()
        except PeerError as error:
            message = str(error)
            gather(x)  # or rank 1 would wait in gloo until this process ended
    return message


def test_rank_with_other_options_is_named_with_them(ranks):
    message, _ = ranks(2).run(_switch_a_pass_off)
    assert "rank 1 did not make the call" in message
    assert "rank 1 has passes={'all_gather_matmul': False} where this rank has {}" in message
    assert "rank 1 left unfused: inference all_gather" in message


def _fuse_different_twins():
    (gather, _, _), x, w, first = _collectives(), randn(6, 8), randn(8, 8), dist.get_rank() == 0

    def program():
        a, b = gather(x), gather(x + 1)
        return (a @ w, b.sin()) if first else (b @ w, a.sin())

    with pytest.raises(PeerError) as caught:
        compile_program(program, timeout_s=60)()
    return str(caught.value)


def test_ranks_that_fuse_different_ones_of_two_like_gathers_do_not_pair_them(ranks):
    for message in ranks(2).run(_fuse_different_twins):
        assert "past 1 like it that it left unfused" in message
    ranks(2).close()


def _share_a_cache(folder):
    (gather, scatter, _), x, w = _collectives(), randn(6, 8), randn(8, 8)

    def program(x, w):
        return scatter(gather(x) @ w @ w.T)

    def slowly(*arguments):
        time.sleep(float(os.environ.get("SLOW_COMPILE_S", 3)))
        apply(*arguments)

    apply, hits = Pipeline.__call__, []
    with mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=folder):
        for misses in (False, dist.get_rank() == 1):
            torch.compiler.reset()
            counters.clear()
            with (
                torch._inductor.config.patch(force_disable_caches=True) if misses else mock.MagicMock(),
                mock.patch.object(Pipeline, "__call__", slowly if misses else apply),
            ):
                assert_equal(compile_program(program, codegen="inductor")(x, w), program(x, w))
            hits.append(counters["inductor"]["fxgraph_cache_hit"])
    return hits[1]


@pytest.mark.slow
def test_one_rank_compiles_slowly_while_the_other_hits_the_cache_that_both_wrote(ranks, tmp_path):
    assert ranks(2).run(_share_a_cache, str(tmp_path)) == [1, 0]
