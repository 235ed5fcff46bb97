import operator
from dataclasses import dataclass

import torch
from torch import fx

from tpbackend import Context, Pass, Stage, hookimpl
from tpbackend.graph import Consumers, Kind, Refusal, collectives, emit, prove_consumers, replace
from tpbackend.ops import ALL_GATHER_MATMUL


@dataclass(frozen=True)
class AllGatherMatmul:
    """Start each matmul on the shards that have arrived, while the rest are in flight."""

    name = "all_gather_matmul"
    stage = Stage.FUSE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for gather in collectives(graph, Kind.ALL_GATHER):
            match prove_consumers(gather):
                case Refusal() as refusal:
                    context.left(gather, refusal)
                case consumers:
                    context.fused(gather, "with " + ", ".join(matmul.node.name for matmul in consumers.matmuls))
                    _fuse(consumers, context)


def _fuse(consumers: Consumers, context: Context) -> None:
    gather, keep, options = consumers.gather, consumers.read_elsewhere, context.options
    shard, weights = consumers.prepare(), [matmul.right for matmul in consumers.matmuls]
    settings = (options.kernels, options.timeout_s, gather.ranks, gather.group)
    fused = emit(
        gather.node, ALL_GATHER_MATMUL, shard, weights, [], shard.meta["val"].dtype, False, "G @ W", keep, "", *settings
    )
    products = [emit(gather.node, operator.getitem, fused, index) for index in range(len(weights) + keep)]
    # Last to first, since a matmul's addend may be an earlier one.
    for matmul, product in reversed(list(zip(consumers.matmuls, products, strict=False))):
        if matmul.addend is not None:
            product = emit(matmul.node, torch.ops.aten.add.Tensor, product, matmul.addend)
        replace(matmul.node, product)
    consumers.remove_gather(products[-1] if keep else None)


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [AllGatherMatmul()]
