import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.programs import (
    assert_equal,
    c10d,
    check,
    check_both,
    compile_program,
    gather,
    observed,
    randn,
    reduce,
    scatter,
    start_gather,
    wait,
    world,
)
from tpbackend.pipeline.options import Options
from tpbackend.pipeline.plugins import discover
from tpbackend.pipeline.runner import Pipeline

GATHERS = {"all_gather_into_tensor", "all_gather_into_tensor_out"}


def _on_dimension(shape, dim, dtype, options):
    compiled = check(
        lambda x, w: F.linear(gather(x, dim), w),
        randn(*shape, dtype=dtype),
        randn(5, shape[-1], dtype=dtype),
        **options,
    )
    assert not {"mm", "cat", "clone", "wait_tensor", *GATHERS} & set(compiled.operators)
    return compiled.outcomes


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "options"),
    [
        ((4, 8), 0, torch.float32, {}),
        ((1, 8), 0, torch.float16, {}),
        ((1, 4, 8), 1, torch.bfloat16, {}),
        ((2, 4, 8), 0, torch.float32, {}),
        pytest.param((2, 4, 8), 1, torch.float32, {"codegen": "inductor"}, marks=pytest.mark.versions),
        ((2, 1, 7), 1, torch.float32, {"kernels": "triton"}),
        ((2, 3, 4, 8), 1, torch.float32, {"passes": {"wait_insertion": False}}),
        ((2, 3, 4, 8), 2, torch.float32, {}),
    ],
)
def test_any_dimension_but_the_last_fuses_with_no_copy(ranks, shape, dim, dtype, options):
    assert ranks(3).run(_on_dimension, shape, dim, dtype, options) == [["fused"]] * 3


def test_a_group_of_one_fuses(ranks):
    assert ranks(1).run(_on_dimension, (2, 4, 8), 1, torch.float32, {}) == [["fused"]]


def several_weights(x, w):
    whole = gather(x, 1)
    return [whole @ w, whole @ w.T, whole @ (2 * w), whole @ w[:, :3]]


def also_read_elsewhere(x, w):
    whole = gather(x, 1)
    return whole.sum(1), whole @ w, whole, whole[:, 1:3]


def read_before_the_cat(x, w):
    stacked = gather(x)
    return stacked, stacked[2:], torch.cat(stacked.chunk(3), 1) @ w


def sequence_first(x, w):
    return gather(x.transpose(0, 1)).transpose(0, 1).contiguous() @ w


def joined_by_slices(x, w):
    stacked = gather(x)
    return torch.cat([stacked[2 * rank : 2 * rank + 2] for rank in range(3)], 1) @ w


def with_bias(x, w):
    return F.linear(gather(x, 1), w, w[0])


def added_to_itself(x, w):
    rows = gather(x, 1).view(-1, 8)
    return torch.addmm(torch.addmm(rows, rows, w), rows, w.T)


def never_waited(x, w):
    return torch.cat(start_gather(x).chunk(3), 1) @ w


def weight_made_from_the_first_product(x, w):
    whole = gather(x, 1)
    return whole @ (whole @ w)[0, :8]


def two_orders_of_rows(x, w):
    stacked = gather(x)
    return torch.cat(stacked.chunk(3), 1) @ w, stacked @ w


def _run(program, options):
    eager = (lambda x, w: gather(x, 1) @ w) if program is never_waited else None
    compiled = check(program, randn(2, 4, 8), randn(8, 8), eager=eager, **options)
    return compiled.decisions, compiled.operators


@pytest.mark.parametrize(
    ("program", "matmuls_left"),
    [
        (several_weights, 0),
        (also_read_elsewhere, 0),
        (read_before_the_cat, 0),
        (sequence_first, 0),
        (joined_by_slices, 0),
        (with_bias, 0),
        (added_to_itself, 0),
        (never_waited, 0),
        (weight_made_from_the_first_product, 1),
        (two_orders_of_rows, 1),
    ],
)
def test_fuses(ranks, program, matmuls_left):
    for (decision,), operators in ranks(3).run(_run, program, {}):
        assert decision.outcome == "fused"
        assert operators.count("all_gather_matmul") == 1
        assert not GATHERS & set(operators)
        assert operators.count("mm") + operators.count("addmm") == matmuls_left


def on_the_last_dimension(x, w):
    return gather(x, 2) @ w.repeat(3, 1)


def weight_gradient(x, w):
    return w.repeat(1, 3).T.contiguous().T @ gather(x, 1).view(-1, 8)


def transposed_weight_gradient(x, w):
    rows = gather(x, 1).view(-1, 8)
    return rows.T @ w.repeat(3, 1), rows.sum(0)


def gathered_weight(x, w):
    return F.linear(x, gather(w), w.flatten()[:24])


