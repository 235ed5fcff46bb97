"""Ranks whose graphs differ from the start get eager's result, as they do under Inductor."""

import functools
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._pytree import tree_leaves

from tests.support.groups import MODES, logged_warnings, new_group, plain_calls
from tests.support.programs import assert_equal, compile_program, randn, wait
from tests.support.ranks import device
from tpbackend.cost import profiles
from tpbackend.cost.rates import CPU
from tpbackend.pipeline.runner import Pipeline

# Each takes a group, this rank's number and a way to compile. It returns a function without arguments.


def _column_parallel(group, features, tokens, compile_):
    torch.manual_seed(0)
    layer = nn.Linear(*features, device=device())
    mesh = DeviceMesh.from_group(group.group, device().type, mesh_dim_names=(group.name,))
    parallelize_module(layer, mesh, ColwiseParallel(input_layouts=Shard(0)), src_data_rank=None)
    x, forward = randn(tokens, features[0]) + dist.get_rank(), compile_(lambda x: layer(x))

    def step():
        out = forward(leaf := x.clone().requires_grad_())
        gradients = torch.autograd.grad(out, [leaf, layer.weight], torch.ones_like(out))
        return [each.to_local() if isinstance(each, DTensor) else each for each in (out.detach(), *gradients)]

    return step


def empty_weight(group, rank, compile_):
    return _column_parallel(group, (8, 1), 1, compile_)


def empty_weight_and_four_tokens(group, rank, compile_):
    return _column_parallel(group, (8, 1), 4, compile_)


def weight_of_one_column(group, rank, compile_):
    return _column_parallel(group, (16, 3), 4, compile_)


def _on(*shapes):
    """For a program on random tensors of these shapes."""

    def decorate(program):
        @functools.wraps(program)
        def prepared(group, rank, compile_):
            inputs = [randn(*shape) for shape in shapes]
            return functools.partial(compile_(program), group, rank, *inputs)

        return prepared

    return decorate


@_on((2, 4), (2, 4))
def product_of_gathers_read_on_one_rank(group, rank, x, w):
    product = group.gather(x) @ group.gather(w)
    return x + 1 if rank else product


@_on((4,), (4,), (4,))
def own_term_of_a_sum(group, rank, a, b, c):
    terms = [group.reduce(v) for v in (a, b * 10, c * 100)]
    return terms[0] + terms[1] + terms[2], terms[rank]


@_on((6, 8), (8, 8))
def term_logged_on_one_rank(group, rank, x, w):
    first = group.reduce(x @ w)
    total = first + group.reduce(x.sin() @ w)
    return total if rank else (total, first)


def one_token_on_one_rank(group, rank, compile_):
    x, dy = randn(1 if rank else 5, 8), randn(1 if rank else 5, 8)
    return functools.partial(compile_(lambda x, dy: group.reduce(x.T @ dy)), x, dy)


@_on((6, 8), (8, 8))
def print_on_one_rank(group, rank, x, w):
    product = x @ w
    if rank == 0:
        print(end="")
    return group.reduce(product)


@_on((6, 8), (8, 8))
def unscaled_product_returned_on_one_rank(group, rank, x, w):
    product = x @ w
    total = group.reduce(product * 0.5)
    return total if rank else (total, product)


@_on((6, 8), (8, 8))
def cast_gather_unread_on_one_rank(group, rank, x, w):
    product = group.gather(x).bfloat16() @ w.round().bfloat16()
    return x + 1 if rank else product


@_on((6, 8), (8, 8))
def each_fuses_another_of_two_gathers(group, rank, x, w):
    a, b = group.gather(x), group.gather(x + 1)
    return (b @ w, a.sin()) if rank else (a @ w, b.sin())


@_on((6, 8), (8, 8))
def results_unread_on_one_rank(group, rank, x, w):
    results = group.gather(x) @ w, group.scatter(x * 2 @ w), group.reduce(x * 3 @ w), group.gather(x * 4 @ w)
    after = group.gather(x + 2) @ w
    return after if rank else (after, *results)


def two_groups_in_opposite_orders(group, rank, compile_):
    groups, x, w = [group, new_group()], randn(6, 8), randn(8, 8)
    for each in groups:  # NCCL blocks the host while it connects a group, and CUDA while it loads a kernel
        each.reduce(x.sin() @ w).cpu()
    groups = groups[:: -1 if rank else 1]

    def program(x, w):
        first, second = groups[0].start_reduce(x @ w), groups[1].start_reduce(x.sin() @ w)
        return wait(first) * 2, wait(second) * 3

    return functools.partial(compile_(program), x, w)


def one_rank_uncompiled(group, rank, compile_):
    def program(x, w):
        dist.all_reduce(total := group.scatter(group.gather(x) @ w @ w.T) @ w, group=group.group)
        return total

    return functools.partial(program if rank else compile_(program), randn(6, 8), randn(8, 8))


PROGRAMS = {
    program.__name__: program
    for program in (
        *(empty_weight, empty_weight_and_four_tokens, weight_of_one_column, one_token_on_one_rank),
        *(product_of_gathers_read_on_one_rank, own_term_of_a_sum, term_logged_on_one_rank, print_on_one_rank),
        *(unscaled_product_returned_on_one_rank, cast_gather_unread_on_one_rank, each_fuses_another_of_two_gathers),
        *(results_unread_on_one_rank, two_groups_in_opposite_orders, one_rank_uncompiled),
    )
}


