"""Low-rank adapters beside the layers that they adapt."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.programs import assert_equal, check, compile_program, gather, observed, randn, reduce, scatter
from tpbackend import ops

BF16 = torch.bfloat16


def scattered(x, w, a, b):
    return scatter(F.linear(x, w) + F.linear(F.linear(x, a), b) * 2.0, 1)


def reduced_with_a_bias(x, w, a, b):
    return reduce(F.linear(x, w, w[0]) + F.linear(F.linear(x, a), b) * 2.0 + F.linear(F.linear(x, -a), b) * 0.5)


def in_float32_beside_bfloat16(x, w, a, b):
    return reduce((F.linear(x.to(BF16), w.to(BF16)) + F.linear(F.linear(x, a), b)).to(BF16))


def as_an_addmm(x, w, a, b):
    rows = x.flatten(0, 1)
    return scatter(torch.addmm(rows @ w, rows @ a.T, b.T, alpha=2), 1)


def reduced_apart(x, w, a, b):
    return reduce(F.linear(x, w)) + reduce(F.linear(F.linear(x, a), b) * 2.0)


def _overlapped_depths(program, options):
    """The contracted lengths of the matmuls that the fused operators run."""
    depths, product = set(), ops.MatmulAllReduce.__base__.product

    def observe(self):
        depths.update(weight.shape[0] for weight in self.weights)
        return product(self)

    with mock.patch.object(ops.MatmulAllReduce.__base__, "product", observe):
        compiled = check(program, randn(2, 4, 8), randn(8, 8), randn(2, 8), randn(8, 2), **options)
    return set(compiled.outcomes), depths


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("program", "options"),
    [
        (scattered, {"kernels": "triton"}),
        (reduced_with_a_bias, {"dynamic": True}),
        (in_float32_beside_bfloat16, {}),
        (as_an_addmm, {}),
        (reduced_apart, {}),
        pytest.param(scattered, {"codegen": "inductor"}, marks=pytest.mark.slow),
        pytest.param(as_an_addmm, {"codegen": "inductor"}, marks=pytest.mark.slow),
    ],
)
def test_the_base_layer_is_the_matmul_that_overlaps(ranks, where, program, options):
    assert ranks(2, where).run(_overlapped_depths, program, options) == [({"fused"}, {8})] * 2


def _gradients(x, w, a, b, between=lambda narrow: narrow):
    """The backward of three column-parallel layers with peft's adapters, in the order in which autograd has it."""
    total, weight_gradients = None, []
    for rank in (2, 3, 4):
        narrow = between(reduce((dy := (x * rank).sin()) @ b[:, :rank]))
        weight_gradients.append(narrow.flatten(0, 1).T @ x.flatten(0, 1))
        total = narrow @ a[:rank] if total is None else total + narrow @ a[:rank]
        total = total + reduce(dy @ w)
    return total, weight_gradients


def three_adapters(x, w, a, b):
    return _gradients(x, w, a, b)


def input_needs_no_gradient(x, w, a, b):
    return [reduce(x.sin() @ b * scale, "avg").flatten(0, 1).T @ x.flatten(0, 1) for scale in (2, 3)]


def wide_ones_merged_already(x, w, a, b):
    return reduce(x @ b) @ a + reduce(x @ w) + reduce(x @ w.T) + reduce(x.sin() @ b) @ a + reduce(x.sin() @ w + 1)


def wide_one_that_is_no_term(x, w, a, b):
    return reduce(x @ b) @ a, reduce(x @ w).sin(), reduce(x.sin() @ b) @ a


def each_needs_the_one_before(x, w, a, b):
    return reduce(reduce(x @ b) @ a @ b) @ a


def a_gather_between(x, w, a, b):
    return reduce(x @ b) @ a, gather(x), reduce(x.sin() @ b) @ a


def a_random_reader_between(x, w, a, b):
    first = reduce(x @ b)
    return first @ a, torch.rand_like(first) * 0, reduce(x.sin() @ b) @ a


def a_sum_and_an_average(x, w, a, b):
    return reduce(x @ b) @ a, reduce(x.sin() @ b, "avg") @ a


def _inputs():
    return randn(2, 3, 8), randn(8, 8), randn(4, 8), randn(8, 4)


def _transfers(function, *inputs):
    """The results of a later call, and the number of fused all-reduces in it."""
    function(*inputs)
    with mock.patch.object(ops.MatmulAllReduce, "fused", autospec=True, side_effect=ops.MatmulAllReduce.fused) as fused:
        return function(*inputs), fused.call_count


def _run(program, options):
    inputs = _inputs()
    torch.compiler.reset()
    with observed() as compiled:
        results, count = _transfers(compile_program(program, **{"fuse": "always", **options}), *inputs)
    assert_equal(results, program(*inputs))
    assert {each.outcome for each in compiled.decisions if each.kind == "all_reduce"} == {"fused"}
    return count


@pytest.mark.parametrize(
    ("program", "options", "transfers"),
    [
        (three_adapters, {}, 2),
        (three_adapters, {"kernels": "triton", "fuse": "auto"}, 2),
        pytest.param(three_adapters, {"codegen": "inductor"}, 2, marks=pytest.mark.slow),
        (input_needs_no_gradient, {"kernels": "triton"}, 1),
        (wide_ones_merged_already, {}, 2),
        (wide_one_that_is_no_term, {}, 2),
        (three_adapters, {"passes": {"merge_collectives": False}}, 6),
        (each_needs_the_one_before, {}, 2),
        (a_gather_between, {}, 2),
        (a_random_reader_between, {}, 2),
        (a_sum_and_an_average, {}, 2),
    ],
)
def test_adapters_of_one_input_share_a_transfer(ranks, program, options, transfers):
    assert ranks(2).run(_run, program, options) == [transfers] * 2


def _bundled(options):
    return check(three_adapters, *_inputs(), **options).operators.count("matmul_all_reduce_bundle")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"fuse": "auto", "codegen": "inductor"}])
def test_bundle_on_the_gpu(ranks, options):
    assert ranks(2, "cuda").run(_bundled, options) == [1] * 2


def _with_a_peer_that_differs(how):
    def logging(x, w, a, b):
        return _gradients(x, w, a, b, lambda narrow: narrow + 0 * torch.rand_like(narrow))

    inputs, peer = _inputs(), {"eager": three_adapters, "another graph": compile_program(logging)}[how]
    expected = three_adapters(*inputs)
    torch.compiler.reset()
    with observed() as compiled:
        function = peer if dist.get_rank() else compile_program(three_adapters)
        for _ in range(2):
            assert_equal(function(*inputs), expected)
    return compiled.operators.count("matmul_all_reduce_bundle")


@pytest.mark.parametrize("how", ["eager", "another graph"])
def test_a_peer_without_the_bundle_gets_the_programs_own_all_reduces(ranks, how):
    assert ranks(2).run(_with_a_peer_that_differs, how) == [1, 0]
