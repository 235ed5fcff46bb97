"""Linear layers in the manner of Megatron: autograd functions that call `torch.distributed` on outputs of their own.

Activations are (sequence, batch, features). With sequence parallelism each rank holds a part of the sequence between
the layers, and without it every rank holds all of it.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

# Reused by every gather, if `reserve` has been called.
_buffer: torch.Tensor | None = None


def reserve(buffer: torch.Tensor | None) -> None:
    """Gather into this flat tensor from now on, or with None into a new tensor each time."""
    global _buffer
    _buffer = buffer


def _gather(shard: torch.Tensor) -> torch.Tensor:
    shape = (shard.shape[0] * dist.get_world_size(), *shard.shape[1:])
    whole = shard.new_empty(shape) if _buffer is None else _buffer[: math.prod(shape)].view(shape)
    dist.all_gather_into_tensor(whole, shard.contiguous())
    return whole


def _scatter(whole: torch.Tensor) -> torch.Tensor:
    shard = whole.new_empty(whole.shape[0] // dist.get_world_size(), *whole.shape[1:])
    dist.reduce_scatter_tensor(shard, whole.contiguous())
    return shard


class ColumnLinear(torch.autograd.Function):
    """The weight is split by output feature. Backward gathers the input again, so that only its shard is saved."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, sequence: bool) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sequence = sequence
        return (_gather(x) if sequence else x) @ weight.t() + bias

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_gradient = gradient @ weight
        if ctx.sequence:
            x, x_gradient = _gather(x), _scatter(x_gradient)
        else:
            dist.all_reduce(x_gradient)
        rows = gradient.flatten(0, 1)
        return x_gradient, rows.t() @ x.flatten(0, 1), rows.sum(0), None


class Reduce(torch.autograd.Function):
    """Add up the ranks' products after a linear whose weight is split by input feature."""

    @staticmethod
    def forward(ctx: Any, product: torch.Tensor, sequence: bool) -> torch.Tensor:
        ctx.sequence = sequence
        total = _scatter(product) if sequence else product.clone()
        if not sequence:
            dist.all_reduce(total)
        # On torch 2.11, Dynamo gives a result that was written in place a gradient of zero. Inductor drops this copy.
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _gather(gradient) if ctx.sequence else gradient, None


class MLP(torch.nn.Module):
    """`hidden` is this rank's share of the hidden features."""

    def __init__(self, features: int, hidden: int, sequence: bool = True) -> None:
        super().__init__()
        self.up, self.down = torch.nn.Linear(features, hidden), torch.nn.Linear(hidden, features)
        self.sequence = sequence

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = F.gelu(ColumnLinear.apply(x, self.up.weight, self.up.bias, self.sequence))
        return x + Reduce.apply(hidden @ self.down.weight.t(), self.sequence) + self.down.bias
