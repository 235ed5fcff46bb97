import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage, ops, proofs

from .all_gather_matmul.consumers import epilogue_of_use, replace_matmul
from .products import emit_operands, remove_product

aten = torch.ops.aten


class ExpandDTensorAllToAlls:
    """Spell out DTensor's all-to-all, which blocks, as one that the other passes can fuse or overlap."""

    name = "all_to_all.dtensor"
    stage = Stage.NORMALIZE
    switch = "all_to_all"

    def apply(self, graph: fx.Graph, context: Context) -> None:
        tg.expand_dtensor_all_to_alls(graph)


class AllToAll:
    """Send each tile of a product to the rank that it is for, or start matmuls on the chunks that have arrived."""

    name = "all_to_all"
    stage = Stage.FUSE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        def prove(exchange: tg.Collective) -> proofs.SentProduct | proofs.Receivers | tg.Refusal:
            tg.guard_even_splits(exchange)
            device = exchange.node.meta["val"].device
            return proofs.prove_all_to_all(exchange, ops.AllToAllMatmul.alignment(context.settings(exchange), device))

        for exchange, proof in context.fusable(tg.collectives(graph, tg.Kind.ALL_TO_ALL), prove):
            context.fused(exchange, matmuls=proof.matmuls)
            if isinstance(proof, proofs.SentProduct):
                _fuse_product(context, exchange, proof)
            else:
                _fuse_consumers(context, exchange, proof)


def _fuse_product(context: Context, exchange: tg.Collective, proof: proofs.SentProduct) -> None:
    partial, at, first = proof.partial, proof.partial.place, proof.matmuls[0]
    lefts, rights, epilogue = emit_operands(at, partial)
    received, *kept = context.emit(
        ops.MatmulAllToAll,
        exchange,
        at,
        inputs=lefts,
        weights=rights,
        dtype=exchange.node.meta["val"].dtype,
        epilogue=_for_groups(at, epilogue, first.groups) if any(epilogue) else [],
        fast_accumulation=first.fast_accumulation,
        keep=partial.kept is not None,
        layout=tg.emit_layout(at, proof.chunk),
        outer=tg.emit_size(at, proof.cut.outer),
        inner=tg.emit_size(at, proof.cut.inner),
        by_columns=proof.cut.by_columns,
    )
    tg.replace_reduction(exchange.node, received, proof.result)
    remove_product(partial, kept)


def _fuse_consumers(context: Context, exchange: tg.Collective, proof: proofs.Receivers) -> None:
    at, uses, matrix, keep = exchange.node, proof.uses, proof.uses[0].matrix, proof.read_elsewhere
    sent = tg.view_as_dtype(at, proof.prepare(), matrix.dtypes[0])
    weights, epilogue = [], []
    for use in uses:
        matmul, (*scales, bias) = use.matmul, epilogue_of_use(at, use)
        weights.append(tg.transpose(at, matmul.left_matrix(at)) if use.flipped else matmul.right_matrix(at))
        if bias and tg.count_of(bias) != matmul.shape[2]:
            bias = tg.reshape(at, bias, (matmul.groups, matmul.shape[2]))
        epilogue += _for_groups(at, [*scales, bias], matmul.groups)
    products = context.emit(
        ops.AllToAllMatmul,
        exchange,
        sent=sent,
        weights=weights,
        dtype=matrix.dtypes[1],
        by_columns=proof.by_columns,
        epilogue=epilogue if any(epilogue) else [],
        fast_accumulation=matrix.fast_accumulation,
        keep=keep,
        layout=tg.emit_layout(at, proof.shard.flat),
    )
    # Last to first, since a matmul's addend may be an earlier one.
    for use, product in reversed(list(zip(uses, products, strict=False))):
        replace_matmul(use, product)
    proof.remove_gather(products[-1] if keep else None)


def _for_groups(at: fx.Node, epilogue: list[fx.Node | None], groups: tg.Size) -> list[fx.Node | None]:
    """Give the column scale and the addend one row for each group. The rows of a group are proven to be equal."""

    def first_rows(matrix: fx.Node) -> fx.Node:
        rows, n = tg.shape_of(matrix)
        if rows == 1:
            return tg.expand(at, matrix, (groups, 1, n))
        by_group = tg.emit(at, aten.reshape.default, matrix, [tg.emit_size(at, groups), -1, tg.emit_size(at, n)])
        return tg.contiguous(at, tg.emit(at, aten.slice.Tensor, by_group, 1, 0, 1))

    return [epilogue[0], *(each and first_rows(each) for each in epilogue[1:])] if groups else epilogue
