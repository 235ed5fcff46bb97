import pytest
import torch

from tests.support.programs import (
    assert_equal,
    c10d,
    check,
    compile_program,
    gather,
    observed,
    randn,
    scatter,
    wait,
    world,
)


def _on_dimension(shape, dim, reduction, dtype, options):
    inputs = randn(*shape, dtype=dtype), randn(shape[-1], 5, dtype=dtype)
    compiled = check(lambda x, w: scatter(x @ w, dim, reduction), *inputs, **options)
    assert not {"mm", "cat", "clone", "wait_tensor", "reduce_scatter_tensor"} & set(compiled.operators)
    return compiled.outcomes


@pytest.mark.parametrize(
    ("shape", "dim", "reduction", "dtype", "options"),
    [
        ((6, 8), 0, "sum", torch.float32, {}),
        ((3, 8), 0, "avg", torch.float16, {}),
        ((1, 6, 8), 1, "sum", torch.bfloat16, {}),
        ((3, 4, 8), 0, "sum", torch.float32, {}),
        pytest.param((2, 6, 8), 1, "avg", torch.float32, {"codegen": "inductor"}, marks=pytest.mark.versions),
        ((2, 3, 7), 1, "avg", torch.float32, {"kernels": "triton"}),
        ((2, 3, 4, 8), 1, "sum", torch.float32, {"passes": {"wait_insertion": False}}),
        ((2, 4, 6, 8), 2, "sum", torch.float32, {}),
    ],
)
def test_any_dimension_but_the_last_fuses_with_no_copy(ranks, shape, dim, reduction, dtype, options):
    assert ranks(3).run(_on_dimension, shape, dim, reduction, dtype, options) == [["fused"]] * 3


def test_a_group_of_one_fuses(ranks):
    assert ranks(1).run(_on_dimension, (2, 6, 8), 1, "avg", torch.float32, {}) == [["fused"]]


def sum_of_three(x, w):
    return scatter(x @ w + x.sin() @ w.T + x[..., :4].contiguous() @ w[:4], 1)


def sum_of_five(x, w):
    return scatter(sum(((x + term) @ w for term in range(4)), x.cos() @ w), 1)


def sum_of_matrices(x, w):
    rows = x.view(-1, 6)
    return scatter(torch.addmm(rows @ w, rows.sin(), w.T) + rows.cos() @ w)


def sequence_first(x, w):
    return scatter((x @ w).transpose(0, 1)).transpose(0, 1)


def joined_by_slices(x, w):
    product = x @ w
    return scatter(torch.cat([product[:, 2 * rank : 2 * rank + 2] for rank in range(3)]))


def _run(program, options):
    compiled = check(program, randn(2, 6, 6), randn(6, 6), **options)
    return compiled.decisions, compiled.operators


@pytest.mark.parametrize(
    ("program", "options"),
    [
        (sum_of_three, {}),
        (sum_of_five, {"kernels": "triton"}),
        (sum_of_matrices, {}),
        (sum_of_matrices, {"codegen": "inductor"}),
        (sequence_first, {}),
        (joined_by_slices, {}),
    ],
)
def test_fuses(ranks, program, options):
    for (decision,), operators in ranks(3).run(_run, program, options):
        assert decision.outcome == "fused"
        assert operators.count("matmul_reduce_scatter") == 1
        assert not {"mm", "addmm", "reduce_scatter_tensor"} & set(operators)


def reversed_chunks(x, w):
    return scatter(torch.cat((x @ w).chunk(3, 1)[::-1]))


def chunks_of_two_products(x, w):
    (a, b, _), (_, _, c) = (x @ w).chunk(3, 1), (x @ w.T).chunk(3, 1)
    return scatter(torch.cat([a, b, c]))


def part_of_the_product(x, w):
    return scatter((x @ w)[0])


def on_the_last_dimension(x, w):
    return scatter(x @ w, 2)


def product_also_returned(x, w):
    product = x @ w
    return scatter(product, 1), product


def with_a_residual(x, w):
    return scatter(x @ w + x, 1)


def with_bias(x, w):
    return scatter(torch.nn.functional.linear(x, w, w[0]), 1)


def difference_of_products(x, w):
    return scatter(torch.add(x @ w, x.sin() @ w, alpha=-1), 1)


def product_doubled(x, w):
    product = x @ w
    return scatter(product + product, 1)


def transposed_summand(x, w):
    return scatter(x @ w + (x.sin() @ w).mT, 1)


def one_product_feeds_the_other(x, w):
    product = x @ w
    return scatter(product + product @ w, 1)


def maximum(x, w):
    return scatter(x @ w, 1, "max")


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (reversed_chunks, "does more than regroup the matmul's rows"),
        (chunks_of_two_products, "does more than regroup the matmul's rows"),
        (part_of_the_product, "not the matmul's whole result"),
        (on_the_last_dimension, "scatters the matmul's columns"),
        (product_also_returned, "is also read by output"),
        (with_a_residual, "which is not a matmul's result"),
        (with_bias, "which is not a matmul's result"),
        (difference_of_products, "which is not a matmul's result"),
        (product_doubled, "adds a matmul to itself"),
        (transposed_summand, "do not line up"),
        (one_product_feeds_the_other, "is also read by"),
        (maximum, "its reduction is max"),
    ],
)
def test_look_alike_is_left_with_its_reason(ranks, program, reason):
    for (decision,), operators in ranks(3).run(_run, program, {}):
        assert "matmul_reduce_scatter" not in operators
        assert decision.outcome == "left"
        assert reason in decision.reason


def between_two_collectives(x, w):
    return scatter(gather(x, 1) @ w, 1)


def test_a_matmul_is_fused_once_and_strict_accepts_that(ranks):
    for decisions, _ in ranks(3).run(_run, between_two_collectives, {"strict": True}):
        assert [decision.outcome for decision in decisions] == ["fused", "left"]


def test_switched_off_the_scatter_stays(ranks):
    for (decision,), operators in ranks(3).run(_run, sum_of_three, {"passes": {"matmul_reduce_scatter": False}}):
        assert (decision.outcome, decision.reason) == ("left", "no pass that is switched on fuses it")
        assert "reduce_scatter_tensor" in operators


def _changing_sizes():
    def program(x, w):
        product = x.repeat(1, 3, 1) @ w
        return wait(c10d.reduce_scatter_tensor(torch.cat(product.split(x.shape[1], 1)), "sum", 3, world()))

    with observed() as compiled:
        function = compile_program(program, dynamic=True)
        for batch, length in [(2, 5), (4, 7), (6, 2)]:
            inputs = randn(batch, length, 8), randn(8, 9)
            assert_equal(function(*inputs), program(*inputs))
    return compiled.outcomes


def test_symbolic_sizes_fuse_and_compile_once(ranks):
    assert ranks(3).run(_changing_sizes) == [["fused"]] * 3


@pytest.mark.usefixtures("fake_group")
def test_symbolic_rows_of_unknown_divisibility_are_left_with_that_reason():
    with observed() as compiled:
        compile_program(lambda x, w: scatter(x @ w), dynamic=True)(randn(6, 8), randn(8, 9))
    assert "rows are not provably a multiple of the 3 ranks" in compiled.decisions[0].reason
