"""Machines other than the usual: broken or forbidden links, other chips, and PyTorch's own symmetric memory."""

import contextlib
import functools
import os
from unittest import mock

import pynvml
import pytest
import torch
import torch.distributed as dist
from cuda.bindings import driver as cu

from tests.support import exact
from tests.support.groups import logged_warnings, new_group, plain_calls
from tests.support.programs import check, randn
from tests.support.ranks import Ranks
from tpbackend import ops
from tpbackend.cost.rates import Path
from tpbackend.ops import plans
from tpbackend.runtime import device_memory, topology
from tpbackend.runtime.peers import Rendezvous
from tpbackend.triton_kernels.launch import Chip


@pytest.mark.parametrize(
    ("variable", "value", "allowed"),
    [
        ("NCCL_P2P_DISABLE", "1", []),
        ("NCCL_P2P_DISABLE", "0", ["NVL", "PIX", "PHB", "SYS"]),
        ("NCCL_P2P_LEVEL", "LOC", []),
        ("NCCL_P2P_LEVEL", "0", []),
        ("NCCL_P2P_LEVEL", "nvl", ["NVL"]),
        ("NCCL_P2P_LEVEL", "PXB", ["NVL", "PIX"]),
        ("NCCL_P2P_LEVEL", "1", ["NVL", "PIX"]),
        ("NCCL_P2P_LEVEL", "5", ["NVL", "PIX", "PHB", "SYS"]),
    ],
)
def test_nccls_settings_forbid_the_links_that_they_forbid_nccl(monkeypatch, variable, value, allowed):
    monkeypatch.setenv(variable, value)
    verdicts = {link: topology.forbidding_setting(link) for link in ("NVL", "PIX", "PHB", "SYS")}
    assert [link for link, setting in verdicts.items() if setting is None] == allowed
    assert set(verdicts.values()) <= {None, f"{variable}={value}"}


@pytest.mark.parametrize(
    ("nvlink", "ancestor", "link"),
    [
        (pynvml.NVML_P2P_STATUS_OK, pynvml.NVML_TOPOLOGY_SYSTEM, "NVL"),
        (pynvml.NVML_P2P_STATUS_NOT_SUPPORTED, pynvml.NVML_TOPOLOGY_MULTIPLE, "PXB"),
        (pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND), None, "SYS"),
    ],
)
def test_link_is_found_by_uuid_and_so_also_to_a_gpu_that_cuda_does_not_show(nvlink, ancestor, link):
    with mock.patch.multiple(
        pynvml,
        nvmlInit=mock.Mock(),
        nvmlDeviceGetHandleByUUID=mock.Mock(),
        nvmlDeviceGetP2PStatus=mock.Mock(side_effect=[nvlink]),
        nvmlDeviceGetTopologyCommonAncestor=mock.Mock(return_value=ancestor),
    ):
        assert topology.link_between.__wrapped__("one", "another") == link


@pytest.mark.parametrize(
    ("gpus", "obstacle"),
    [
        ([["a", [9, 0, 132]], ["b", [9, 0, 132]]], None),
        ([["a", [7, 5, 40]], ["b", [7, 5, 40]]], "has no NVIDIA GPU of compute capability 8.0 or later"),
        ([["a", [9, 0, 132]], ["b", [9, 0, 114]]], "has another kind of GPU than rank 1"),
        ([["a", [9, 0, 132]], ["a", [9, 0, 132]]], "shares a GPU with rank 1"),
    ],
)
def test_rank_judges_its_peers_gpus_from_what_they_tell_it(gpus, obstacle):
    found = device_memory._obstacle(gpus, 0)
    assert found == obstacle or found.startswith(obstacle)


def _swap_files():
    group = new_group()
    exact.errors("matmul_all_reduce", group=group.group)
    with contextlib.ExitStack() as files:
        files.callback(os.close, own := os.memfd_create("a test"))
        os.write(own, bytes([dist.get_rank()]))
        received = device_memory.swap_descriptors(Rendezvous(group.state.peers, "a test", 60), own, files)
        return {peer: os.pread(descriptor, 1, 0)[0] for peer, descriptor in received.items()}