def both_gradients(x, w):
    rows = gather(x, 1).view(-1, 8)
    return rows.T @ w.repeat(3, 1), rows @ w


def alpha_and_beta(x, w):
    rows, nans = gather(x).view(-1, 8), w[0] * torch.nan
    return torch.addmm(w[0], rows, w, alpha=2, beta=-0.5), torch.addmm(nans, rows, w.T, beta=0), rows @ w


def alpha_that_prevents_an_overflow(x, w):
    large = (300 * w).half()
    return torch.addmm(large[0], gather((300 * x).half()).view(-1, 8), large, alpha=1e-3)


def some_biases(x, w):
    whole = gather(x, 1)
    return F.linear(whole, w, w[0]), F.linear(whole, w.T), F.linear(whole, w[:5], w[1:6, 2])


def as_bmm(x, w):
    whole = gather(x, 1)
    return torch.bmm(whole, w.expand(2, 8, 8)), torch.baddbmm(w[0], whole, w.T.expand(2, 8, 8))


def weight_reduced_later(x, w):
    whole = gather(x, 1)
    return (whole @ w).sin() + whole @ reduce(w)


def as_bits(x, w):
    return gather(x.view(torch.int32), 1).view(torch.float32) @ w


def _run_both(program, options):
    compiled = check_both(program, randn(2, 4, 8), randn(8, 8), **options)
    return compiled.outcomes[0], len(compiled.matmuls)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("program", "matmuls_left"),
    [
        (on_the_last_dimension, 0),
        (weight_gradient, 0),
        (transposed_weight_gradient, 0),
        (gathered_weight, 0),
        (both_gradients, 1),
        (alpha_and_beta, 0),
        (alpha_that_prevents_an_overflow, 0),
        (some_biases, 0),
        (as_bmm, 0),
        (weight_reduced_later, 0),
        (as_bits, 0),
    ],
)
def test_other_forms_of_matmul_fuse(ranks, where, program, matmuls_left):
    assert ranks(3, where).run(_run_both, program, {}) == [("fused", matmuls_left)] * 3


def all_forms(x, w):
    forms = (on_the_last_dimension, transposed_weight_gradient, gathered_weight, some_biases, as_bmm)
    return [form(x + index, w + index) for index, form in enumerate(forms)]


@pytest.mark.slow
def test_other_forms_fuse_under_inductor(ranks):
    for decisions, _ in ranks(3).run(_run, all_forms, {"codegen": "inductor"}):
        assert [decision.outcome for decision in decisions] == ["fused"] * 5


def gathered_weights_around_activations(x, w):
    first, second = gather(w), gather(w.T).T
    return scatter(F.linear(F.linear(gather(x, 1), first), second), 1)


def test_activations_get_a_matmul_before_weights_do(ranks):
    for decisions, _ in ranks(3).run(_run, gathered_weights_around_activations, {"strict": True}):
        assert [decision.outcome for decision in decisions] == ["in place", "in place", "fused", "fused"]


def test_kept_tensor_serves_its_readers_under_inductor(ranks):
    for (decision,), _ in ranks(3).run(_run, read_before_the_cat, {"codegen": "inductor"}):
        assert decision.outcome == "fused"


def _through_a_buffer(start):
    def program(x, w, buffer):
        buffer[8:200].copy_(gather(x).flatten())
        whole = buffer[start : start + 192].view(6, 4, 8)
        return torch.cat(whole.chunk(3), 1) @ w, whole

    return check(program, randn(2, 4, 8), randn(8, 8), randn(216)).operators.count("all_gather_matmul")


@pytest.mark.parametrize(("start", "fused"), [(8, 1), (16, 0)])
def test_a_buffer_is_bypassed_if_the_matmul_loads_what_was_stored(ranks, start, fused):
    assert ranks(3).run(_through_a_buffer, start) == [fused] * 3


def reversed_chunks(x, w):
    return torch.cat(gather(x).chunk(3)[::-1], 1) @ w


def rotated_chunks(x, w):
    a, b, c = gather(x).chunk(3)
    return torch.cat([b, c, a], 1) @ w


def repeated_chunk(x, w):
    a, b, _ = gather(x).chunk(3)
    return torch.cat([a, b, b], 1) @ w


def one_chunk_missing(x, w):
    return torch.cat(gather(x).chunk(3)[:2], 1) @ w


def a_stranger_among_the_chunks(x, w):
    a, b, _ = gather(x).chunk(3)
    return torch.cat([a, b, x], 1) @ w


def through_a_function(x, w):
    return gather(x, 1).relu() @ w


def in_float64(x, w):
    return gather(x.double(), 1) @ w.double()


def a_weight_for_each_batch(x, w):
    return gather(x, 1) @ torch.stack([w, w.T])


