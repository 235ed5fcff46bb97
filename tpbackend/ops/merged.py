"""Reductions whose results the program only adds up, and which have no matmul beside them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..compat import distributed
from ..runtime.messages import Message
from .declaration import FusedOp, Results


@dataclass
class MergedReduction(FusedOp):
    """The sum of each input's reduction. That takes one collective, if all ranks have merged them alike."""

    name = "merged_reduction"

    inputs: Sequence[torch.Tensor]
    kind: str  # "all_reduce" or "reduce_scatter"
    reduction: str

    def fake(self) -> Results:
        first, shares = self.inputs[0], self.settings.ranks if self.kind == "reduce_scatter" else 1
        return [first.new_empty((first.shape[0] // shares, *first.shape[1:]) if first.ndim else ())]

    def message(self) -> Message:
        first, rewrite = self.inputs[0], f"{len(self.inputs)} merged into one"
        return Message(self.kind, tuple(first.shape), first.dtype, self.reduction, rewrite=rewrite)

    def _reduce(self, term: torch.Tensor) -> torch.Tensor:
        group, ranks, *_ = self.settings
        if self.kind == "reduce_scatter":
            return distributed.reduce_scatter(term, self.reduction, ranks, group)
        return distributed.all_reduce_(term.clone(memory_format=torch.contiguous_format), self.reduction, group)

    def plain(self) -> Results:
        return [functools.reduce(torch.Tensor.add_, map(self._reduce, self.inputs))]

    def rewritten(self) -> Results:
        # Terms that cancel only across the ranks could overflow here. Scaling by a power of two is exact.
        headroom = 1 << (len(self.inputs) - 1).bit_length()
        total = self.inputs[0] / headroom
        for term in self.inputs[1:]:
            total.add_(term, alpha=1 / headroom)
        return [self._reduce(total).mul_(headroom)]
