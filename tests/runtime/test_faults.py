"""Every wait is bounded, and its error names the call and the rank."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.operators import gather_matmul, matmul_scatter
from tests.support.programs import randn
from tpbackend.runtime.faults import PeerError


def _call(operator, group, kernels, rows=6, timeout_s=0.5):
    settings = (kernels, timeout_s, group.size(), group.group_name)
    if operator == "all_gather_matmul":
        return gather_matmul(randn(1, rows, 8), [randn(8, 8)], False, *settings)
    return matmul_scatter([randn(1, rows, 8)], [randn(8, 8)], "sum", *settings)


def _error(*arguments, **keywords):
    with pytest.raises(PeerError) as caught:
        _call(*arguments, **keywords)
    return str(caught.value)


def _one_stays_away(operator, kernels, warm):
    group = dist.new_group()
    if warm:
        _call(operator, group, kernels, timeout_s=60.0)
    dist.barrier()
    return group.group_name, None if dist.get_rank() == 1 else _error(operator, group, kernels)


@pytest.mark.parametrize("operator", ["all_gather_matmul", "matmul_reduce_scatter"])
@pytest.mark.parametrize(
    ("kernels", "warm", "cause"),
    [
        ("aten", True, "did not make the call"),
        ("triton", True, "did not make the call"),
        ("aten", False, "did not join"),
    ],
)
def test_missing_rank_is_named(ranks, operator, kernels, warm, cause):
    for group, message in ranks(3).run(_one_stays_away, operator, kernels, warm)[::2]:
        assert message.startswith(operator)
        assert f"group '{group}'" in message
        assert f": rank 1 {cause}" in message


def _disagree(operator, kernels, warm):
    group = dist.new_group()
    if warm:
        _call(operator, group, kernels, timeout_s=60.0)
    message = _error(operator, group, kernels, rows=6 + 2 * dist.get_rank(), timeout_s=60.0)
    return message, warm and _error(operator, group, kernels)


@pytest.mark.parametrize("operator", ["all_gather_matmul", "matmul_reduce_scatter"])
@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_ranks_that_disagree_on_a_shape_fail_and_stay_failed(ranks, operator, kernels):
    for rank, (message, later) in enumerate(ranks(2).run(_disagree, operator, kernels, True)):
        assert f"rank {1 - rank} made a different call" in message
        assert f"rank {1 - rank} is in {operator}" in message
        assert later.endswith(f"since one broke off: {message}")


def test_disagreement_at_first_use_shows_both_calls(ranks):
    for message, _ in ranks(2).run(_disagree, "all_gather_matmul", "aten", False):
        assert "[1, 6, 8]" in message
        assert "[1, 8, 8]" in message


def _differ_in(what):
    group, other = dist.new_group(), dist.get_rank() == 1
    if what == "kernels":
        return _error("all_gather_matmul", group, "triton" if other else "aten", timeout_s=60.0)
    _call("all_gather_matmul", group, "aten", timeout_s=60.0)
    with mock.patch(f"{__name__}.randn", partial(randn, dtype=torch.float16 if other else torch.bfloat16)):
        return _error("all_gather_matmul", group, "aten", timeout_s=60.0)


@pytest.mark.parametrize(("what", "words"), [("dtype", (".float16", ".bfloat16")), ("kernels", ("Host", "Kernel"))])
def test_other_differences_are_named(ranks, what, words):
    for message in ranks(2).run(_differ_in, what):
        assert all(word in message for word in words)


def _grow_alone(kernels):
    group = dist.new_group()
    _call("all_gather_matmul", group, kernels, timeout_s=60.0)
    return _error("all_gather_matmul", group, kernels, rows=40000 if dist.get_rank() else 6, timeout_s=1000.0)


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_rank_that_alone_needs_a_larger_workspace_is_found_at_once(ranks, kernels):
    small, large = ranks(2).run(_grow_alone, kernels, timeout=100)
    assert "rank 1 is in all_gather_matmul of [1, 40000, 8]" in small
    assert "rank 0 is in all_gather_matmul of [1, 6, 8]" in large
