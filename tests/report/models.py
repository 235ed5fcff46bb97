"""Small sharded models, and the lines that a report should point to."""

import inspect

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.ranks import device

EAGER = {"codegen": "eager"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12, bias=False), nn.Linear(12, 6, bias=False)

    def forward(self, x):
        hidden = self.up(x).relu()
        return x + self.down(hidden)


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def stack(depth, mode=None):
    """With its input. Each collective moves 4 rows of 6 floats for each rank."""
    torch.manual_seed(0)
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    plan = {"up": ColwiseParallel(input_layouts=Shard(0)), "down": RowwiseParallel(output_layouts=Shard(0))}
    with mode or device():
        model = Stack(depth)
        for layer in model.layers:
            parallelize_module(layer, mesh, plan, src_data_rank=None)
        return model, torch.randn(4, 6, requires_grad=True)


def compile_layers(model, backend="tpbackend", options=EAGER):
    for layer in model.layers:
        layer.compile(backend=backend, options=options)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def outline(report):
    return [(row.phase, row.kind, row.count, row.module, row.line, row.outcome, row.fused_with) for row in report.rows]


def fused_outline(depth, block):
    """Of a `stack` whose blocks have this name."""
    up, down = line_of(Block.forward, "self.up"), line_of(Block.forward, "self.down")
    return [
        ("forward", "all_gather", depth, f"{block}.up", up, "fused", ("up",)),
        ("forward", "reduce_scatter", depth, f"{block}.down", down, "fused", ("down",)),
        ("backward", "all_gather", depth, f"{block}.down", down, "fused", ("down",)),
        ("backward", "reduce_scatter", depth, f"{block}.up", up, "fused", ("up",)),
    ]
