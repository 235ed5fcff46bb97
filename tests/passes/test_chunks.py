"""A matmul that the program computes in chunks of its rows, as a loss does to save memory."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tests.support.programs import assert_equal, check, compile_program, gather, observed, randn, reduce, scatter
from tests.support.ranks import device


def along_the_sequence(hidden):
    return hidden.chunk(3, 1)


def one_for_each_rank(hidden):
    return hidden.chunk(2, 1)


def uneven_slices_of_the_tokens(hidden):
    return [hidden.flatten(0, 1)[start : start + 10] for start in (10, 0, 20)]


def slices_of_the_sequence(hidden):
    return [hidden[:, start : start + 4] for start in range(0, 12, 4)]


def each_sequence(hidden):
    return [hidden[index] for index in range(2)]


def _train(cut, autocast, options):
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))

    def loss(x, w, bias):
        whole = DTensor.from_local(x, mesh, [Shard(1)]).redistribute(mesh, [Replicate()])
        with torch.autocast(device().type, torch.bfloat16, enabled=autocast):
            chunks = cut(whole.to_local(grad_placements=[Partial()]))
            return sum(F.linear(chunk, w, bias).float().logsumexp(-1).square().sum() for chunk in chunks)

    inputs = [randn(*shape).requires_grad_() for shape in ((2, 6, 8), (5, 8), (5,))]
    torch.compiler.reset()
    with observed() as compiled:
        totals = [function(*inputs) for function in (compile_program(loss, strict=True, **options), loss)]
        results = [[total, *torch.autograd.grad(total, inputs)] for total in totals]
    assert_equal(*results, 2e-2 if autocast else None)
    return compiled.outcomes, len(compiled.plain_collectives), sum(map(compiled.graphs[0].count, ("mm", "addmm")))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("cut", "autocast", "options"),
    [
        (along_the_sequence, False, {}),
        (along_the_sequence, True, {}),
        (uneven_slices_of_the_tokens, False, {}),
        (slices_of_the_sequence, False, {}),
        (each_sequence, False, {}),
        pytest.param(along_the_sequence, False, {"dynamic": True}, marks=pytest.mark.slow),
        pytest.param(one_for_each_rank, False, {"codegen": "inductor"}, marks=pytest.mark.slow),
        pytest.param(uneven_slices_of_the_tokens, True, {"codegen": "inductor"}, marks=pytest.mark.slow),
    ],
)
def test_both_of_the_heads_collectives_fuse(ranks, where, cut, autocast, options):
    assert ranks(2, where).run(_train, cut, autocast, options) == [(["fused"] * 2, 0, 0)] * 2


def test_chunks_stay_where_joining_them_exceeds_the_budget_and_strict_accepts_that(ranks):
    for outcomes, plain, matmuls in ranks(2).run(_train, along_the_sequence, False, {"overlap_memory_mib": 0}):
        assert ("fused" in outcomes, plain, matmuls) == (False, 2, 3)


def two_weights(x, w):
    return [F.linear(chunk, w).relu() * F.linear(chunk, w[1:2]) for chunk in gather(x, 1).split(5, 1)]


def sums_joined(x, w):
    return scatter(torch.cat([chunk @ w + chunk.sin() @ w.T for chunk in x.split(4, 1)], 1), 1)


def _run(program):
    compiled = check(program, randn(2, 6, 8), randn(8, 8))
    return compiled.outcomes == ["fused"], len(compiled.matmuls)


def stacked_with_a_bias(x, w):
    bias = w[0]
    return reduce(torch.stack([F.linear(each, w, bias) for each in (x.sin(), x.cos())], 1))


def written_to_a_buffer(x, w):
    """As torchtitan's chunked loss collects its gradients."""
    buffer = torch.zeros_like(x)
    for start in (2, 0, 4):
        buffer[:, start : start + 2] = x[:, start : start + 2].sin() @ w
    return scatter(buffer, 1)


def written_over_other_values(x, w):
    buffer = x.cos()
    buffer[0], buffer[1] = x[0] @ w, x[1].sin() @ w
    return reduce(buffer)


@pytest.mark.parametrize(
    "program", [two_weights, sums_joined, stacked_with_a_bias, written_to_a_buffer, written_over_other_values]
)
def test_fuses(ranks, program):
    assert ranks(2).run(_run, program) == [(True, 0)] * 2


