from dataclasses import dataclass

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
    producers.replace_scatter(emit(scatter.node, MATMUL_REDUCE_SCATTER, inputs, weights, scatter.reduction, *settings))


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [MatmulReduceScatter()]
