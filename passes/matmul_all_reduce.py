from dataclasses import dataclass

from torch import fx

from tpbackend import Context, Pass, Stage, hookimpl
from tpbackend.graph import Collective, Kind, Refusal, collectives, prove_norm, prove_reduced_product
from tpbackend.ops import MATMUL_ALL_REDUCE, MATMUL_ALL_REDUCE_NORM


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
                case product if _runs_in_triton(reduce, context) and (normed := prove_norm(product)):
                    context.fused(reduce, str(normed))
                    normed.fuse(MATMUL_ALL_REDUCE_NORM, context.options.kernels, context.options.timeout_s)
                case product:
                    context.fused(reduce, str(product))
                    product.fuse(MATMUL_ALL_REDUCE, context.options.kernels, context.options.timeout_s)


def _runs_in_triton(reduce: Collective, context: Context) -> bool:
    """Elsewhere, Inductor's own norm is the quicker."""
    kernels = context.options.kernels
    return kernels == "triton" or (kernels == "auto" and reduce.node.meta["val"].is_cuda)


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [MatmulAllReduce()]
