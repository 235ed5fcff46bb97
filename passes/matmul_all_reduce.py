from dataclasses import dataclass

from torch import fx

from tpbackend import Context, Pass, Stage, hookimpl
from tpbackend.graph import Kind, Refusal, collectives, prove_reduced_product
from tpbackend.ops import MATMUL_ALL_REDUCE


@dataclass(frozen=True)
class MatmulAllReduce:
    """Sum each tile of a product over the ranks, while the rest are being computed."""

    name = "matmul_all_reduce"
    stage = Stage.FUSE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for reduce in collectives(graph, Kind.ALL_REDUCE):
            match prove_reduced_product(reduce):
                case Refusal() as refusal:
                    context.left(reduce, refusal)
                case product:
                    context.fused(reduce, str(product))
                    product.fuse(MATMUL_ALL_REDUCE, context.options.kernels, context.options.timeout_s)


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [MatmulAllReduce()]
