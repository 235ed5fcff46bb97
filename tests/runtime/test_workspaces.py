import gc
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.ops.test_operators import TIDY, run_gather, run_scatter
from tests.support.groups import logged_warnings, new_group
from tests.support.operators import gather_matmul, matmul_scatter, settings
from tests.support.programs import calls_of, compile_program, randn
from tests.support.ranks import device
from tpbackend.runtime import groups, shared_memory
from tpbackend.runtime.faults import UnavailableError
from tpbackend.runtime.workspace import Memory

KERNELS = [("cpu", "aten"), ("cpu", "triton"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]


def _mapped():
    """The shared-memory workspaces that this process maps."""
    gc.collect()
    return [
        line
        for line in Path("/proc/self/maps").read_text().splitlines()
        if " /dev/shm/" in line and "/sem." not in line
    ]


def _slot_bytes(group):
    return groups.state_of(group, device()).workspaces[-1].slot_bytes


def _grow(kernels):
    group, sizes = dist.new_group(), []
    for inner in (4, 300, 4):
        run_gather((1, inner, 1024, (8,)), torch.float32, kernels, group=group)
        sizes.append(_slot_bytes(group) >> 20)
    return sizes


@pytest.mark.parametrize(("where", "kernels"), KERNELS)
def test_workspace_grows_on_demand_and_never_shrinks(ranks, where, kernels):
    assert ranks(2, where).run(_grow, kernels) == [[1, 2, 2]] * 2


def _life_cycle():
    def program(x, group):
        dist.all_reduce(product := x @ x, group=group)
        return product

    before, group, step = _mapped(), dist.new_group(), compile_program(program)
    step(randn(8, 8), group)
    dist.barrier()
    new = [line for line in _mapped() if line not in before]
    dist.destroy_process_group(group)  # which both this frame and the compiled code still hold
    return len(new), all(line.endswith("(deleted)") for line in new), _mapped() == before


def test_shared_memory_is_unlinked_at_once_and_unmapped_when_its_group_is_destroyed(ranks):
    assert ranks(2).run(_life_cycle) == [(2, True, True)] * 2


def _fall_back(trouble, kernels):
    def lose_writes(meeting, size, where):
        memory = provide(meeting, size, where)
        return Memory([memory.buffers[0], memory.buffers[1].clone()]) if rank == 0 else memory

    group, rank, provide = dist.new_group(), dist.get_rank(), shared_memory.provide
    effect = OSError(28, "No space left on device") if rank else os.posix_fallocate
    patch = {
        "full": mock.patch.object(os, "posix_fallocate", side_effect=effect),
        "other host": mock.patch("tpbackend.runtime.peers._host", return_value=[rank]),
        "lost writes": mock.patch.object(shared_memory, "provide", lose_writes),
    }[trouble]
    with patch, logged_warnings() as warnings:
        calls = calls_of(lambda: [run_gather(TIDY, torch.float32, kernels, group=group) for _ in range(2)])
    return calls["_c10d_functional::all_gather_into_tensor"], warnings


@pytest.mark.parametrize(
    ("trouble", "kernels", "reason"),
    [
        ("full", "aten", "rank 1 cannot reserve"),
        ("other host", "triton", "another host"),
        ("lost writes", "triton", "rank 1 does not receive what rank 0 writes to it"),
    ],
)
def test_group_that_cannot_share_memory_runs_plain_collectives_and_says_so_once(ranks, trouble, kernels, reason):
    for plain_calls, (warning,) in ranks(2).run(_fall_back, trouble, kernels):
        assert plain_calls == 2
        assert reason in warning


def _steady_state(same_host):
    """What two more steps ask of the store, and how many plain collectives each has."""
    store, x, w = mock.Mock(), randn(6, 8), randn(8, 8)
    with mock.patch("tpbackend.runtime.peers._host", return_value=[same_host or dist.get_rank()]):
        group = new_group()
        step = compile_program(
            lambda: (group.reduce(x @ w) + group.reduce(x.sin() @ w), group.reduce(x) + group.reduce(-x))
        )
        step()
    with (
        mock.patch.object(group.state.peers, "_store", store),
        mock.patch("tpbackend.runtime.compile_options.store_of", store),
    ):
        return [calls_of(step)["_c10d_functional::wait_tensor"] for _ in range(2)], store.mock_calls


@pytest.mark.parametrize(("same_host", "plain"), [(True, 1), (False, 4)])
def test_steps_after_the_first_leave_the_store_alone(ranks, same_host, plain):
    assert ranks(2).run(_steady_state, same_host) == [([plain] * 2, [])] * 2


def _plain():
    with mock.patch.object(groups.GroupState, "workspace", side_effect=UnavailableError("a test")):
        calls = calls_of(lambda: run_scatter((2, 3, 8, (4, 5)), torch.float32, "aten", reduction="avg"))
    return calls["_c10d_functional::reduce_scatter_tensor"]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_plain_scatter_gives_the_same_rows(ranks, where):
    assert ranks(3, where).run(_plain) == [1] * 3


def _first_use_under_inference_mode(kernels):
    group = dist.new_group()
    with torch.inference_mode():
        first = run_gather(TIDY, torch.float32, kernels, group=group)
    return all(map(torch.equal, first, run_gather(TIDY, torch.float32, kernels, group=group)))


@pytest.mark.parametrize(("where", "kernels"), KERNELS)
def test_workspace_made_under_inference_mode_serves_training(ranks, where, kernels):
    assert all(ranks(2, where).run(_first_use_under_inference_mode, kernels))


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_on_the_fake_group_a_rank_plays_its_peers(fake_group, kernels):
    fake_group(1, 3)
    x, w = randn(2, 9, 8), randn(8, 4)
    product, whole = gather_matmul(x, [w], True, settings(kernels, 5.0))
    assert torch.equal(whole, x.repeat(1, 3, 1).view(-1, 8))
    torch.testing.assert_close(product, whole @ w)
    torch.testing.assert_close(matmul_scatter([x], [w], "sum", settings(kernels, 5.0)), 3 * x[:, 3:6] @ w)


def test_group_of_nine_falls_back(fake_group, caplog):
    fake_group(0, 9)
    calls = calls_of(lambda: gather_matmul(randn(1, 2, 8), [randn(8, 4)], False, settings("auto", 5.0)))
    assert calls["_c10d_functional::all_gather_into_tensor"] == 1
    assert "it has 9 ranks" in caplog.text


@pytest.mark.parametrize(("limit", "reason"), [("MAX_SLOT_BYTES", "bytes, and a"), ("MAX_LENGTH", "rows or columns")])
def test_call_beyond_a_limit_falls_back_at_once(fake_group, caplog, limit, reason):
    def plain_calls(rows):
        calls = calls_of(lambda: gather_matmul(randn(1, rows, 4), [randn(4, 4)], False, settings("triton", 5.0)))
        return calls["_c10d_functional::all_gather_into_tensor"]

    with mock.patch.object(groups, limit, 64):
        assert [plain_calls(rows) for rows in (22, 22, 2)] == [1, 1, 0]
    assert caplog.text.count(reason) == 1
