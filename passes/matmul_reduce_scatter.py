from dataclasses import dataclass

from torch import fx

from tpbackend import Context, Pass, Stage, hookimpl
from tpbackend.graph import Kind, Refusal, collectives, prove_producers
from tpbackend.ops import MATMUL_REDUCE_SCATTER


@dataclass(frozen=True)
class MatmulReduceScatter:
    """Send each tile of a product to the rank that sums it, while the rest are being computed."""

    name = "matmul_reduce_scatter"
    stage = Stage.FUSE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for scatter in collectives(graph, Kind.REDUCE_SCATTER):
            match prove_producers(scatter, general=True):
                case Refusal() as refusal:
                    context.left(scatter, refusal)
                case producers:
                    context.fused(scatter, str(producers))
                    producers.fuse(MATMUL_REDUCE_SCATTER, context.options.kernels, context.options.timeout_s)


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [MatmulReduceScatter()]
