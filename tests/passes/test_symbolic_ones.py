"""A symbolic size such as `rows // ranks` may be 1 in the call that compiles, which a plain symbol never is."""

import pytest

from tests.support.programs import assert_equal, compile_program, gather, observed, randn, scatter


def scattered(x, w):
    return scatter(x @ w)


def scattered_then_gathered(x, w):
    return gather(scatter(x @ w)) @ w.T


def _one_row_then_more(program):
    compiled = compile_program(program, dynamic=True)
    with observed() as seen:
        for rows in (3, 6):
            x, w = randn(rows, 4), randn(4, 5)
            assert_equal(compiled(x, w), program(x, w))
    return set(seen.outcomes)


@pytest.mark.parametrize("program", [scattered, scattered_then_gathered])
def test_one_row_for_each_rank_keeps_its_shape(ranks, program):
    assert ranks(3).run(_one_row_then_more, program) == [{"fused"}] * 3
