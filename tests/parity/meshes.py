"""Meshes, and a small block with tensor and sequence parallelism."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.ranks import device

WIDTH = 8


@functools.cache
def _grid(world):
    return init_device_mesh(device().type, (world.size() // 2, 2), mesh_dim_names=("dp", "tp"))


def grid():
    """One for each world, with pairs of ranks along "tp"."""
    return _grid(dist.group.WORLD)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, 12, bias=False), torch.nn.Linear(12, WIDTH, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu())

    def shard(self, mesh):
        """It then takes and returns a part of the sequence, through one gather and one scatter."""
        plan = {"up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel(output_layouts=Shard(1))}
        return parallelize_module(self, mesh, plan, src_data_rank=None)


def seeded(make):
    """What `make` returns is the same on every rank."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return make().to(device())
