"""Divide the tokens that all ranks of a tensor-parallel group hold, so that each is sent to its experts once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..compat import distributed


class SharedBatch(NamedTuple):
    """As in Megatron, every rank has the whole gradient of a matrix that all hold."""

    group: str
    ranks: int
    rank: int

    def share_of(self, tokens: int) -> int:
        return (tokens + self.ranks - 1) // self.ranks

    def split(self, whole: Tensor) -> Tensor:
        """Zeros make the shares equal, so that all ranks compile the same graph."""
        if self.ranks == 1:
            return whole
        tokens = whole.shape[0]
        return _Split.apply(pad(whole, (0, 0, 0, self.share_of(tokens) * self.ranks - tokens)), *self)

    def join(self, share: Tensor, tokens: int) -> Tensor:
        return share if self.ranks == 1 else _Join.apply(share, *self)[:tokens]


def _own(whole: Tensor, ranks: int, rank: int) -> Tensor:
    rows = whole.shape[0] // ranks
    return whole.narrow(0, rank * rows, rows).clone()


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: str, ranks: int, rank: int) -> Tensor:
        ctx.group, ctx.ranks = group, ranks
        return _own(whole, ranks, rank)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return distributed.all_gather(grad, ctx.ranks, ctx.group), None, None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, group: str, ranks: int, rank: int) -> Tensor:
        ctx.ranks, ctx.rank = ranks, rank
        return distributed.all_gather(share, ranks, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _own(grad, ctx.ranks, ctx.rank), None, None, None
