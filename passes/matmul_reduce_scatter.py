from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage, ops, proofs

from .chunks import joining_products
from .products import emit_product, remove_product


class MatmulReduceScatter:
    """Send each tile of a product to the rank that sums it, while the rest are being computed."""

    name = "matmul_reduce_scatter"
    stage = Stage.FUSE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        prove = joining_products(context, proofs.prove_producers)
        for scatter, proof in context.fusable(tg.collectives(graph, tg.Kind.REDUCE_SCATTER), prove):
            context.fused(scatter, matmuls=proof.matmuls)
            partial, at = proof.partial, proof.partial.place
            sizes = {"outer": tg.emit_size(at, proof.outer), "inner": tg.emit_size(at, proof.inner)}
            rows, *kept = emit_product(context, ops.MatmulReduceScatter, partial, proof.result, **sizes)
            tg.replace_reduction(scatter.node, rows, proof.result)
            remove_product(partial, kept)
