"""Real ranks say what went wrong on which of them."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import Ranks


def _sum_of_ranks(offset):
    dist.all_reduce(total := torch.tensor(dist.get_rank() + offset))
    return dist.get_rank(), total.item()


def _raise():
    raise KeyError("not here")


def _die():
    os._exit(7)


def _sleep():
    time.sleep(1000)


def _cannot_prepare(rank):
    _raise()


def _on_rank_one(trouble):
    if dist.get_rank() == 1:
        trouble()


@pytest.mark.parametrize(
    ("trouble", "timeout", "message"),
    [
        (_raise, 400, r"(?s)rank 1 failed:\nTraceback.*in _raise.*KeyError: 'not here'"),
        (_die, 400, "rank 1 died with exit code 7"),
        (_sleep, 1, r"(?s)hang.*rank 1: .*in _sleep"),
    ],
)
def test_trouble_comes_back_with_its_rank(trouble, timeout, message):
    with Ranks(2) as ranks:
        assert ranks.run(_sum_of_ranks, 10) == [(0, 21), (1, 21)]
        with pytest.raises(AssertionError, match=message):
            ranks.run(_on_rank_one, trouble, timeout=timeout)
        with pytest.raises(RuntimeError, match="closed"):
            ranks.run(_sum_of_ranks, 10)


def test_failure_to_start_comes_back():
    with (
        Ranks(1, prepare=_cannot_prepare) as ranks,
        pytest.raises(AssertionError, match=r"(?s)rank 0 failed.*in _cannot_prepare"),
    ):
        ranks.run(_sum_of_ranks, 0)


def test_local_function_is_refused_and_the_ranks_go_on(ranks):
    with pytest.raises(TypeError, match="top level of a module"):
        ranks(2).run(lambda: None)
    assert ranks(2).run(_sum_of_ranks, 0) == [(0, 1), (1, 1)]
