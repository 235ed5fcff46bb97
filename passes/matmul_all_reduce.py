import dataclasses

from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage, ops, proofs

from .chunks import joining_products
from .products import emit_product, remove_product

_NOT_IN_TRITON = tg.Refusal("outside the Triton kernels, Inductor's own is the quicker", "none: it would gain nothing")


class MatmulAllReduce:
    """Sum each tile of a product over the ranks, while the rest are being computed."""

    name = "matmul_all_reduce"
    stage = Stage.FUSE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        prove_product = joining_products(context, proofs.prove_reduced_product)

        def prove(reduce: tg.Collective) -> proofs.Partial | tg.Refusal | None:
            proof = prove_product(reduce)
            return proofs.prove_reduced_experts(reduce) or proof if isinstance(proof, tg.Refusal) else proof

        for reduce, partial in context.fusable(tg.collectives(graph, tg.Kind.ALL_REDUCE), prove):
            norm = proofs.prove_norm(partial)
            if norm and context.settings(reduce).uses_triton(reduce.node.meta["val"].device):
                what = "the residual add and the RMSNorm" if norm.residual else "the RMSNorm"
                _note_fused(context, partial, f"and with {what} after it")
                _fuse_with_norm(context, dataclasses.replace(partial, kept=None), norm)
            else:
                refusal = _NOT_IN_TRITON if norm else proofs.refuse_norm(partial)
                how = f"but not with the norm after it: {refusal.reason}" if refusal else ""
                _note_fused(context, partial, how)
                total, *kept = emit_product(context, ops.MatmulAllReduce, partial)
                tg.replace_reduction(reduce.node, total, partial.held.map.flat)
                remove_product(partial, kept)


def _note_fused(context: Context, partial: proofs.Partial, how: str) -> None:
    experts = "" if partial.matmuls else "on the fused kernels, once the experts' matmuls are done"
    context.fused(partial.collective, ", ".join(filter(None, [experts, how])), partial.matmuls)


def _fuse_with_norm(context: Context, partial: proofs.Partial, norm: proofs.Norm) -> None:
    at = partial.collective.node
    for node in norm.late:
        at.prepend(node)
    residual = norm.residual and tg.reshape(at, norm.residual, partial.held.shape)
    rest = {"residual": residual, "scale": norm.weight, "epsilon": norm.epsilon, "scale_offset": norm.weight_offset}
    results = emit_product(context, ops.MatmulAllReduceNorm, partial, **rest)
    for old, new in zip((norm.hidden, norm.normed), results, strict=True):
        old.replace_all_uses_with(tg.laid_out_like(at, tg.reshape(at, new, tg.shape_of(old)), old))
    tg.erase_unused(norm.nodes)
    remove_product(partial, [])