def _run(name, commits, compile_arguments):
    def prepared(compile_):
        torch.manual_seed(dist.get_rank())
        return PROGRAMS[name](group, dist.get_rank(), compile_)

    group = new_group(commits)
    expected = prepared(lambda function: function)()
    for arguments in compile_arguments:
        torch.compiler.reset()
        step = prepared(functools.partial(torch.compile, dynamic=False, **arguments))
        first, second = step(), step()
        assert_equal(first, expected)
        assert all(map(torch.equal, tree_leaves(first), tree_leaves(second)))


def _skip_uneven_shards(name):
    if "weight" in name and torch.__version__ < "2.13":
        pytest.skip("this torch cannot trace uneven shards")


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_ranks_that_differ_get_eagers_result(ranks, where, name):
    _skip_uneven_shards(name)
    options = {"codegen": "eager", "verify": True}
    ranks(2, where).run(_run, name, True, [{"backend": "tpbackend", "options": options}], timeout=100)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_what_inductor_runs_also_runs_with_default_options(ranks, name):
    _skip_uneven_shards(name)
    ranks(2).run(_run, name, False, [{"backend": "inductor"}, {"backend": "tpbackend"}], timeout=200)


def _alike(commits):
    group, x, w = new_group(commits), randn(6, 8), randn(8, 8)

    def program():
        deferred = group.gather(x).bfloat16() @ group.gather(w[:4]).round().bfloat16()
        return group.scatter(group.gather(x) @ w @ w.T), group.reduce(x @ w) + group.reduce(x.sin() @ w), deferred

    compiled, results = compile_program(program), []
    with logged_warnings() as warnings:
        calls = [plain_calls(lambda: results.append(compiled())) for _ in range(3)]
    assert_equal(results[0], program())
    assert all(torch.equal(a, b) for later in results[1:] for a, b in zip(results[0], later, strict=True))
    return calls[0] >= 6, calls[1:], warnings


@MODES
def test_ranks_that_are_alike_fuse_from_the_second_call_and_get_the_same_bits_from_the_first(ranks, where, commits):
    assert ranks(2, where).run(_alike, commits) == [(True, [1, 1], [])] * 2  # the weight's gather has no matmul left


def _differ_at_one_site():
    group, x, w = new_group(), randn(6, 8), randn(8, 8)

    def program():
        results = group.gather(x) @ w, group.gather(x + 1) @ w, group.gather(x + 2) @ w
        return results if dist.get_rank() else results[::2]

    compiled = compile_program(program)
    assert_equal(compiled(), program())
    return plain_calls(compiled)


def test_only_the_site_that_differs_stays_plain(ranks):
    assert ranks(3).run(_differ_at_one_site) == [1] * 3


def _with_options(options):
    group, x, w = new_group(), randn(6, 8), randn(8, 8)

    def program():
        return group.scatter(group.gather(x) @ w @ w.T)

    compiled = torch.compile(
        program, backend="tpbackend", options={"codegen": "eager", **(options if dist.get_rank() else {})}
    )
    with logged_warnings() as warnings:
        for _ in range(2):
            assert_equal(compiled(), program())
    return warnings


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"passes": {"all_gather_matmul": False}}, "passes={'all_gather_matmul': False} where this rank has {}"),
        ({"passes": {"merge_collectives": False}}, "passes={'merge_collectives': False} where this rank has {}"),
        ({"fuse": "always"}, "fuse='always' where this rank has 'auto'"),
        ({"kernels": "triton"}, "kernels='triton' where this rank has 'auto'"),
        ({"profile": "rates.json"}, "profile='rates "),
    ],
)
def test_ranks_with_other_options_get_eagers_result_and_one_warning(ranks, tmp_path, options, difference):
    if "profile" in options:
        profiles.save(CPU._replace(teraflops=9.0), "a test", tmp_path / "rates.json")
        options = {"profile": str(tmp_path / "rates.json")}
    (warning,), (theirs,) = ranks(2).run(_with_options, options)
    assert f"rank 1 has {difference}" in warning
    assert "rank 0 has " in theirs


def _alternate_two_models():
    group, x, w = new_group(), randn(6, 8), randn(8, 8)
    models = [lambda x: group.scatter(group.gather(x) @ w @ w.T), lambda x: group.reduce(x @ w)]
    compiled = [compile_program(model, strict=True) for model in models]
    for index in (0, 1, 1, 0, 1):
        x, expected = compiled[index](x), models[index](x)
        assert_equal(x, expected)
    return plain_calls(lambda: [model(x) for model in compiled])


def test_two_compiled_models_share_a_group(ranks):
    assert ranks(2).run(_alternate_two_models) == [0, 0]


def _share_a_cache(folder):
    group, x, w = new_group(), randn(6, 8), randn(8, 8)

    def program(x, w):
        return group.scatter(group.gather(x) @ w @ w.T)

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
                compiled = compile_program(program, codegen="inductor")
                assert_equal(compiled(x, w), program(x, w))
            hits.append(counters["inductor"]["fxgraph_cache_hit"])
    return hits[1], plain_calls(lambda: compiled(x, w))


@pytest.mark.slow
def test_one_rank_compiles_slowly_while_the_other_hits_the_cache_that_both_wrote(ranks, tmp_path):
    assert ranks(2).run(_share_a_cache, str(tmp_path)) == [(1, 0), (0, 0)]
