from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage, ops, proofs

from .products import emit_product, remove_product


class MatmulAllReduce:
    """Sum each tile of a product over the ranks, while the rest are being computed."""

    name = "matmul_all_reduce"
    stage = Stage.FUSE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for reduce, partial in context.fusable(tg.collectives(graph, tg.Kind.ALL_REDUCE), proofs.prove_reduced_product):
            # Outside our kernels, Inductor's own norm is the quicker.
            in_triton = context.settings(reduce).uses_triton(reduce.node.meta["val"].device)
            if in_triton and (norm := proofs.prove_norm(partial)):
                context.fused(reduce, "and with the residual add and the RMSNorm after it", partial.matmuls)
                _fuse_with_norm(context, partial, norm)
            else:
                context.fused(reduce, matmuls=partial.matmuls)
                total, *kept = emit_product(context, ops.MatmulAllReduce, partial)
                tg.replace_reduction(reduce.node, total, partial.held.map.flat)
                remove_product(partial, kept)


def _fuse_with_norm(context: Context, partial: proofs.Partial, norm: proofs.Norm) -> None:
    at = partial.collective.node
    for node in norm.late:
        at.prepend(node)
    residual = tg.reshape(at, norm.residual, partial.held.shape)
    rest = {"residual": residual, "scale": norm.weight, "epsilon": norm.epsilon}
    results = emit_product(context, ops.MatmulAllReduceNorm, partial, **rest)
    for old, new in zip((norm.hidden, norm.normed), results, strict=True):
        old.replace_all_uses_with(tg.laid_out_like(at, tg.reshape(at, new, tg.shape_of(old)), old))
    tg.erase_unused(norm.nodes)
    remove_product(partial, [])
