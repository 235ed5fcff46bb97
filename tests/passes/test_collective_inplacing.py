import re

import pytest
import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code

from tests.support.programs import (
    assert_equal,
    c10d,
    check,
    compile_program,
    gather,
    observed,
    randn,
    start_gather,
    wait,
    world,
)

UNFUSED = {"all_gather_matmul": False, "matmul_all_reduce": False}


def reduce(x):
    return wait(c10d.all_reduce(x, "sum", world()))


def reduce_all(*tensors):
    return [wait(x) for x in c10d.all_reduce_coalesced(list(tensors), "sum", world())]


def broadcast(x):
    return wait(c10d.broadcast(x, 1, world()))


def reduces_an_intermediate(x):
    return reduce(x + 1)


def reduces_a_view_of_one(x):
    return reduce((x @ x).view(-1))


def reduces_twice(x):
    return reduce(reduce(x + 1))


def reduces_together(x):
    return reduce_all(x + 1, (x * 2).view(-1))


def broadcasts(x):
    return broadcast((x + 1).view(-1))


def gathers(x):
    return gather(x)


def _run(program, options):
    compiled = check(program, randn(4, 4), **{"passes": UNFUSED, **options})
    return compiled.decisions, compiled.operators


@pytest.mark.parametrize("codegen", ["eager", pytest.param("inductor", marks=pytest.mark.versions)])
@pytest.mark.parametrize(
    ("program", "operator"),
    [
        (reduces_an_intermediate, "all_reduce_"),
        (reduces_a_view_of_one, "all_reduce_"),
        (reduces_twice, "all_reduce_"),
        (reduces_together, "all_reduce_coalesced_"),
        (broadcasts, "broadcast_"),
        (gathers, "all_gather_into_tensor_out"),
    ],
)
def test_runs_in_place(ranks, program, operator, codegen):
    for decisions, operators in ranks(2).run(_run, program, {"codegen": codegen}):
        assert [decision.outcome for decision in decisions] == ["in place"] * operators.count(operator) != []


@pytest.mark.parametrize(("program", "operator"), [(broadcasts, "broadcast"), (gathers, "all_gather_into_tensor")])
def test_switched_off_collectives_stay_functional(ranks, program, operator):
    for _, operators in ranks(2).run(_run, program, {"passes": {"collective_inplacing": False}}):
        assert operator in operators


def on_an_input(x):
    return reduce(x)


def on_a_view_of_an_input(x):
    return broadcast(x.view(-1))


def read_later(x):
    y = x + 1
    return reduce(y) + y


def read_through_a_view(x):
    y = x + 1
    row = y[0]
    return broadcast(y.view(-1))[:4] + row


def base_returned(x):
    y = x + 1
    return reduce(y.view(-1)), y


def still_being_gathered(x):
    y = x + 1
    whole = start_gather(y)
    return reduce(y), wait(whole)


def half_of_a_split(x):
    first, second = (x + 1).chunk(2)
    return reduce(first), second.sin()


def expanded(x):
    return reduce(x.sum(0).expand(4, 4))


def same_tensor_twice(x):
    y = x + 1
    return reduce_all(y, y)


def overlapping_views(x):
    y = x + 1
    return reduce_all(y[:3], y[1:])


def one_of_two_is_an_input(x):
    return reduce_all(x + 1, x)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (on_an_input, "is an input"),
        (on_a_view_of_an_input, "is an input"),
        (read_later, "is also read elsewhere"),
        (read_through_a_view, "is also read elsewhere"),
        (base_returned, "is returned"),
        (still_being_gathered, "is also read elsewhere"),
        (half_of_a_split, "is also read elsewhere"),
        (expanded, "is not contiguous"),
        (same_tensor_twice, "the same tensor twice"),
        (overlapping_views, "is also read elsewhere"),
        (one_of_two_is_an_input, "is an input"),
    ],
)
def test_never_overwrites_what_is_still_needed(ranks, program, reason):
    for decisions, operators in ranks(2).run(_run, program, {}):
        assert not {"all_reduce_", "all_reduce_coalesced_", "broadcast_"} & set(operators)
        assert reason in decisions[-1].reason


