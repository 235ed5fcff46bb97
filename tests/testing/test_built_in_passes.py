"""Our own passes, under the kit."""

import os
import random
import time
from collections import Counter

import pytest
import torch

from tests.support.plugins import BUILT_IN
from tpbackend.testing import Program, check_pass, programs
from tpbackend.testing.collectives import gather, reduce

COUNT, SEED = map(int, os.environ.get("KIT_PROGRAMS", "80,0").split(","))

# About half of what each rewrites. The margin is for other versions of Hypothesis, which draw other programs.
FLOORS = {"wait_insertion": 0.3, "all_gather_matmul": 0.1, "overlap_scheduling": 0.2, "collective_inplacing": 0.25}
LEAST = 0.05
# No drawn program has an empty shard or calls async-TP, and by default few have an all-to-all.
DRAWN_FOR = [name for name in BUILT_IN if name not in ("fill_empty_pads", "replace_async_tp", "all_to_all")]


@pytest.mark.versions
def test_all_passes_together():
    assert check_pass(BUILT_IN, examples=20).rewritten > 10


@pytest.mark.slow
def test_each_pass_rewrites_a_fair_share():
    summary = check_pass(BUILT_IN, examples=150, seed=1)
    assert summary.programs == 150
    for name in DRAWN_FOR:
        assert summary.by_pass[name] >= FLOORS.get(name, LEAST) * summary.programs, str(summary)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", DRAWN_FOR)
def test_pass_alone(name):
    start = time.process_time()
    summary = check_pass(name, examples=1000)
    print(f"{summary}, {summary.programs / (time.process_time() - start):.0f} a second")
    assert summary.rewritten >= FLOORS.get(name, LEAST) * summary.programs


def _rounds(dice):
    """Each has its own passes and kind of program. Symbolic sizes are ten times slower."""
    left = COUNT
    while left:
        passes = [name for name in BUILT_IN if dice.random() < 0.7] or list(BUILT_IN)
        ranks = dice.choice([{}] * 8 + [{"ranks": (4,)}, {"ranks": (5, 6, 8)}])
        dynamic = dice.random() < 0.1
        options = dice.choice([{}, {"kernels": "triton"}, {"kernels": "triton", "fuse": "auto"}])
        examples = min(left, 8 if dynamic else 40)
        yield passes, {**ranks, "gradients": dice.random() < 0.3}, dynamic, options, examples
        left -= examples


@pytest.mark.slow
def test_random_subsets_of_the_passes():
    dice, tally, failures = random.Random(SEED), Counter(), []
    for passes, kind, dynamic, options, examples in _rounds(dice):
        try:
            summary = check_pass(
                passes, programs(**kind), examples=examples, seed=dice.getrandbits(32), dynamic=dynamic, options=options
            )
        except AssertionError as error:
            failures.append(f"{dynamic=}, {options=}, {error}")
            print(failures[-1], flush=True)
            continue
        tally.update(summary.by_pass, programs=summary.programs, rewritten=summary.rewritten)
        tally.update(gradients=summary.programs * kind["gradients"], dynamic=summary.programs * dynamic)
        print(dict(tally), flush=True)
    assert not failures, "\n\n".join(failures)
    assert tally["rewritten"] > COUNT / 3


@pytest.mark.slow
def test_view_that_stands_in_for_sizes_is_not_copied_again():
    def inputs():
        return [torch.randn(2, 3, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True)]

    program = Program(lambda x, w: gather(x) @ w, inputs)
    assert check_pass("wait_insertion", program, dynamic=True, options={"codegen": "inductor"}).rewritten == 1


def test_merged_sum_keeps_the_strides_that_a_view_relies_on():
    def function(a, b, c, d):
        return (reduce(a) + reduce(b).T + reduce(c) + reduce(d)).view(-1)

    program = Program(function, lambda: [torch.randn(3, 3) for _ in range(4)])
    assert check_pass("merge_collectives", program).rewritten == 1
