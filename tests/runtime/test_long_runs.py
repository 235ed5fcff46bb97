"""What must hold over many calls."""

import gc
import os
import random
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support import exact, jitter
from tests.support.operators import BULK, ENGINE, matmul_reduce, matmul_scatter, settings, without_replays
from tests.support.programs import compile_program, gather, pending_work, randn, reduce, relative_error, scatter, world
from tests.support.ranks import Ranks, device
from tpbackend.runtime import groups
from tpbackend.triton_kernels.device import state
from tpbackend.triton_kernels.fused import replicate
from tpbackend.triton_kernels.launch import tuning
from tpbackend.triton_kernels.transports import packets

PATHS = ["overlapped"] * 4 + ["low latency"] * 3 + ["serial"] * 2
KERNELS = [("cpu", "aten"), ("cpu", "triton"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]


def _mixed_calls(kernels, calls, largest, group=None):
    """All operators and transports, in sizes that every rank draws alike. Returns how many elements were wrong."""
    chance, wrong, signalled = random.Random(0), 0, tuning.signalled
    with (
        jitter.delayed() as nap,
        mock.patch.object(tuning, "signalled", lambda _, *sizes: signalled(dist.get_rank() == 1, *sizes)),
        mock.patch.object(replicate, "takes_two_shots", lambda fast_link, problem: problem.m % 4 == 0),
        mock.patch.object(packets, "takes_two_shots", lambda ranks, size: size % 3 == 0),
    ):
        for seed in range(calls):
            nap()
            sizes = chance.randint(1, largest), 8 * chance.randint(1, largest // 4)
            way = kernels if kernels == "aten" else chance.choice([BULK, BULK, ENGINE])
            wrong += exact.errors(chance.choice(exact.OPERATORS), seed, *sizes, way, group, path=chance.choice(PATHS))
    return int(wrong)


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "calls", "largest"), [("aten", 4_000, 16), ("triton", 30, 8)])
def test_every_result_is_right_when_ranks_are_delayed_at_every_step(ranks, kernels, calls, largest):
    assert ranks(3).run(_mixed_calls, kernels, int(os.environ.get("STRESS_CALLS", calls)), largest) == [0] * 3


@pytest.mark.gpu
def test_every_result_is_right_when_warps_are_delayed_at_every_step():
    with Ranks(2, "cuda") as pool:
        assert pool.run(_mixed_calls, "auto", 10_000, 100) == [0] * 2


def _wrap_around(kernels):
    group = dist.new_group()
    exact.errors("all_gather_matmul", kernels=kernels, group=group).item()
    (workspace,) = groups.state_of(group, device()).workspaces
    dist.barrier()
    epoch = (1 << 63 - state.SIGNATURE_BITS.value) - 2
    workspace.state[state.EPOCH.value] = workspace.mailboxes[:, state.DONE.value] = epoch
    workspace.mailboxes[:, state.READY.value : state.SUMMED.value + 1] = epoch << state.SIGNATURE_BITS.value
    workspace.state.sum().item()
    dist.barrier()
    wrong = sum(exact.errors(name, seed, kernels=kernels, group=group) for seed, name in enumerate(exact.OPERATORS))
    return int(wrong), workspace.mailboxes[group.rank(), state.READY.value].item() < 0


@pytest.mark.parametrize(("where", "kernels"), KERNELS[1:])
def test_announcements_wrap_around(ranks, where, kernels):
    assert ranks(2, where).run(_wrap_around, kernels) == [(0, True)] * 2


def _reduce_random_numbers(kernels):
    x, w, size = randn(48, 64, dtype=torch.bfloat16), randn(64, 40, dtype=torch.bfloat16), dist.get_world_size()
    how, true = settings(kernels), reduce(x.double() @ w.double())
    totals = []
    for two_shots in (False, True, True):
        with mock.patch.object(replicate, "takes_two_shots", return_value=two_shots), without_replays():
            totals.append(matmul_reduce(x, w, "sum", how))
    rows, own = matmul_scatter([x[None]], [w], "sum", how)[0], true.chunk(size)[dist.get_rank()]
    assert relative_error(totals[0], true) <= relative_error(reduce(x @ w), true)
    assert relative_error(rows, own) <= relative_error(scatter(x @ w), own)
    return {total.view(torch.int16).cpu().numpy().tobytes() for total in totals}