def _around_cats(options):
    def program(x, w):
        results = []
        for scale, collective in enumerate((broadcast, reduce, lambda y: reduce_all(y)[0]), 2):
            shared = (x * scale).sum(0)
            results.append(shared - collective(torch.cat([shared, w.sum(0)]))[:8])
            results.append(torch.cat([collective((x * scale).view(16, 4, 8).sum(0)), w[:4]], 1))
        return results

    return check(program, randn(64, 8), randn(64, 8), codegen="inductor", **options).outcomes


@pytest.mark.versions
def test_never_overwrites_an_operand_that_inductor_keeps_inside_a_cat(ranks):
    assert ranks(2).run(_around_cats, {}) == [["left", "in place"] * 3] * 2
    assert ranks(2).run(_around_cats, {"passes": {"collective_inplacing": False}}) == [["left"] * 6] * 2


def _train(codegen):
    torch.manual_seed(dist.get_rank())
    weight = torch.nn.Parameter(randn(4, 4))

    def program():
        saved = (weight @ weight).exp()
        return saved.sum() + (reduce(saved.detach()) + broadcast(weight.detach())).sum()

    before, expected = weight.detach().clone(), torch.autograd.grad(program(), weight)
    with observed() as compiled:
        assert_equal(torch.autograd.grad(compile_program(program, codegen=codegen)(), weight), expected)
    assert torch.equal(weight, before)
    return compiled.outcomes


@pytest.mark.parametrize("codegen", ["eager", "inductor"])
def test_never_overwrites_a_parameter_or_a_saved_tensor(ranks, codegen):
    assert ranks(2).run(_train, codegen) == [["left", "left"]] * 2


def test_stands_down_for_inductors_bucketing(ranks):
    options = {"codegen": "inductor", "bucket_all_gathers_fx": "all"}
    for (decision,), _ in ranks(2).run(_run, gathers, options):
        assert decision.outcome == "left"
        assert "bucket_all_gathers_fx" in decision.reason


def _generated(program):
    """The lines that Inductor's code runs."""
    x = randn(4, 4)
    with observed():
        actual, (code,) = run_and_get_code(compile_program(program, codegen="inductor", passes=UNFUSED), x)
    assert_equal(actual, program(x))
    body = code[code.index("def call(") : code.index("runner = ")]
    return "\n".join(line for line in body.splitlines() if not line.strip().startswith(("#", "assert")))


def returns_a_broadcast(x):
    return broadcast(x @ x)


def returns_a_gather(x):
    return gather(x @ x)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("program", "buffers"), [(reduces_a_view_of_one, 1), (returns_a_broadcast, 1), (returns_a_gather, 2)]
)
def test_returning_a_result_costs_no_copy(ranks, program, buffers):
    for code in ranks(2).run(_generated, program):
        assert code.count("empty_strided") == buffers, code
        assert "cpp_fused" not in code, code


def reuses_after_a_reduction(x):
    first = reduce(x @ x) @ x
    return first, first @ x


def reuses_a_gathered_buffer(x):
    whole = gather(x)
    return gather(whole.T @ whole).sum(0)


@pytest.mark.versions
@pytest.mark.parametrize("program", [reuses_after_a_reduction, reuses_a_gathered_buffer])
def test_inductor_reuses_the_buffer_afterwards(ranks, program):
    for code in ranks(2).run(_generated, program):
        buffer = re.search(r"all_reduce_\.default\((buf\d+)|_out\.default\(.*out=(buf\d+)", code)
        assert re.search(rf"del {buffer[1] or buffer[2]} +# reuse", code[buffer.end() :]), code


def allocates_while_gathering(x):
    whole = start_gather(x @ x)
    other = x @ x.T
    return other @ other, wait(whole)


@pytest.mark.versions
def test_inductor_keeps_the_input_of_a_gather_until_its_wait(ranks):
    for code in ranks(2).run(_generated, allocates_while_gathering):
        sent = re.search(r"all_gather_into_tensor_out\.default\((buf\d+)", code)
        assert f"del {sent[1]}" not in code[: code.index("wait_tensor")], code
