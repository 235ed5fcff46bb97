"""The residual add and RMSNorm after a fused all-reduce."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.programs import assert_equal, check, compile_program, observed, randn, reduce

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
        pytest.param(built_in, BF16, {"codegen": "inductor"}, marks=pytest.mark.slow),
    ],
)
def test_norm_joins_the_all_reduce(ranks, where, norm, dtype, options):
    assert ranks(2, where).run(_run, norm, dtype, options) == [(1, False)] * 2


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


@pytest.mark.parametrize(
    "norm",
    [
        *(over_another_axis, of_another_tensor, scale_also_returned, weight_for_each_element),
        *(weight_from_the_result, narrowed_between, of_cubes, without_a_weight),
    ],
)
def test_look_alike_stays(ranks, norm):
    assert ranks(2).run(_run, norm, torch.float32, {"kernels": "triton", "tolerance": 1e-3}) == [(0, True)] * 2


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
