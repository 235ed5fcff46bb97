"""Float8 matmuls with scales for blocks, and gathered scales that travel with their rows."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.functional import ScalingType

from tests.support.groups import plain_calls
from tests.support.programs import (
    assert_equal,
    c10d,
    check,
    compile_program,
    gather,
    observed,
    randn,
    reduce,
    scatter,
    wait,
    world,
)
from tpbackend.runtime.agreement import Agreement

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
BY_ROW, SQUARE = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
torch.compiler.allow_in_graph(torch._scaled_mm_v2)  # torch 2.11 breaks the graph at it


def _spread(scale, shape):
    """One scale for each element of a matrix of this shape."""
    for dim, size in enumerate(shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(128, dim).narrow(dim, 0, size)
    return scale


def _reference(a, b, a_scale, b_scale, bias=None, _=None, out_dtype=None, fast=False):
    product = (a.double() * _spread(a_scale, a.shape)) @ (b.double() * _spread(b_scale, b.shape))
    return (product if bias is None else product + bias).to(out_dtype)


def _reference_v2(a, b, a_scale, a_type, _, b_scale, b_type, __, bias, out_dtype, *rest):
    depth = a.shape[1] // 128
    left = a_scale[0] if a_type == [BY_ROW.value] else a_scale[0][:depth].T
    right = b_scale[0].T if b_type == [BY_ROW.value] else b_scale[0][:depth]
    return _reference(a, b, left, right, bias, None, out_dtype)


@contextlib.contextmanager
def _kernels_for_blocks():
    """PyTorch has them only for GPUs."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_mm", _reference, "CPU")
        library.impl("_scaled_mm_v2", _reference_v2, "CPU")
        yield


def quantise(x):
    """By 1x128 blocks."""
    blocks = x.unflatten(-1, (-1, 128))
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-6)
    return (blocks * (448 / largest)).clamp(-448, 448).to(E4M3).flatten(-2), (largest / 448).squeeze(-1)


def column_major(matrix):
    return matrix.T.contiguous().T


def linear(rows, scales, w, squares, v2=False, turned=False, bias=None):
    """`rows @ w.T`, or with `turned` as the transpose of `w @ rows.T`. The scales get the layouts that cuBLAS wants."""
    x, scales = rows.flatten(0, -2), column_major(scales.flatten(0, -2))
    padded = F.pad(squares, (0, -squares.shape[1] % 4))
    if v2:
        first, second = [(x, scales, BY_ROW), (w, padded.T, SQUARE)][:: -1 if turned else 1]
        product = F.scaled_mm(first[0], second[0].T, *first[1:], *second[1:], bias=bias, output_dtype=BF16)
    else:
        first, second = [(x, scales), (w, padded[:, : squares.shape[1]])][:: -1 if turned else 1]
        product = torch._scaled_mm(first[0], second[0].T, first[1], second[1].T, bias, out_dtype=BF16)
    return (product.T if turned else product).unflatten(0, rows.shape[:-1])


def gather_float8(x, dim=0):
    return gather(x.view(torch.uint8), dim).view(x.dtype)


def rows_then_scales(x, *weight, **how):
    whole = gather_float8(quantise(x)[0], 1)
    return linear(whole, gather(quantise(x * 2)[1], 1), *weight, **how)


def scales_then_rows(x, w, squares, **how):
    rows, scales = quantise(x)
    scales, rows = gather(scales), gather_float8(rows)
    return [linear(rows, scales, w, squares * factor, **how) for factor in (1, 2)]


def column_major_scales(x, *weight, **how):
    rows, scales = quantise(x.flatten(0, 1))
    return linear(gather_float8(rows), gather(scales.T, 1).T, *weight, **how)


def both_returned(x, *weight, **how):
    rows, scales = quantise(x)
    scales, rows = gather(scales, 1), gather_float8(rows, 1)
    return linear(rows, scales, *weight, **how), rows.float(), scales


def uneven(x, *weight, **how):
    rows, scales = quantise(x)
    return linear(gather_float8(rows, 1)[:, :14].contiguous(), gather(scales, 1)[:, :14], *weight, **how)


def quantised_after_the_gather(x, *weight, **how):
    return linear(*quantise(gather(x, 1)), *weight, **how)


def weight_gathered_later(x, w, squares, **how):
    rows, scales = quantise(x)
    rows, scales = gather_float8(rows), gather(scales)
    return linear(rows, scales, w, gather(squares)[: len(squares)], **how)


