"""The kit bites, and shows a small program when it does."""

import re

import pytest
from hypothesis import Phase, find, settings

from tests.testing.faulty_passes import FAULTS
from tpbackend.testing import check_pass, programs

SEEDS = [0, pytest.param(1, marks=pytest.mark.slow)]
SEEDS += [pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 20)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_default_budget_finds_the_fault(fault, seed):
    with pytest.raises(AssertionError) as failure:
        check_pass(fault, seed=seed, shrink=False)
    assert re.search(fault.complaint, str(failure.value).splitlines()[0])


@pytest.mark.parametrize("name", ["sum_for_avg", pytest.param("bias_added_after_the_sum", marks=pytest.mark.slow)])
def test_failure_shows_a_few_lines_that_fail_again(name):
    with pytest.raises(AssertionError) as failure:
        check_pass(FAULTS[name])
    source = re.search(r"^import torch$.*?^program = .*?$", str(failure.value), re.DOTALL | re.MULTILINE)[0]
    assert source.count("\n    ") <= 5
    exec(source, names := {})
    with pytest.raises(AssertionError, match=FAULTS[name].complaint):
        check_pass(FAULTS[name], names["program"])


def test_strategy_shrinks_in_anyones_hands():
    quickly = settings(phases=[Phase.generate, Phase.shrink])
    smallest = find(programs(), lambda program: "scatter(" in repr(program), settings=quickly)
    assert smallest.ranks == 2
    assert repr(smallest).count("\n    ") <= 3
