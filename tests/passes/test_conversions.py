"""Casts and float8: the arithmetic around a matmul that moves before a gather, or into an epilogue."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.programs import assert_equal, check, check_both, compile_program, gather, randn, reduce, scatter
from tpbackend.runtime.agreement import Agreement

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
everywhere = pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def quantise(x, dim=None, dtype=E4M3, limit=448.0):
    """The float8 tensor, and what to multiply it by."""
    scale = limit / (x.abs().max() if dim is None else x.abs().amax(dim, keepdim=True)).float().clamp(min=1e-6)
    return (x * scale).clamp(-limit, limit).to(dtype), scale.reciprocal()


def scaled_linear(rows, scale, w, bias=None, dtype=BF16, fast=False):
    weight, weight_scale = quantise(w, None if scale.numel() == 1 else -1)
    scales = (scale, weight_scale) if scale.numel() == 1 else (scale.reshape(-1, 1), weight_scale.T)
    product = torch._scaled_mm(rows.flatten(0, -2), weight.T, *scales, bias, out_dtype=dtype, use_fast_accum=fast)
    return product.unflatten(0, rows.shape[:-1])


def gather_float8(x, dim):
    return gather(x.view(torch.uint8), dim).view(x.dtype)


def cast_for_each_weight(x, w):
    whole = gather(x, 1)
    return F.linear(whole.to(BF16), w.to(BF16)), F.linear(whole.to(BF16), w.to(BF16) * 2)


def cast_and_also_read(x, w):
    whole = gather(x, 1)
    rounded = whole.half()
    return F.linear(rounded, w.half()), rounded, whole.sum(1)


def cast_of_uneven_shards(x, w):
    return F.linear(gather(x, 1)[:, :22].contiguous().to(BF16), w.to(BF16))


def cast_weight(x, w):
    return F.linear(x.to(BF16), gather(w).to(BF16))


def one_scale(x, w):
    rows, scale = quantise(x)
    return scaled_linear(gather_float8(rows, 1), scale, w, dtype=torch.float32)


def gathered_scales(x, w):
    rows, scale = quantise(x, -1)
    whole = gather_float8(rows, 1)
    return scaled_linear(whole, gather(scale, 1), w, w[:, 0].to(BF16), fast=True), whole.float()


def uneven_float8(x, w):
    rows, scale = quantise(x, -1)
    return scaled_linear(gather_float8(rows, 1)[:, :22].contiguous(), gather(scale, 1)[:, :22], w)


def float8_weight(x, w):
    (rows, scale), (weight, weight_scale) = quantise(x.flatten(0, 1), -1), quantise(w, -1)
    return torch._scaled_mm(rows, gather_float8(weight, 0).T, scale, gather(weight_scale).T, out_dtype=BF16)


def quantised_by_row(x, w):
    whole = gather(x, 1)
    return scaled_linear(*quantise(whole, -1), w), scaled_linear(*quantise(whole, -1), w * 2)


def quantised_as_a_whole(x, w):
    rows, scale = quantise(gather(x, 1), dtype=E5M2)
    return scaled_linear(rows, scale, w), scale


def scale_from_rows_in_another_order(x, w):
    stacked = gather(x)
    largest = stacked.abs().amax(-1, keepdim=True)
    scale = largest.max() / 448
    return scaled_linear((torch.cat(stacked.chunk(3), 1) / scale).to(E4M3), scale, w), largest


def _run(program, options):
    compiled = (check if options else check_both)(program, randn(2, 8, 32), randn(48, 32), **options)
    return sum("matmul" in name for name in compiled.operators), len(compiled.plain_collectives), compiled.matmuls


def _skip_without_row_scales(where, program):
    by_tensor = (one_scale, quantised_as_a_whole, scale_from_rows_in_another_order, float8_averaged)
    by_row = program not in by_tensor and "cast" not in program.__name__
    if where == "cpu" and by_row and torch.__version__ < "2.12":
        pytest.skip("this torch has no float8 matmul with row scales on CPU")


@everywhere
@pytest.mark.parametrize(
    ("program", "plain"),
    [
        (cast_for_each_weight, 0),
        (cast_and_also_read, 1),
        (cast_of_uneven_shards, 0),
        (cast_weight, 0),
        (one_scale, 0),
        (gathered_scales, 0),
        (uneven_float8, 0),
        (float8_weight, 0),
        (quantised_by_row, 0),
        (quantised_as_a_whole, 1),
        (scale_from_rows_in_another_order, 2),
    ],
)
def test_gather_fuses(ranks, where, program, plain):
    _skip_without_row_scales(where, program)
    assert ranks(3, where).run(_run, program, {}) == [(1, plain, [])] * 3


def cast_products(x, w):
    a, b = x.repeat(1, 3, 1).to(BF16), w.to(BF16)
    return scatter(F.linear(a, b).float() + F.linear(a.sin(), b).float(), 1)


def float8_scattered(x, w):
    return scatter(scaled_linear(*quantise(x.repeat(1, 3, 1), -1), w, w[:, 0].to(BF16), fast=True), 1)


def float8_scattered_by_column(x, w):
    return scatter(scaled_linear(*quantise(x, -1), w), 2)


def float8_averaged(x, w):
    return reduce(scaled_linear(*quantise(x, dtype=E5M2), w, dtype=torch.float16), "avg")


def float8_logits(x, w):
    return gather(scaled_linear(*quantise(x, -1), w), 2)


def _run_product(program):
    compiled = check_both(program, randn(2, 8, 32), randn(48, 32), tolerance=8e-3)
    return compiled.outcomes, compiled.matmuls


@everywhere
@pytest.mark.parametrize(
    "program", [cast_products, float8_scattered, float8_scattered_by_column, float8_averaged, float8_logits]
)
def test_product_fuses(ranks, where, program):
    _skip_without_row_scales(where, program)
    assert ranks(3, where).run(_run_product, program) == [(["fused"], [])] * 3


def scale_of_this_rank(x, w):
    return scaled_linear((gather(x, 1) * w[0, 0]).to(E4M3), w[0, 0].reciprocal(), w)


def scale_by_column(x, w):
    rows, _ = quantise(gather(x, 1).flatten(0, 1), 0)
    return scaled_linear(rows, w[0, 0], w)


def scale_of_some_tokens(x, w):
    whole = gather(x, 1)
    return scaled_linear((whole / whole[:, :5].max()).to(E4M3), w[0, 0], w)


def arithmetic_before_a_cast(x, w):
    return F.linear((gather(x, 1) * (1 + dist.get_rank())).to(BF16), w.to(BF16))


def converted_but_with_itself(x, w):
    rows = gather(x).flatten(0, 1).to(BF16)
    return rows.T @ rows


def quantised_on_the_last_dimension(x, w):
    return scaled_linear(*quantise(gather(x, 2), -1), w.repeat(1, 3))


@pytest.mark.parametrize(
    "program",
    [
        *(scale_of_this_rank, scale_by_column, scale_of_some_tokens, arithmetic_before_a_cast),
        *(converted_but_with_itself, quantised_on_the_last_dimension),
    ],
)
def test_arithmetic_that_a_sender_cannot_do_stays_after_the_gather(ranks, program):
    if program is quantised_on_the_last_dimension:
        _skip_without_row_scales("cpu", program)
    for fused, plain, matmuls in ranks(3).run(_run, program, {"codegen": "eager"}):
        assert (fused, plain, len(matmuls)) == (0, 1, 1)


def _with_a_nan():
    x = randn(2, 8, 32)
    x[0, 0, 0] = torch.nan if dist.get_rank() == 1 else 0
    return compile_program(quantised_as_a_whole)(x, randn(48, 32))[1].isnan().item()


def test_a_nan_on_one_rank_reaches_every_ranks_scale(ranks):
    assert ranks(3).run(_with_a_nan) == [True] * 3


def _with_constants_that_differ():
    def program(x, w):
        return scaled_linear(*quantise(gather(x, 1), limit=448.0 - dist.get_rank()), w)

    x, w, compiled = randn(2, 8, 32), randn(48, 32), compile_program(program)
    for _ in range(2):
        assert_equal(compiled(x, w), program(x, w))


def test_ranks_that_quantise_differently_gather_before_they_do(ranks):
    ranks(2).run(_with_constants_that_differ)


def _without_agreement(program):
    with mock.patch.object(Agreement, "is_plain", return_value=True):
        compiled = check(program, randn(2, 8, 32), randn(48, 32))
    return "fused" in compiled.outcomes


@pytest.mark.parametrize(
    "program",
    [
        *(cast_for_each_weight, cast_and_also_read, cast_of_uneven_shards, gathered_scales),
        *(quantised_by_row, quantised_as_a_whole, scale_from_rows_in_another_order),
    ],
)
def test_ranks_that_do_not_agree_convert_what_the_programs_gather_brings(ranks, program):
    _skip_without_row_scales("cpu", program)
    assert ranks(3).run(_without_agreement, program) == [True] * 3