@pytest.mark.parametrize(("where", "kernels"), KERNELS)
def test_all_reduce_gives_every_rank_the_same_bits_each_time_and_is_no_less_exact(ranks, where, kernels):
    assert len(set.union(*ranks(3, where).run(_reduce_random_numbers, kernels))) == 1


def _holdings():
    """Open files, shared mappings, unfinished collectives, the device's memory, and KiB of the host's."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4
    # Each NCCL group leaves a kilobyte of its own behind. Our smallest allocation is 30 times that.
    blocks = (
        [block for part in torch.cuda.memory_snapshot() for block in part["blocks"]] if device().type == "cuda" else []
    )
    on_device = sum(block["size"] for block in blocks if block["state"] == "active_allocated" and block["size"] > 1024)
    shared = Path("/proc/self/maps").read_text().count(" /dev/shm/")
    return [len(os.listdir("/proc/self/fd")), shared, pending_work(), on_device], resident


def _many_steps(steps):
    step = compile_program(lambda x, w: reduce(scatter(gather(x) @ w @ w.T).sum(0), "max"))
    x, w = randn(8, 16), randn(16, 16)
    samples = []
    for count in (2100, steps):  # c10d keeps a record of the last 2,000 collectives
        for _ in range(count):
            result = step(x, w)
        result.sum().item()
        samples.append(_holdings())
    return samples


@pytest.mark.slow
def test_nothing_grows_over_ten_thousand_steps(ranks):
    for (before, resident), (after, later) in ranks(2).run(_many_steps, 10_000):
        assert after == before
        assert later - resident < 1024


@pytest.mark.gpu
def test_nothing_grows_on_the_gpu_over_ten_thousand_steps(fake_group):
    x, w = torch.ones(8, 16, device="cuda"), torch.ones(16, 16, device="cuda")
    step, samples = compile_program(lambda x, w: scatter(gather(x) @ w @ w.T), fuse="always"), []
    with mock.patch(f"{__name__}.device", return_value=x.device):
        for count in (100, 10_000):
            for _ in range(count):
                result = step(x, w)
            assert result.unique().item() == 3 * 16 * 16
            samples.append((_holdings(), len(groups.state_of(dist.group.WORLD, x.device).recordings)))
    ((before, resident), plans), ((after, later), later_plans) = samples
    assert (after, later_plans) == (before, plans)
    assert later - resident < 1024


def _remake(folder, kernels, lives):
    """Each life has the same store and the same name. In the second, a rank never comes."""
    rank, size, backend, samples = dist.get_rank(), dist.get_world_size(), dist.get_backend(), []
    store = dist.FileStore(f"{folder}/store", -1)
    for life in range(lives):
        dist.destroy_process_group()
        # Only our own notes outlive a group: gloo and NCCL would trip over theirs.
        dist.init_process_group(backend, store=dist.PrefixStore(str(life), store), rank=rank, world_size=size)
        with mock.patch("tpbackend.compat.distributed.store_of", return_value=store):
            if life != 1:
                assert exact.errors(exact.OPERATORS[life % 4], life, kernels=kernels) == 0
            elif rank == 0:
                with pytest.raises(RuntimeError, match="rank 1 did not make the call"):
                    exact.errors("matmul_all_reduce", kernels=kernels, timeout_s=0.1)
        dist.barrier()
        samples.append(_holdings()[0])
    return world(), samples[3:]


@pytest.mark.parametrize(("where", "kernels"), KERNELS[::2])
def test_group_that_is_made_again_under_its_name_starts_afresh_and_leaks_nothing(tmp_path, where, kernels):
    with Ranks(2, where) as pool:
        for name, ((files, *held), _, (later_files, *later_held)) in pool.run(_remake, tmp_path, kernels, 6):
            assert name == "0"
            assert later_held == held
            assert later_files < files + 2  # two lives later; gloo closes one socket in its own time


def _find_the_old_page():
    """NCCL makes a group without a barrier, so rank 1 can call in the new one while rank 0 still has the old."""
    group = dist.new_group()
    wrong = exact.errors("matmul_all_reduce", group=group)
    time.sleep(0.3 * (dist.get_rank() == 0))
    groups._close(groups._states[group])
    time.sleep(0.1 * (dist.get_rank() == 0))
    return int(wrong + exact.errors("matmul_all_reduce", group=group))


def test_end_of_an_earlier_group_of_the_same_name_is_not_taken_for_a_death(ranks):
    assert ranks(2).run(_find_the_old_page) == [0, 0]