def test_ranks_hand_each_other_their_memory(ranks):
    assert ranks(3).run(_swap_files) == [{1: 1, 2: 2}, {0: 0, 2: 2}, {0: 0, 1: 1}]


@pytest.mark.parametrize(("capability", "overlaps"), [(80, False), (89, False), (90, True), (100, False), (120, False)])
def test_our_matmul_is_chosen_on_hopper_alone(capability, overlaps):
    state = mock.Mock(fast_link=True, device=torch.device("cuda", 0), refusal=None)
    how, empty = ops.Settings("0", 8, path="auto"), functools.partial(torch.empty, device="meta", dtype=torch.bfloat16)
    calls = [
        ops.AllGatherMatmul(how, empty(1, rows, 4096), [empty(4096, 3584)], torch.bfloat16) for rows in (256, 1024)
    ]
    with mock.patch.object(plans, "chip_of", return_value=Chip(capability, 132, 227 << 10)):
        paths = {plans.plan(call, state).path for call in calls}
    assert (Path.OVERLAPPED in paths) == overlaps


def _under_torchrun(local_ranks):
    group, x, w = new_group(), randn(6, 8), randn(8, 8)
    variables = {
        "TORCHELASTIC_RUN_ID": "a test",
        "LOCAL_WORLD_SIZE": local_ranks,
        "LOCAL_RANK": dist.get_rank() % local_ranks,
    }
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}),
        logged_warnings() as warnings,
    ):
        compiled = check(lambda: (group.gather(x) @ w, group.reduce(x @ w) + group.reduce(x @ w.T)), strict=True)
    return sum("matmul" in name or "merged" in name for name in compiled.operators), len(warnings)


@pytest.mark.parametrize(("local_ranks", "expected"), [(2, (0, 1)), (4, (2, 0)), (1, (2, 0))])
def test_graph_has_none_of_our_operators_where_torchrun_shows_that_a_group_spans_hosts(ranks, local_ranks, expected):
    assert ranks(4).run(_under_torchrun, local_ranks) == [expected] * 4


def _plain_calls_and_warnings(group=None):
    wrong = []
    with logged_warnings() as warnings:
        calls = plain_calls(lambda: wrong.append(exact.errors("matmul_all_reduce", group=group).item()))
    assert wrong == [0]
    return calls, warnings


def _without_peer_access():
    with mock.patch.dict(os.environ, NCCL_P2P_DISABLE="1"):
        return _plain_calls_and_warnings(dist.new_group())


@pytest.mark.gpu
def test_gpus_run_plain_collectives_where_nccl_may_not_use_peer_access(ranks):
    for calls, (warning,) in ranks(2, "cuda").run(_without_peer_access):
        assert calls == 1
        assert "because of NCCL_P2P_DISABLE=1" in warning


def _see_one_gpu_and_use_nccls_symmetric_memory(rank):
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(rank % pynvml.nvmlDeviceGetCount())
    os.environ.update(TORCH_SYMMMEM="NCCL", CUDA_VISIBLE_DEVICES=pynvml.nvmlDeviceGetUUID(handle))


def _fuse_and_then_choose_a_backend():
    from torch.distributed import _symmetric_memory

    result = _plain_calls_and_warnings()
    _symmetric_memory.set_backend("NCCL")
    return result, _symmetric_memory.get_backend(torch.device("cuda"))


@pytest.mark.gpu
def test_fusion_needs_neither_pytorchs_symmetric_memory_nor_sight_of_the_peers_gpus():
    with Ranks(2, "cuda", _see_one_gpu_and_use_nccls_symmetric_memory) as pool:
        assert pool.run(_fuse_and_then_choose_a_backend, timeout=100) == [((0, []), "NCCL")] * 2


def _destroy_a_group():
    def mapped():
        return [not cu.cuMemGetAddressRange(address)[0] for address in addresses]

    group = new_group()
    exact.errors("matmul_all_reduce", group=(held := group.group)).item()
    addresses = [slot.data_ptr() for slot in group.state.workspaces[0].slots]
    before = mapped()
    dist.destroy_process_group(held)
    return before, mapped()


@pytest.mark.gpu
def test_gpu_workspace_is_unmapped_when_its_group_is_destroyed(ranks):
    assert ranks(2, "cuda").run(_destroy_a_group) == [([True] * 2, [False] * 2)] * 2
