"""Tensor parallelism inside data parallelism, on four ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate, replicate_with_fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel.ddp import _localize_dtensor

import tpbackend
from tests.parity.comparing import assert_same
from tests.parity.meshes import WIDTH, Block, grid, seeded
from tests.support.programs import calls_of, randn
from tests.support.ranks import device

gpu, slow = pytest.mark.gpu, pytest.mark.slow


def _fsdp2(model, mesh):
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def _replicate(model, mesh):
    # Otherwise its first forward replaces the parameters, and the optimizer is left with the old ones.
    _localize_dtensor(model)
    return replicate(model, device_mesh=mesh)


def _replicate_with_fsdp(model, mesh):
    return replicate_with_fsdp.replicate(model, mesh=mesh)


def _fsdp1(model, mesh):
    return FullyShardedDataParallel(model, device_mesh=mesh, device_id=device(), use_orig_params=True)


def _step(model, optimizer, x, weight=1):
    optimizer.zero_grad()
    out = model(x)
    (weight * out.sin().mean()).backward()
    optimizer.step()
    return out


def _unsharded_step(whole, optimizer, x):
    """This rank's part of what one process gets from all ranks' batches."""
    mesh, parts = grid(), [torch.empty_like(x) for _ in range(4)]
    dist.all_gather(parts, x.detach())
    # The ranks' losses are summed along "tp", and averaged along "dp".
    out = _step(whole, optimizer, torch.cat([torch.cat(parts[:2], 1), torch.cat(parts[2:], 1)]), weight=2)
    return out.chunk(2)[mesh["dp"].get_local_rank()].chunk(2, 1)[mesh["tp"].get_local_rank()]


def _two_dimensions(data_parallel, checkpointed, by_block, codegen):
    mesh, whole = grid(), seeded(lambda: torch.nn.Sequential(Block(), Block()))
    settings = {"backend": "tpbackend", "options": {"codegen": codegen, "strict": True}}
    model = copy.deepcopy(whole)
    for index, block in enumerate(model):
        block = block.shard(mesh["tp"])
        block = checkpoint_wrapper(block) if checkpointed else block
        model[index] = torch.compile(block, fullgraph=True, **settings) if by_block else block
    model = data_parallel(model, mesh["dp"])
    model = model if by_block else torch.compile(model, **settings)

    ours, theirs = (torch.optim.SGD(each.parameters(), lr=1.0, foreach=False) for each in (model, whole))
    tpbackend.decisions(clear=True)
    for _ in range(3):  # each step's output depends on the gradients of the step before
        x = randn(2, 3, WIDTH).requires_grad_()
        assert_same(_step(model, ours, x), _unsharded_step(whole, theirs, x))
    assert {(made.group, made.outcome) for made in tpbackend.decisions()} == {
        (mesh.get_group("tp").group_name, "fused")
    }
    calls = calls_of(lambda: _step(model, ours, x))
    assert any(name.startswith(("gloo:", "nccl:")) for name in calls), "the data-parallel group made no call"
    return sum(count for name, count in calls.items() if name.startswith("tpbackend::"))


@pytest.mark.parametrize(
    ("where", "data_parallel", "checkpointed", "by_block", "codegen"),
    [
        pytest.param("cpu", _fsdp2, True, True, "inductor", marks=slow),
        pytest.param("cpu", _fsdp2, False, True, "eager", marks=slow),
        pytest.param("cpu", _fsdp2, False, False, "eager", marks=slow),
        pytest.param("cpu", _fsdp2, True, False, "eager", marks=slow),
        # Compiled as a whole, this one fails in its second backward, as it does under Inductor.
        pytest.param("cpu", _replicate, False, True, "eager", marks=slow),
        pytest.param("cpu", _replicate, True, True, "eager", marks=slow),
        pytest.param("cpu", _replicate_with_fsdp, True, True, "eager", marks=slow),
        pytest.param("cpu", _fsdp1, False, False, "eager", marks=slow),
        pytest.param("cpu", _fsdp1, False, True, "eager", marks=slow),
        pytest.param("cpu", _fsdp1, True, True, "eager", marks=slow),
        pytest.param("cuda", _fsdp2, False, True, "inductor", marks=gpu),
        pytest.param("cuda", _fsdp2, True, True, "inductor", marks=gpu),
        pytest.param("cuda", _replicate, False, True, "inductor", marks=gpu),
        pytest.param("cuda", _fsdp1, False, False, "inductor", marks=gpu),
    ],
)
def test_trains_as_the_unsharded_model_does(ranks, where, data_parallel, checkpointed, by_block, codegen):
    if data_parallel is _replicate and torch.__version__ >= "2.16":
        pytest.skip("on this torch, its backward fails after an optimizer step under Inductor too")
    # Each of the two blocks has two collectives forward and two backward, and a checkpoint gathers once more.
    expected = 2 * (4 + checkpointed)
    assert ranks(4, where).run(_two_dimensions, data_parallel, checkpointed, by_block, codegen) == [expected] * 4
