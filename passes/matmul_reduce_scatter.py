import operator
from dataclasses import dataclass

import torch
from torch import fx

from tpbackend import Context, Pass, Stage, hookimpl
from tpbackend.graph import Kind, Producers, Refusal, collectives, emit, prove_producers
from tpbackend.ops import MATMUL_REDUCE_SCATTER


@dataclass(frozen=True)
class MatmulReduceScatter:
    """Send each tile of a product to the rank that sums it, while the rest are being computed."""

    name = "matmul_reduce_scatter"
    stage = Stage.FUSE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for scatter in collectives(graph, Kind.REDUCE_SCATTER):
            match prove_producers(scatter):
                case Refusal() as refusal:
                    context.left(scatter, refusal)
                case producers:
                    context.fused(scatter, "with " + " + ".join(matmul.node.name for matmul in producers.matmuls))
                    _fuse(producers, context)


def _fuse(producers: Producers, context: Context) -> None:
    scatter, options = producers.scatter, context.options
    inputs, weights = producers.prepare(), [matmul.right for matmul in producers.matmuls]
    settings = (options.kernels, options.timeout_s, scatter.ranks, scatter.group)
    like = inputs[0].meta["val"]
    inner = emit(scatter.node, torch.ops.aten.sym_size.int, inputs[0], 1)
    inner = emit(scatter.node, operator.floordiv, inner, scatter.ranks)
    product: tuple = (
        inputs,
        weights,
        [],
        like.dtype,
        False,
        False,
        inner if isinstance(like.shape[1], torch.SymInt) else inner.meta["val"],
    )
    fused = emit(scatter.node, MATMUL_REDUCE_SCATTER, *product, scatter.reduction, *settings)
    producers.replace_scatter(emit(scatter.node, operator.getitem, fused, 0))


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [MatmulReduceScatter()]