def replicated_scales(x, *weight, **how):
    rows, scales = quantise(x)
    return linear(gather_float8(rows, 1)[:, :14].contiguous(), scales.repeat(1, 2, 1)[:, :14], *weight, **how)


def scales_in_another_order(x, *weight, **how):
    rows, scales = quantise(x)
    return linear(gather_float8(rows, 1), gather(scales), *weight, **how)


def scales_read_first(x, *weight, **how):
    rows, scales = quantise(x)
    scales = gather(scales)
    return linear(gather_float8((rows.float() * (scales.min() > 0)).to(E4M3)), scales, *weight, **how)


def collective_between(x, *weight, **how):
    rows, scales = quantise(x)
    return linear(gather_float8(rows), (reduce(x), gather(scales))[1], *weight, **how)


def scattered(x, *weight, **how):
    return scatter(linear(*quantise(x), *weight, **how), 1)


def scattered_with_padding(x, *weight, **how):
    return scatter(F.pad(linear(*quantise(x[:, :6]), *weight, **how), (0, 0, 0, 2)), 1)


def scaled_and_reduced(x, *weight, **how):
    return reduce(linear(*quantise(x), *weight, **how) * x[..., :1].to(BF16) * 0.5 + x[..., :1].to(BF16))


def reduced_with_another(x, w, squares, **how):
    return reduce(linear(*quantise(x), w, squares, **how) + linear(*quantise(x.sin()), w, squares * 2, **how))


def logits(x, *weight, **how):
    return gather(linear(*quantise(x), *weight, **how), 2)


def _operands(k):
    """Scales that differ widely, so that one in the wrong place shows."""
    x = (randn(2, 8, k // 128, 128) * 4 ** randn(2, 8, k // 128, 1)).flatten(2)
    return x, randn(256, k, dtype=E4M3), 4 ** randn(2, k // 128)


def _check(program, k, how, options):
    x, w, squares = _operands(k)
    with _kernels_for_blocks():
        return check(lambda x, squares: program(x, w, squares, **how), x, squares, **options)


def _run(program, k, how, options):
    compiled = _check(program, k, how, options)
    matmuls = [name for name in compiled.operators if name.startswith("_scaled_mm")]
    return sum("matmul" in name for name in compiled.operators), len(compiled.plain_collectives), len(matmuls)


# Each with the plain collectives and the matmuls that stay.
PROGRAMS = {
    **dict.fromkeys((rows_then_scales, scales_then_rows, column_major_scales, both_returned, uneven), (0, 0)),
    **dict.fromkeys((quantised_after_the_gather, replicated_scales, scattered, scattered_with_padding), (0, 0)),
    **dict.fromkeys((scaled_and_reduced, logits), (0, 0)),
    **dict.fromkeys((weight_gathered_later, scales_in_another_order, scales_read_first), (1, 0)),
    collective_between: (2, 0),
    reduced_with_another: (0, 1),
}
FORMS = {"v1": {}, "v2": {"v2": True}, "v1 turned": {"turned": True}, "v2 turned": {"v2": True, "turned": True}}
ATEN = {"codegen": "eager", "kernels": "aten"}


@pytest.mark.parametrize("program", PROGRAMS)
def test_scales_for_blocks_fuse(ranks, program):
    assert ranks(2).run(_run, program, 384, {}, ATEN) == [(1, *PROGRAMS[program])] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "form", "k"),
    [
        *itertools.product((rows_then_scales, scattered, scaled_and_reduced, logits), ("v2", "v1 turned"), [384]),
        *itertools.product((rows_then_scales, scattered), ["v2 turned"], (128, 384)),
        (uneven, "v2", 384),
        (replicated_scales, "v2", 128),
    ],
)
def test_each_form_of_the_matmul_fuses(ranks, program, form, k):
    assert ranks(2).run(_run, program, k, FORMS[form], ATEN) == [(1, 0, 0)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "k", "options"),
    [
        (both_returned, 256, {"codegen": "eager", "kernels": "triton"}),
        (scattered_with_padding, 256, {"codegen": "eager", "kernels": "triton"}),
        (both_returned, 256, {"codegen": "inductor"}),
        (scattered, 128, ATEN),
    ],
)
def test_other_kernels_and_one_block_of_depth(ranks, program, k, options):
    assert ranks(2).run(_run, program, k, {}, options) == [(1, 0, 0)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("program", "form"),
    [
        *itertools.product(PROGRAMS, ["v1"]),
        *itertools.product((rows_then_scales, scattered, scaled_and_reduced), list(FORMS)[1:]),
    ],
)
def test_gpus_match_pytorchs_own_kernels(ranks, program, form):
    options = {"codegen": "inductor" if (program, form) == (both_returned, "v1") else "eager"}
    assert ranks(2, "cuda").run(_run, program, 512, FORMS[form], options) == [(1, *PROGRAMS[program])] * 2


