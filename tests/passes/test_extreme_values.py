"""No rewrite overflows where the program does not, or lets the caller's autocast in."""

import pytest
import torch
import torch.distributed as dist

import tpbackend
from tests.support.groups import new_group
from tests.support.operators import matmul_reduce, matmul_scatter, settings
from tests.support.programs import relative_error
from tests.support.ranks import device

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def _full(value, dtype=F32, shape=(4, 8)):
    return torch.full(shape, value, dtype=dtype, device=device())


def _product(value, dtype=F32, rows=4):
    """Operands whose product holds this value."""
    return _full(value, dtype, (rows, 8)), torch.eye(8, dtype=dtype, device=device())


def _cancelling(dtype):
    """Large on both ranks, with a small sum."""
    return (40000.0, -36000.0)[dist.get_rank()] * (1 if dtype == F16 else 2.0**112 * 1.5)


def sum_of_reductions_in_float16(group):
    return lambda a, b: group.reduce(a) + group.reduce(b), _full(_cancelling(F16), F16), _full(_cancelling(F16), F16)


def sum_of_reductions_in_bfloat16(group):
    a, b = (_full(_cancelling(BF16), BF16) for _ in range(2))
    return lambda a, b: group.reduce(a) + group.reduce(b), a, b


def sum_of_scatters_in_float32(group):
    return lambda a, b: group.scatter(a) + group.scatter(b), _full(_cancelling(F32)), _full(_cancelling(F32))


def sum_of_reduced_products_in_float16(group):
    return lambda x, w: group.reduce(x @ w) + group.reduce(x @ w.T), *_product(_cancelling(F16), F16)


def division_by_a_tiny_number(group):
    return lambda x, w: group.reduce(x @ w / 2.0**-128), *_product(2.0**-100)


def two_large_scales(group):
    return lambda x, w: group.reduce(x @ w * 2.0**70 * 2.0**70 * 2.0**-10), *_product(2.0**-100)


def two_large_scales_by_column(group):
    scale = _full(2.0**70, shape=(8,))
    return lambda x, w, s: group.scatter(x @ w * s * s), *_product(2.0**-100), scale


def small_column_scale_before_a_large_row_scale(group):
    scales = _full(2.0**-70, shape=(8,)), _full(2.0**70, shape=(4, 1))
    return lambda x, w, column, row: group.reduce(x @ w * column * row), *_product(2.0**100), *scales


def bias_after_terms_that_cancel_in_float16(group):
    bias = _full(40000 * (dist.get_rank() == 0), F16, (8,))
    return lambda x, w, bias: group.reduce(x @ w + (-x) @ w + bias), *_product(40000, F16), bias


def addend_that_cancels_a_gathered_product_in_float16(group):
    x, w = _product(40000, F16)
    return lambda x, w, c: torch.addmm(c, group.gather(x), w), x, w * 2, _full(-40000, F16, (8, 8))


PROGRAMS = [
    *(sum_of_reductions_in_float16, sum_of_reductions_in_bfloat16, sum_of_scatters_in_float32),
    *(sum_of_reduced_products_in_float16, division_by_a_tiny_number, two_large_scales, two_large_scales_by_column),
    *(small_column_scale_before_a_large_row_scale, bias_after_terms_that_cancel_in_float16),
    addend_that_cancels_a_gathered_product_in_float16,
]
OURS = {"backend": "tpbackend", "options": {"codegen": "eager", "verify": True, "fuse": "always"}}
WAYS = [
    pytest.param("cpu", [OURS], id="cpu"),
    pytest.param("cpu", [{"backend": "inductor"}, {"backend": "tpbackend"}], id="inductor", marks=pytest.mark.slow),
    pytest.param("cuda", [OURS], id="cuda", marks=pytest.mark.gpu),
]


def _run(compile_arguments):
    """Returns the programs that overflow in eager."""
    group, overflowing = new_group(), []
    for make in PROGRAMS:
        program, *inputs = make(group)
        if not (expected := program(*inputs)).isfinite().all():
            overflowing.append(make)
            continue
        for arguments in compile_arguments:
            torch.compiler.reset()
            compiled = torch.compile(program, dynamic=False, **arguments)
            for _ in range(2):
                assert torch.equal(actual := compiled(*inputs), expected), (make.__name__, arguments, actual, expected)
    return overflowing


@pytest.mark.parametrize(("where", "compile_arguments"), WAYS)
def test_nothing_overflows_that_does_not_in_eager(ranks, where, compile_arguments):
    # PyTorch's own CUDA kernels turn that division into a reciprocal, and round that product before they add to it.
    on_cuda = [division_by_a_tiny_number, addend_that_cancels_a_gathered_product_in_float16]
    assert ranks(2, where).run(_run, compile_arguments) == [on_cuda if where == "cuda" else []] * 2


def _average_the_largest_numbers(path):
    x, w = _product(2.0**127)
    how = settings(group=new_group().group, path=path)
    total, rows = matmul_reduce(x, w, "avg", how), matmul_scatter([x[None]], [w], "avg", how)
    return {*total.flatten().tolist(), *rows[0].flatten().tolist()}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("path", ["overlapped", "low latency"])
def test_kernels_average_without_an_overflow_as_nccl_does(ranks, where, path):
    assert ranks(2, where).run(_average_the_largest_numbers, path) == [{2.0**127}] * 2


def _backward_inside_an_autocast(compile_arguments):
    group, x, w = new_group(), torch.randn(6, 8).to(device()), torch.randn(8, 8).to(device())

    def gradient(function, autocast):
        out = function(leaf := x.clone().requires_grad_())
        with torch.autocast(device().type, BF16, enabled=autocast):
            out.sum().backward()
        return leaf.grad

    def program(x):
        whole = torch.ops._c10d_functional_autograd.all_gather_into_tensor(x, 2, group.name)
        return (torch.ops._c10d_functional.wait_tensor(whole) @ w).sin() @ w

    exact, errors = gradient(program, False), []
    for arguments in compile_arguments:
        torch.compiler.reset()
        if arguments == "inductor_configs":
            arguments = {"options": tpbackend.inductor_configs()}
        compiled = torch.compile(program, **arguments)
        errors += [relative_error(gradient(compiled, True), exact) for _ in range(2)]
    return max(errors)


@pytest.mark.parametrize(("where", "compile_arguments"), WAYS)
def test_backward_ignores_the_autocast_that_it_is_called_in(ranks, where, compile_arguments):
    compile_arguments = compile_arguments + ["inductor_configs"] * (compile_arguments != [OURS])
    assert max(ranks(2, where).run(_backward_inside_an_autocast, compile_arguments)) < 1e-5