def with_itself(x, w):
    rows = gather(x).view(-1, 8)
    return rows.T @ rows


def first_tokens_of_each_shard(x, w):
    return gather(x)[:, :3].contiguous() @ w


def weight_drawn_after_another_reader(x, w):
    whole = gather(x)
    return whole.sum(), whole @ (w + 0 * torch.rand_like(w))


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (reversed_chunks, "does more than regroup the shards in rank order"),
        (rotated_chunks, "does more than regroup the shards in rank order"),
        (repeated_chunk, "does more than regroup the shards in rank order"),
        (a_stranger_among_the_chunks, "does more than regroup the shards in rank order"),
        (one_chunk_missing, "reads only part of the gathered tensor"),
        (through_a_function, "no matmul reads its result directly"),
        (in_float64, "its dtype is torch.float64"),
        (a_weight_for_each_batch, "another right operand for each matrix"),
        (with_itself, "is not ready when the gather starts"),
        (first_tokens_of_each_shard, "reads only part of the gathered tensor"),
        (weight_drawn_after_another_reader, "is not ready when the gather starts"),
    ],
)
def test_look_alike_is_left_with_its_reason(ranks, program, reason):
    for decisions, operators in ranks(3).run(_run, program, {}):
        assert "all_gather_matmul" not in operators
        assert reason in decisions[0].reason


def test_switched_off_the_gather_stays(ranks):
    for (decision,), operators in ranks(3).run(_run, with_bias, {"passes": {"all_gather_matmul": False}}):
        assert decision.outcome != "fused"
        assert GATHERS & set(operators)


def _share_memory():
    def program(x, w):
        stacked = gather(x)
        copy = stacked.clone()
        return copy @ w, stacked, copy

    with observed() as compiled:
        _, stacked, copy = compile_program(program)(randn(2, 4, 8), randn(8, 8))
    return compiled.outcomes, torch.equal(stacked, copy), stacked.data_ptr() == copy.data_ptr()


def test_results_that_had_their_own_memory_keep_it(ranks):
    assert ranks(3).run(_share_memory) == [(["fused"], True, False)] * 3


def _changing_sizes():
    def program(x, w):
        stacked = wait(start_gather(x))
        return torch.cat(stacked.split(x.shape[0]), 1) @ w, stacked

    with observed() as compiled:
        function = compile_program(program, dynamic=True)
        for batch, length in [(2, 5), (4, 7), (6, 2)]:
            inputs = randn(batch, length, 8), randn(8, 9)
            assert_equal(function(*inputs), program(*inputs))
    return compiled.outcomes


def test_symbolic_sizes_fuse_and_compile_once(ranks):
    assert ranks(3).run(_changing_sizes) == [["fused"]] * 3


def _equal_symbolic_sizes():
    def program(x, w):
        whole = gather(x, 2)
        return whole.half().sin(), whole @ w

    return check(program, randn(2, 2, 4), randn(12, 5), dynamic=True).outcomes


def test_a_kept_tensor_may_have_two_equal_symbolic_sizes(ranks):
    assert ranks(3).run(_equal_symbolic_sizes) == [["fused"]] * 3


def _graph_after(program, mode, **passes):
    module = make_fx(program, tracing_mode=mode)(torch.ones(4, 6), torch.ones(5, 6))
    Pipeline(Options(passes, verify=True), discover())(module.graph)
    return [node.target.__name__.split(".")[0] for node in module.graph.nodes if node.op == "call_function"]


@pytest.mark.usefixtures("fake_group")
def test_weight_whose_size_is_read_early_is_still_read_after_its_wait():
    def program(x, w):
        weight = gather(w).view(-1, x.shape[1])
        x = x * torch.ops.aten.sym_size.int(weight, 0)
        return gather(x) @ weight.T

    operators = _graph_after(program, "symbolic")
    assert operators.index("sym_size") < operators.index("wait_tensor") < operators.index("all_gather_matmul")


@pytest.mark.usefixtures("fake_group")
def test_weight_never_overtakes_a_wait_that_it_follows_only_by_position():
    def program(x, w):
        weight, whole = c10d.broadcast(w, 0, world()), gather(x)
        wait(weight)
        return whole @ weight.T

    assert "all_gather_matmul" not in _graph_after(program, "fake", wait_insertion=False)


def in_a_branch(x, w):
    return torch.cond(w.abs().sum() > 0, lambda x, w: gather(x) @ w, lambda x, w: gather(x.sin()) @ w, (x, w))


def test_branches_of_a_cond_are_fused(ranks):
    for decisions, _ in ranks(3).run(_run, in_a_branch, {}):
        assert [decision.outcome for decision in decisions] == ["fused"] * 2