def _plain_calls_by_step(program, mode):
    operands, compiled = _operands(256), compile_program(program, fuse="always")
    ours = program if mode == "one rank in eager" and dist.get_rank() else compiled
    plainly = mock.patch.object(Agreement, "is_plain", return_value=True)
    with _kernels_for_blocks(), plainly if mode == "no agreement" else contextlib.nullcontext():
        results = [ours(*operands)]
        count = plain_calls(lambda: results.append(ours(*operands)))
        assert_equal(results, [program(*operands)] * 2)
    return count


@pytest.mark.parametrize(
    ("program", "written"), [(rows_then_scales, 2), (column_major_scales, 2), (quantised_after_the_gather, 1)]
)
@pytest.mark.parametrize("mode", ["agreed", pytest.param("one rank in eager", marks=pytest.mark.slow), "no agreement"])
def test_the_programs_gathers_run_unless_the_ranks_agree(ranks, program, written, mode):
    assert ranks(2).run(_plain_calls_by_step, program, mode) == [written * (mode != "agreed")] * 2


def _with_changing_lengths():
    compiled = compile_program(both_returned)
    with _kernels_for_blocks(), observed() as seen:
        for length in (8, 6):
            x, *weight = _operands(256)
            torch._dynamo.mark_dynamic(x := x[:, :length].contiguous(), 1)
            assert_equal(compiled(x, *weight), both_returned(x, *weight))
    return seen.outcomes


@pytest.mark.slow
def test_the_number_of_rows_may_change(ranks):
    assert ranks(2).run(_with_changing_lengths) == [["fused", "fused"]] * 2


def scattered_by_column(x, *weight):
    return scatter(linear(*quantise(x), *weight), 2)


def gathered_weight(x, w, squares):
    return linear(*quantise(x), gather_float8(w), squares.repeat(2, 1))


def rows_of_blocks_on_both_sides(x, w, squares):
    rows, scales = quantise(x.flatten(0, 1))
    return reduce(torch._scaled_mm(rows, w.T, scales, squares.repeat(128, 1).T, out_dtype=BF16))


def scaled_by_column(x, w, squares):
    return reduce(linear(*quantise(x), w, squares) * w[:, 0].to(BF16))


def sent_to_all(x, *weight):
    return wait(c10d.all_to_all_single(linear(*quantise(x), *weight), [1, 1], [1, 1], world()))


def received_from_all(x, *weight):
    rows, scales = quantise(x)
    return linear(
        wait(c10d.all_to_all_single(rows.view(torch.uint8), [1, 1], [1, 1], world())).view(E4M3), scales, *weight
    )


def _refused(program):
    (decision,) = _check(program, 256, {}, ATEN).decisions
    return decision.outcome, decision.reason


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (scattered_by_column, "128x128 blocks along the axis that the collective divides"),
        (gathered_weight, "128x128 blocks of the gathered operand"),
        (rows_of_blocks_on_both_sides, "not provably 1x128 on one operand and 128x128 on the other"),
        (scaled_by_column, "scales each column"),
        (sent_to_all, ""),
        (received_from_all, ""),
    ],
)
def test_what_the_kernels_lack_is_refused(ranks, program, cause):
    for outcome, reason in ranks(2).run(_refused, program):
        assert outcome != "fused"
        assert cause in reason


def no_depth(x, w, s):
    return reduce(torch._scaled_mm(x[:, :0], w[:, :0].T, s[:, :0], s[:1, :0].T, out_dtype=BF16))


def bias_of_another_dtype(x, w, s):
    return torch._scaled_mm(w, gather_float8(x).T, s[:1, :1], s[:1, 1:], s.flatten(), out_dtype=BF16)


def _at_the_edge(program):
    x, w = randn(8, 32).to(E4M3), randn(16, 32).to(E4M3)
    with _kernels_for_blocks():
        return check(lambda scales: program(x, w, scales), randn(8, 2).abs()).outcomes


@pytest.mark.parametrize(("program", "fused"), [(no_depth, False), (bias_of_another_dtype, True)])
def test_unusual_operands_give_eagers_result(ranks, program, fused):
    assert [outcomes == ["fused"] for outcomes in ranks(2).run(_at_the_edge, program)] == [fused] * 2
