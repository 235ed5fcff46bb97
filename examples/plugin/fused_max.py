"""A tpbackend plugin that adds a fused operator: the maximum over ranks, in one exchange.

A vocabulary-parallel softmax and float8's scales both all-reduce a few maxima, and pay mostly for latency. Here each
rank reads every peer's values from the workspace, and takes their maximum itself.
"""

from dataclasses import dataclass

import torch
from torch import fx

import tpbackend
import tpbackend.graph as tg
from tpbackend import ops

c10d = torch.ops._c10d_functional


@dataclass
class AllReduceMax(ops.FusedOp):
    name = "all_reduce_max"
    paths = (ops.Path.PACKETS, ops.Path.SERIAL)

    x: torch.Tensor

    def fake(self) -> list[torch.Tensor]:
        return [self.x.new_empty(self.x.shape)]

    def plain(self) -> list[torch.Tensor]:
        return [c10d.wait_tensor(c10d.all_reduce(self.x.contiguous(), "max", self.settings.group))]

    def message(self) -> ops.Message:
        return ops.Message("all_reduce", (self.x.numel(),), self.x.dtype, "max")

    def work(self) -> ops.Work:
        """Every rank receives all of each peer's values, as in a gather."""
        return super().work()._replace(kind="gather", message_bytes=self.x.nbytes)

    def fused(self, transfer: ops.Transfer) -> list[torch.Tensor]:
        rows = transfer.all_gather(self.x.reshape(1, 1, -1))
        return [rows.amax(0).view(self.x.shape)]

    @classmethod
    def join(cls, settings: ops.Settings, message: ops.Message, source: torch.Tensor) -> torch.Tensor:
        return ops.call(cls(settings, source))[0]


def prove_maximum(reduce: tg.Collective) -> fx.Node | tg.Refusal | None:
    """The values to reduce, or None for an all-reduce of another kind."""
    if reduce.reduction != "max":
        return None
    if not (reduce.node.meta["val"].is_floating_point() and tg.is_contiguous(reduce.node)):
        return tg.Refusal("it is not of contiguous floating-point values")
    return tg.refuse_unsupported(reduce) or reduce.inputs[0]


class FuseMax:
    """Take the maximum over ranks in one exchange."""

    name = "fused_max"
    stage = tpbackend.Stage.FUSE

    def apply(self, graph: fx.Graph, context: tpbackend.Context) -> None:
        for reduce, values in context.fusable(tg.collectives(graph, tg.Kind.ALL_REDUCE), prove_maximum):
            context.fused(reduce, "each rank takes the maximum itself")
            (result,) = context.emit(AllReduceMax, reduce, x=values)
            tg.drop_waits(reduce.node)
            tg.replace(reduce.node, result)


@tpbackend.hookimpl
def tpbackend_ops() -> list[type[ops.FusedOp]]:
    return [AllReduceMax]


@tpbackend.hookimpl
def tpbackend_passes() -> list[tpbackend.Pass]:
    return [FuseMax()]
