"""Run these with pytest, once the plugin and `tpbackend[testing]` are installed."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tpbackend.testing import Program, check_pass
from tpbackend.testing.collectives import gather, pairs, wait


def inputs():
    return [torch.randn(2, 4, 8), torch.randn(8, 8)]


def projections(x, w):
    return gather(x, 1) @ w, gather(x, 1) @ w.T, gather(x, 1) @ w.sin()


def both_returned(x, w):
    return gather(x), gather(x)


def first_overwritten(x, w):
    return gather(x).mul_(2), gather(x)


def still_in_flight(x, w):
    first, second = gather(x, wait=False), gather(x, wait=False)
    return wait(second).sin(), wait(first).cos()


def padded_on_one_rank(x, w):
    def shard():
        return F.pad(short, (0, 0, 0, 1)) if dist.get_rank() == 1 else x

    short = x[:, :3]
    return gather(shard(), 1) @ w, gather(shard(), 1) @ w.T


def input_overwritten(x, w):
    return gather(x), gather(x.mul_(2))


def other_order(x, w):
    return gather(w), gather(w.T)


def other_padding(x, w):
    return gather(F.pad(x, (0, 1))), gather(F.pad(x, (1, 0)))


def other_group(x, w):
    return gather(x), gather(x, group=pairs())


@pytest.mark.parametrize(
    "function", [projections, both_returned, first_overwritten, still_in_flight, padded_on_one_rank]
)
def test_repeated_gather_is_shared(function):
    assert check_pass("share_gathers", Program(function, inputs, ranks=3)).rewritten == 1


@pytest.mark.parametrize("function", [input_overwritten, other_order, other_padding, other_group])
def test_gathers_that_differ_are_left(function):
    assert check_pass("share_gathers", Program(function, inputs, ranks=4)).rewritten == 0


def test_it_works_between_the_built_in_passes():
    passes = ["wait_insertion", "share_gathers", "all_gather_matmul", "collective_inplacing"]
    summary = check_pass(passes, Program(projections, inputs), dynamic=True)
    assert summary.by_pass["share_gathers"] == summary.by_pass["all_gather_matmul"] == 1