def a_weight_for_each_chunk(x, w):
    return [chunk @ weight for chunk, weight in zip(gather(x, 1).chunk(2, 1), (w, w.T), strict=True)]


def a_bias_for_each_chunk(x, w):
    return [torch.addmm(w[index], chunk, w) for index, chunk in enumerate(gather(x).flatten(0, 1).chunk(2))]


def a_chunk_left_out(x, w):
    return [chunk @ w for chunk in gather(x, 1).chunk(3, 1)[:2]]


def chunks_that_overlap(x, w):
    whole = gather(x, 1)
    return whole[:, :7] @ w, whole[:, 5:] @ w


def joined_with_a_weight_each(x, w):
    return scatter(torch.cat([x @ w, x.sin() @ w.T], 1), 1)


def joined_and_one_returned(x, w):
    first = x @ w
    return scatter(torch.cat([first, x.sin() @ w], 1), 1), first


def buffer_with_a_gap(x, w):
    buffer = x.cos()
    buffer[:, :2], buffer[:, 3:] = x[:, :2] @ w, x[:, 3:] @ w
    return scatter(buffer, 1)


def buffer_written_twice(x, w):
    buffer = x.cos()
    buffer[:, :4] = x[:, :4] @ w
    buffer[:, 2:] = x[:, 2:].sin() @ w
    return scatter(buffer, 1)


def buffer_read_in_between(x, w):
    buffer = x.cos()
    buffer[:, :3] = x[:, :3] @ w
    buffer[:, 3:] = buffer[:, :3].sin() @ w
    return scatter(buffer, 1)


def joined_for_a_maximum(x, w):
    return reduce(torch.cat([x @ w, x.sin() @ w], 1), "max")


@pytest.mark.parametrize(
    "program",
    [
        *(a_weight_for_each_chunk, a_bias_for_each_chunk, a_chunk_left_out, chunks_that_overlap),
        *(joined_with_a_weight_each, joined_and_one_returned, joined_for_a_maximum),
        *(buffer_with_a_gap, buffer_written_twice, buffer_read_in_between),
    ],
)
def test_look_alike_keeps_its_matmuls(ranks, program):
    assert ranks(2).run(_run, program) == [(False, 2)] * 2


def _widened_sums(factors, dtype):
    """Each product fits float16, and the sum of the first two does not."""

    def program(x, *weights):
        sums = [functools.reduce(torch.add, [(chunk @ w).float() for w in weights]) for chunk in x.chunk(2)]
        whole = torch.cat([each.to(dtype) for each in sums])
        return reduce(whole), whole if dtype == torch.float32 else x

    x, weights = torch.full((8, 4), 100.0).half(), [torch.full((4, 6), factor).half() for factor in factors]
    return check(program, x, *weights).outcomes


@pytest.mark.parametrize(
    ("factors", "dtype"), [((100.0, 110.0), torch.float32), ((100.0, 110.0, -160.0), torch.float16)]
)
def test_joined_products_are_added_as_widely_as_the_program_adds_them(ranks, factors, dtype):
    assert ranks(2).run(_widened_sums, factors, dtype) == [["fused"]] * 2


def _reduced_apart():
    def program(x, w):
        zeros = torch.full((8, 6), 0.0)
        return reduce(zeros.slice_scatter(x[:4] @ w, 0, 0, 4)) + reduce(zeros.slice_scatter(x[4:] @ w, 0, 4, 8))

    x, w = randn(8, 4), randn(4, 6)
    assert_equal((program if dist.get_rank() else compile_program(program))(x, w), program(x, w))


def test_chunks_with_a_reduction_each_pair_with_a_rank_in_eager(ranks):
    ranks(2).run(_reduced_apart, timeout=60)


def an_empty_chunk(x, w):
    return [torch.bmm(chunk, w.expand(2, 8, 8)) for chunk in gather(x, 1).split([5, 7, 0], 1)]


def an_empty_weight(x, w):
    empty = w[:, :0]
    return [chunk @ empty for chunk in gather(x).chunk(2)]


@pytest.mark.parametrize("program", [an_empty_chunk, an_empty_weight])
def test_empty_products_equal_eagers(ranks, program):
    ranks(2).run(_run, program)
