"""A rank that is killed or interrupted leaves nobody waiting for long, and nothing behind."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support import exact
from tests.support.groups import leave_it_to_the_kernels, logged_warnings, new_group
from tests.support.operators import BULK, ENGINE, overriding
from tests.support.programs import randn, reduce
from tests.support.ranks import Ranks, device
from tpbackend.compat import distributed
from tpbackend.runtime import cpu_workspace, device_memory, groups, shared_memory
from tpbackend.runtime.faults import PeerError
from tpbackend.triton_kernels.device import state


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _lose_rank_one(moment, kernels):
    group = new_group(commits=kernels == "triton").group
    if moment != "set-up":
        exact.errors("matmul_all_reduce", kernels=kernels, group=group).item()
    dist.barrier()
    if dist.get_rank() == 1:
        if moment == "between calls":
            _die()
        # In set-up, once the memory exists; in a call, once the data is offered and before the peers' is released.
        place = (shared_memory, "_map") if moment == "set-up" else (cpu_workspace.CpuWorkspace, "_await_all")
        skipped = iter([] if moment == "set-up" else [None])
        mock.patch.object(*place, lambda *_: next(skipped, True) and _die()).start()
    start = time.monotonic()
    with pytest.raises(PeerError) as caught:  # noqa: PT012
        assert exact.errors("matmul_all_reduce", kernels=kernels, group=group, timeout_s=None) == 0
        exact.errors("matmul_all_reduce", kernels=kernels, group=group, timeout_s=None)
    return str(caught.value), time.monotonic() - start


@pytest.mark.parametrize(
    ("moment", "kernels"),
    [("set-up", "aten"), ("between calls", "aten"), ("between calls", "triton"), ("in a call", "aten")],
)
def test_killed_rank_is_named_at_once_and_nothing_is_left_in_shared_memory(moment, kernels):
    before = set(os.listdir("/dev/shm"))
    with Ranks(3) as pool:
        for message, seconds in pool.run(_lose_rank_one, moment, kernels, dying=[1], timeout=100):
            assert message.startswith("matmul_all_reduce")
            assert "group '1'" in message
            assert "rank 1 died" in message
            assert seconds < 30  # the group's timeout is half an hour
    assert not [name for name in set(os.listdir("/dev/shm")) - before if not name.startswith("sem.")]


def _lose_a_peer_of_a_compiled_step(backend):
    x, w = randn(6, 8), randn(8, 8)
    step = torch.compile(lambda: reduce(x @ w), backend=backend)
    step(), step(), dist.barrier()
    if dist.get_rank() == 1:
        _die()
    with pytest.raises(RuntimeError):
        step()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "tpbackend"])
def test_killed_peer_is_an_error_with_default_options_as_under_inductor(backend):
    with Ranks(2) as pool:
        pool.run(_lose_a_peer_of_a_compiled_step, backend, dying=[1], timeout=100)


def _interrupt(kernels, warm):
    group = dist.new_group()
    if warm:
        exact.errors("matmul_all_reduce", kernels=kernels, group=group)
    if dist.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            exact.errors("matmul_all_reduce", kernels=kernels, group=group, timeout_s=1000.0)
        if warm:
            with pytest.raises(PeerError, match="since one broke off: KeyboardInterrupt"):
                exact.errors("matmul_all_reduce", kernels=kernels, group=group)
    dist.barrier()
    return exact.errors("matmul_all_reduce", kernels=kernels, group=dist.new_group()).item()


@pytest.mark.parametrize(("kernels", "warm"), [("aten", False), ("aten", True), ("triton", True)])
def test_ctrl_c_ends_a_wait_and_a_new_group_works(ranks, kernels, warm):
    assert ranks(2).run(_interrupt, kernels, warm, timeout=100) == [0, 0]


def _lose_the_store():
    group, server = dist.new_group(), dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    client = dist.TCPStore("127.0.0.1", server.port)
    del server
    with mock.patch.object(distributed, "store_of", return_value=client), logged_warnings() as warnings:
        wrong = exact.errors("matmul_all_reduce", group=group).item()
    return wrong, warnings


def test_group_whose_store_is_gone_runs_plain_collectives(ranks):
    for wrong, (warning,) in ranks(2).run(_lose_the_store):
        assert wrong == 0
        assert "its store is gone" in warning


def _die_in_set_up():
    dist.barrier()
    if dist.get_rank() == 1:
        mock.patch.object(device_memory.Mappings, "map", _die).start()
    with pytest.raises(PeerError) as caught:
        exact.errors("matmul_all_reduce", timeout_s=None)
    return str(caught.value)


@pytest.mark.gpu
def test_rank_that_dies_while_gpus_map_their_memory_gives_the_others_an_error():
    with Ranks(2, "cuda") as pool:
        assert "rank 1 died" in pool.run(_die_in_set_up, dying=[1], timeout=100)[0]


def _transport(trouble):
    return overriding(transport=BULK if trouble == "another shape" else ENGINE)


def _warm_up(operator, trouble, path):
    with _transport(trouble):
        exact.errors(operator, path=path).item()


def _trap(operator, trouble, path):
    """On the copy engine, whose streams also wait. A rank that is killed in a call leaves its slot unreleased."""
    with _transport(trouble):
        dist.barrier()
        dist.group.WORLD._wait_for_pending_works()  # or NCCL's watchdog may ask the dead context, and abort
        leave_it_to_the_kernels(dist.group.WORLD)
        if dist.get_rank() == 1 and trouble != "another shape":
            _die()
        if trouble == "killed in a call":
            groups.state_of(dist.group.WORLD, device()).workspaces[0].mailboxes[1, state.DONE.value] -= 1
        given = exact.operands(0, 4 + dist.get_rank(), 8, 2)
        # The call itself fails if the kernel traps before cuBLAS is launched behind it.
        with pytest.raises(RuntimeError, match="CUDA"):
            exact.run(operator, *given, timeout_s=None, path=path).cpu()
        with pytest.raises(RuntimeError, match="CUDA error"):
            torch.cuda.synchronize()
    peers = groups.state_of(dist.group.WORLD, given[1].device).peers
    while not peers.me.failure:  # which the watchdog is about to print
        time.sleep(0.05)
    time.sleep(0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "trouble", "path", "cause"),
    [
        ("matmul_reduce_scatter", "killed", "overlapped", "rank 1 died"),
        ("matmul_reduce_scatter", "killed in a call", "overlapped", "rank 1 died"),
        ("matmul_reduce_scatter", "killed", "low latency", "rank 1 died"),
        ("all_gather_matmul", "another shape", "overlapped", "[1, 10, 16]"),
        ("all_gather_matmul", "another shape", "low latency", "[1, 10, 16]"),
    ],
)
def test_gpu_kernel_traps_and_the_watchdog_says_why(capfd, operator, trouble, path, cause):
    with Ranks(2, "cuda") as pool:
        pool.run(_warm_up, operator, trouble, path)  # compiling takes longer than the limit below on a busy machine
        pool.run(_trap, operator, trouble, path, dying=[1] * (trouble != "another shape"), timeout=60)
    printed = capfd.readouterr().err
    assert f"tpbackend: {operator}" in printed
    assert cause in printed
