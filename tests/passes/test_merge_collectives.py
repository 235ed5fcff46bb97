import pytest
import torch
import torch.distributed as dist

from tests.support.programs import c10d, check, randn, reduce, scatter, wait


def three_reductions(x, y):
    return reduce(x) + reduce(y) + reduce(x * y)


def with_other_terms_between(x, y):
    return (x.sin() + reduce(x)) + (reduce(y) + y.cos())


def scatters(x, y):
    return scatter(x, 1, "avg") + scatter(y, 1, "avg")


def moved_alike(x, y):
    return reduce(x).T[1:].reshape(-1) + reduce(y).T[1:].reshape(-1)


def widened(x, y):
    return reduce(x.round().bfloat16()).float() + reduce(y.round().bfloat16()).float()


def reduced_in_place(x, y):
    x, y = x.sin(), y.cos()
    dist.all_reduce(x)
    dist.all_reduce(y)
    return x + y


def other_term_has_other_strides(x, y):
    return (reduce(x) + (y.T + reduce(y))).view(-1)


def _run(program, options):
    compiled = check(program, randn(6, 6), randn(6, 6), **options)
    return len(compiled.plain_collectives), sum("merged into" in made.reason for made in compiled.decisions)


@pytest.mark.parametrize(
    ("program", "merged"),
    [
        (three_reductions, 2),
        (with_other_terms_between, 1),
        (scatters, 1),
        (moved_alike, 1),
        (widened, 1),
        (reduced_in_place, 1),
        (other_term_has_other_strides, 1),
    ],
)
def test_a_sum_of_reductions_becomes_one(ranks, program, merged):
    assert ranks(3).run(_run, program, {}) == [(1, merged)] * 3


def moved_differently(x, y):
    return reduce(x) + reduce(y).T


def sliced_differently(x, y):
    return reduce(x)[1:] + reduce(y)[:-1]


def sum_and_average(x, y):
    return reduce(x) + reduce(y, "avg")


def maxima(x, y):
    return reduce(x, "max") + reduce(y, "max")


def difference(x, y):
    return torch.add(reduce(x), reduce(y), alpha=-1)


def term_also_returned(x, y):
    first = reduce(x)
    return first + reduce(y), first


def inner_sum_also_returned(x, y):
    inner = reduce(x) + y
    return inner + reduce(y), inner


def broadcast_term(x, y):
    return reduce(x) + reduce(y[0])


def widened_before_an_overflow(x, y):
    large = 50000.0 if dist.get_rank() == 0 else 0.0
    return reduce((x + large).half()).float() + reduce((y + large).half()).float()


def copied_as_another_dtype(x, y):
    return x.half().copy_(reduce(x)) + y.half().copy_(reduce(y))


def narrowed(x, y):
    return reduce(x).half() + reduce(y).half()


@pytest.mark.parametrize(
    "program",
    [
        *(moved_differently, sliced_differently, sum_and_average, maxima, difference),
        *(term_also_returned, inner_sum_also_returned, broadcast_term, narrowed),
        *(widened_before_an_overflow, copied_as_another_dtype),
    ],
)
def test_look_alikes_stay_apart(ranks, program):
    assert ranks(3).run(_run, program, {}) == [(2, 0)] * 3


def _two_groups():
    names = [dist.group.WORLD.group_name, dist.new_subgroups(1)[0].group_name]
    return _run(lambda x, y: wait(c10d.all_reduce(x, "sum", names[0])) + wait(c10d.all_reduce(y, "sum", names[1])), {})


def test_two_groups_stay_apart(ranks):
    assert ranks(3).run(_two_groups) == [(2, 0)] * 3


def test_switched_off_each_stays(ranks):
    assert ranks(3).run(_run, three_reductions, {"passes": {"merge_collectives": False}}) == [(3, 0)] * 3


def _gradients():
    def program(x, w):
        return scatter(x @ w, 1) + scatter(x.sin() @ w, 1), reduce(x @ w.T) + reduce(x.cos() @ w) + reduce(x.exp() @ w)

    compiled = check(program, randn(2, 6, 8), randn(8, 8))
    return compiled.outcomes, [name for name in compiled.operators if name.startswith("matmul")], compiled.matmuls


def test_merged_products_fuse_as_one_operator(ranks):
    assert ranks(3).run(_gradients) == [(["fused"] * 5, ["matmul_reduce_scatter", "matmul_all_reduce"], [])] * 3
