"""Every wait is bounded, and its error names the call and the rank."""

import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.groups import leave_it_to_the_kernels
from tests.support.operators import gather_matmul, matmul_scatter, settings
from tests.support.programs import randn
from tpbackend.runtime import faults
from tpbackend.runtime.faults import PeerError


def _call(operator, group, kernels, rows=6, timeout_s=0.5):
    how = settings(kernels, timeout_s, group)
    if operator == "all_gather_matmul":
        return gather_matmul(randn(1, rows, 8), [randn(8, 8)], False, how)
    return matmul_scatter([randn(1, rows, 8)], [randn(8, 8)], "sum", how)


def _error(*arguments, **keywords):
    with pytest.raises(PeerError) as caught:
        _call(*arguments, **keywords)
    return str(caught.value)


def _group(operator, kernels, past):
    """A new group that has a `past`: none, a call, or a call and a capture."""
    group = dist.new_group()
    if past != "none":
        _call(operator, group, kernels, timeout_s=60.0)
    dist.barrier()
    if past == "capture":
        leave_it_to_the_kernels(group)
    return group


def _one_stays_away(operator, kernels, past):
    group = _group(operator, kernels, past)
    return group.group_name, None if dist.get_rank() == 1 else _error(operator, group, kernels)


@pytest.mark.parametrize("operator", ["all_gather_matmul", "matmul_reduce_scatter"])
@pytest.mark.parametrize(("kernels", "past"), [("aten", "none"), ("aten", "call"), ("triton", "capture")])
def test_missing_rank_is_named(ranks, operator, kernels, past):
    for group, message in ranks(3).run(_one_stays_away, operator, kernels, past)[::2]:
        assert message.startswith(operator)
        assert f"group '{group}'" in message
        assert ": rank 1 did not make the call" in message


def _disagree(operator, kernels, past):
    group = _group(operator, kernels, past)
    message = _error(operator, group, kernels, rows=6 + 2 * dist.get_rank(), timeout_s=60.0)
    return message, _error(operator, group, kernels)


@pytest.mark.parametrize("operator", ["all_gather_matmul", "matmul_reduce_scatter"])
@pytest.mark.parametrize(("kernels", "past"), [("aten", "none"), ("aten", "call"), ("triton", "capture")])
def test_ranks_that_disagree_on_a_shape_fail_and_stay_failed(ranks, operator, kernels, past):
    shapes = ("[1, 6, 8]", "[1, 8, 8]") if operator == "all_gather_matmul" else ("[1, 2, 3, 8]", "[1, 2, 4, 8]")
    for rank, (message, later) in enumerate(ranks(2).run(_disagree, operator, kernels, past)):
        assert "made a different call" in message
        assert all(shape in message for shape in (shapes if past != "capture" else [shapes[rank]]))
        assert later.endswith(f"since one broke off: {message}")


def _reduce_other_dtypes():
    group, dtype = _group("matmul_reduce_scatter", "aten", "call"), [torch.float16, torch.bfloat16][dist.get_rank()]
    with mock.patch(f"{__name__}.randn", partial(randn, dtype=dtype)):
        return _error("matmul_reduce_scatter", group, "aten", timeout_s=60.0)


def test_other_dtype_is_named(ranks):
    for message in ranks(2).run(_reduce_other_dtypes):
        assert all(word in message for word in (".float16", ".bfloat16"))


def _grow_alone(kernels):
    group = _group("all_gather_matmul", kernels, "call")
    return _error("all_gather_matmul", group, kernels, rows=40000 if dist.get_rank() else 6, timeout_s=1000.0)


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_rank_that_alone_needs_a_larger_workspace_is_found_at_once(ranks, kernels):
    for message in ranks(2).run(_grow_alone, kernels, timeout=100):
        assert all(f"all_gather_matmul of [1, {rows}, 8]" in message for rows in (6, 40000))


@pytest.mark.parametrize("reported", [True, False])
def test_process_ends_only_if_cuda_never_reports_a_trap(reported, capsys):
    ended = threading.Event()

    def synchronize(device):
        if not reported:
            ended.wait()
        raise RuntimeError("CUDA error")

    with (
        mock.patch.object(faults, "_TRAP_PATIENCE_S", 0.5),
        mock.patch.object(faults.os, "abort", ended.set),
        mock.patch.object(torch.cuda, "synchronize", synchronize),
    ):
        faults._abort_unless_reported(torch.device("cuda", 0))
        assert ended.wait(1 if reported else 60) is not reported
    assert ("so the process ends" in capsys.readouterr().err) is not reported
