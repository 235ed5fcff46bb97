"""Whatever lies between a collective and its matmul, the result is eager's, fused or not."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chains import apply, chains, divisors
from tests.support.programs import check, gather, randn, scatter

RANKS = 2
shapes = st.lists(st.sampled_from([1, 2, 3, 4]), min_size=2, max_size=3)


def _gather(shape, steps, k, peek):
    def program(x, w):
        middle = apply(steps[:peek], gather(x))
        product = apply(steps[peek:], middle).reshape(-1, k) @ w
        return (product, middle) if peek <= len(steps) else product

    return check(program, randn(*shape), randn(k, 3)).outcomes == ["fused"]


def _scatter(shape, steps):
    def program(x, w):
        return scatter(apply(steps, x @ w).reshape(RANKS, -1))

    return check(program, randn(*shape[:-1], 5), randn(5, shape[-1])).outcomes == ["fused"]


@pytest.mark.slow
def test_gather(ranks):
    fused = []

    @settings(max_examples=60)
    @given(st.data(), shapes, st.booleans(), st.integers(0, 5))
    def run(data, shape, keep_all, peek):
        whole = (RANKS * shape[0], *shape[1:])
        steps = data.draw(chains(whole, keep_all, longest=4))
        k = data.draw(divisors(math.gcd(apply(steps, torch.empty(whole)).numel(), 12)))
        first, second = ranks(RANKS).run(_gather, shape, steps, k, peek)
        assert first == second
        fused.append(first)

    run()
    assert 0.25 < sum(fused) / len(fused) < 1


@pytest.mark.slow
def test_scatter(ranks):
    fused = []

    @settings(max_examples=30)
    @given(st.data(), shapes, st.booleans())
    def run(data, shape, keep_all):
        whole = (shape[0], RANKS * shape[1], *shape[2:], 2)
        steps = data.draw(
            chains(whole, keep_all, longest=4).filter(lambda s: apply(s, torch.empty(whole)).numel() % 2 == 0)
        )
        first, second = ranks(RANKS).run(_scatter, whole, steps)
        assert first == second
        fused.append(first)

    run()
    assert 0.25 < sum(fused) / len(fused) < 1
