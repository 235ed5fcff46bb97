from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage, ops, proofs

from .products import emit_product, remove_product


class MatmulAllGather:
    """Send each tile of a product, such as logits, to all ranks while the rest are being computed."""

    name = "all_gather_matmul.products"
    stage = Stage.FUSE
    switch = "all_gather_matmul"

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for gather, proof in context.fusable(tg.collectives(graph, tg.Kind.ALL_GATHER), proofs.prove_gathered_product):
            partial, joined = proof.partial, proof.joined
            context.fused(gather, matmuls=partial.matmuls)
            whole, *kept = emit_product(context, ops.MatmulAllGather, partial, side_by_side=bool(joined))
            order = proof.maps[joined].flat if joined else ()
            tg.replace_gather(proof.chain, proof.maps, joined or gather.node, whole, order)
            remove_product(partial, kept)
