"""The RMSNorm after a fused all-reduce, and any residual add between them."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.programs import assert_equal, check, compile_program, observed, randn, reduce
from tpbackend.triton_kernels.transports import packets

BF16 = torch.bfloat16


def _scale(wide, dim=-1, epsilon=0.25):
    return torch.rsqrt(wide.pow(2).mean(dim, keepdim=True) + epsilon)


def hugging_face(hidden, weight):
    wide = hidden.float()
    return weight * (wide * _scale(wide)).to(hidden.dtype)


def built_in(hidden, weight):
    return F.rms_norm(hidden, weight.shape, weight, 0.25)


def rounding_last(hidden, weight):
    scale = torch.rsqrt((hidden.float() * hidden.float()).mean(-1, keepdim=True) + 0.25)
    return (scale * hidden.float() * weight.float()).to(hidden.dtype)


def gemma(hidden, weight):
    wide = hidden.float()
    return (wide * _scale(wide) * (weight.float() + 1)).to(hidden.dtype)


def computed_in_float32(hidden, weight):
    wide = hidden.float()
    return (wide * _scale(wide) * (1 + weight.float().exp())).to(hidden.dtype)


def _block(norm):
    def program(x, w, residual, weight):
        hidden = residual + reduce(x @ w)
        return hidden, norm(hidden, weight)

    return program


def _inputs(dtype=BF16, tokens=2):
    return [randn(*shape, dtype=dtype) for shape in ((tokens, 3, 8), (8, 12), (tokens, 3, 12), (12,))]


def _norms(program, dtype=BF16, **options):
    compiled = check(program, *_inputs(dtype), **{"kernels": "triton", "fuse": "auto", **options})
    assert set(compiled.outcomes) == {"fused"}
    return compiled.operators.count("matmul_all_reduce_norm"), "rsqrt" in compiled.operators


def _run(norm, dtype, options):
    return _norms(_block(norm), dtype, **options)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("norm", "dtype", "options"),
    [
        (hugging_face, BF16, {}),
        (hugging_face, torch.float32, {"fuse": "always"}),
        pytest.param(built_in, torch.float16, {}, marks=pytest.mark.versions),
        (rounding_last, torch.float32, {}),
        (gemma, BF16, {}),
        (computed_in_float32, torch.float16, {}),
        (computed_in_float32, BF16, {"fuse": "always"}),
        pytest.param(built_in, BF16, {"codegen": "inductor"}, marks=pytest.mark.slow),
    ],
)
def test_norm_joins_the_all_reduce(ranks, where, norm, dtype, options):
    assert ranks(2, where).run(_run, norm, dtype, options) == [(1, False)] * 2


def _without_residual(norm, dtype, width, options):
    def program(x, w, weight):
        total = x @ w
        dist.all_reduce(total)  # in place, as transformers does
        return norm(total, weight), total

    inputs = [randn(*shape, dtype=dtype) for shape in ((2, 3, 8), (8, width), (width,))]
    compiled = check(program, *inputs, **{"kernels": "triton", "fuse": "auto", **options})
    return compiled.operators.count("matmul_all_reduce_norm"), "rsqrt" in compiled.operators


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "case",
    [
        (hugging_face, torch.float32, 12, {}),
        (gemma, BF16, 12, {"fuse": "always"}),
        (gemma, BF16, 7, {}),
        pytest.param((computed_in_float32, BF16, 300, {}), marks=pytest.mark.versions),
        pytest.param((gemma, BF16, 12, {"codegen": "inductor"}), marks=pytest.mark.slow),
    ],
)
def test_norm_joins_without_a_residual(ranks, where, case):
    assert ranks(2, where).run(_without_residual, *case) == [(1, False)] * 2


def _in_two_shots():
    with mock.patch.object(packets, "takes_two_shots", return_value=True) as asked:
        return _without_residual(computed_in_float32, BF16, 44, {"codegen": "eager"}), asked.called


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_float32_weight_meets_its_columns_in_two_shots(ranks, where):
    assert ranks(3, where).run(_in_two_shots) == [((1, False), True)] * 3


def _two_blocks():
    def program(x, w, residual, weight):
        hidden = reduce(x @ w) + residual.sin()
        hidden = hidden + reduce(hugging_face(hidden, weight * 2) @ w.T @ w / 16)
        return hugging_face(hidden, weight)

    return _norms(program, torch.float32)


def test_one_norms_results_feed_the_next(ranks):
    assert ranks(2).run(_two_blocks) == [(2, False)] * 2


def over_another_axis(hidden, weight):
    return weight * (hidden * _scale(hidden, 1))


def of_another_tensor(hidden, weight):
    return weight * (hidden.sin() * _scale(hidden))


def scale_also_returned(hidden, weight):
    scale = _scale(hidden)
    return weight * (hidden * scale), scale


def weight_for_each_element(hidden, weight):
    return weight.expand_as(hidden).cumsum(0) * (hidden * _scale(hidden))


def weight_from_the_result(hidden, weight):
    return hidden[0, 0] * (hidden * _scale(hidden))


def narrowed_between(hidden, weight):
    return weight * (hidden * _scale(hidden)).bfloat16().float()


def of_cubes(hidden, weight):
    return weight * (hidden * torch.rsqrt(hidden.pow(3).mean(-1, keepdim=True) + 1e4))


def without_a_weight(hidden, weight):
    return hidden * _scale(hidden)


def layer_norm(hidden, weight):
    return F.layer_norm(hidden, weight.shape, weight)


def no_norm(hidden, weight):
    return hidden.relu() * weight


def _why_not(norm, kernels):
    compiled = check(_block(norm), *_inputs(torch.float32), kernels=kernels, fuse="auto", tolerance=1e-3)
    assert (compiled.outcomes, compiled.operators.count("matmul_all_reduce")) == (["fused"], 1)
    return compiled.decisions[0].reason.partition("but not with the norm after it: ")[2]


@pytest.mark.parametrize(
    ("norm", "reason"),
    [
        (over_another_axis, "does not normalise each row"),
        (of_another_tensor, "it is not x * rsqrt"),
        (scale_also_returned, "is read elsewhere too"),
        (weight_for_each_element, "not one value for each column"),
        (weight_from_the_result, "is not ready when the all-reduce starts"),
        (narrowed_between, "it is not x * rsqrt"),
        (of_cubes, "it is not x * rsqrt"),
        (without_a_weight, "it has no weight"),
        (layer_norm, "it is a LayerNorm"),
    ],
)
def test_look_alike_stays_with_its_reason(ranks, norm, reason):
    assert all(reason in given for given in ranks(2).run(_why_not, norm, "triton"))


def test_norm_stays_outside_the_triton_kernels_and_says_so(ranks):
    assert all("outside the Triton kernels" in given for given in ranks(2).run(_why_not, gemma, "aten"))


def test_no_reason_is_given_where_no_norm_follows(ranks):
    assert ranks(2).run(_why_not, no_norm, "triton") == [""] * 2


def _changing_tokens():
    compiled = compile_program(program := _block(hugging_face), dynamic=None, kernels="triton", fuse="auto")
    with observed() as seen:
        for tokens in (2, 5):
            inputs = _inputs(tokens=tokens)
            for batch in inputs[::2]:
                torch._dynamo.mark_dynamic(batch, 0)
            assert_equal(compiled(*inputs), program(*inputs))
    return len(seen.graphs), seen.operators.count("matmul_all_reduce_norm")


def test_one_graph_serves_any_number_of_tokens(ranks):
    assert ranks(2).run(_changing_tokens) == [(1, 1)] * 2
