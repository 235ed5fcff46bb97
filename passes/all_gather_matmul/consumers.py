"""Replace a gather, and the matmuls that read it, with one operator."""

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, ops, proofs

from .defer import Written, defer

aten = torch.ops.aten


def fuse_consumers(context: Context, consumers: proofs.Consumers, written: Written) -> None:
    gather, uses, keep = consumers.gather, consumers.uses, consumers.read_elsewhere
    at, start, matrix = gather.node, gather.node.prev, uses[0].matrix
    consumers.placement.make_ready(consumers.inputs)
    shard = tg.rearrange_as(at, gather.inputs[0], matrix.dtypes[0], consumers.shard.shape, want=consumers.shard.flat)
    weights = [_weight(at, use) for use in uses]
    deferred = defer(context, written, gather, start)
    epilogue = [tensor for use in uses for tensor in epilogue_of_use(at, use)]
    products = context.emit(
        ops.AllGatherMatmul,
        gather,
        shard=shard,
        weights=weights,
        dtype=matrix.dtypes[1],
        epilogue=epilogue if any(epilogue) else [],
        fast_accumulation=matrix.fast_accumulation,
        form=matrix.form,
        keep=keep,
        layout=tg.emit_layout(at, consumers.shard.flat),
        deferred=deferred,
    )
    # Last to first, since a matmul's addend may be an earlier one.
    for use, product in reversed(list(zip(uses, products, strict=False))):
        replace_matmul(use, product)
    consumers.remove_gather(products[-1] if keep else None)


def _weight(at: fx.Node, use: proofs.Use) -> fx.Node:
    weight = use.matmul.right_matrix(at) if use.side == "left" else use.matmul.left_matrix(at)
    return tg.transpose(at, weight) if use.flipped else weight


def epilogue_of_use(at: fx.Node, use: proofs.Use) -> list[fx.Node | None]:
    matmul, bias = use.matmul, use.bias and tg.reshape(at, use.bias, (1, tg.count_of(use.bias)))
    if matmul.alpha != 1 and use.matrix.form == "G @ W":
        device = at.meta["val"].device
        return [None, tg.emit(at, aten.full.default, [1, 1], matmul.alpha, dtype=torch.float32, device=device), bias]
    if not matmul.scales:
        return [None, None, bias]
    rows, columns = matmul.scales[:: -1 if use.flipped else 1]
    if (padding := use.matrix.padding) and tg.count_of(rows) != 1:
        missing = tg.emit_size(at, padding.missing)
        rows = tg.emit(at, aten.constant_pad_nd.default, tg.reshape(at, rows, padding[:2]), [0, missing])
    return [tg.reshape(at, rows, (tg.count_of(rows), 1)), tg.reshape(at, columns, (1, tg.count_of(columns))), bias]


def replace_matmul(use: proofs.Use, product: fx.Node) -> None:
    matmul, at = use.matmul, use.matmul.node
    if padding := use.matrix.padding:
        product = tg.reshape(at, product, (padding.outer, padding.full, tg.shape_of(product)[1]))
        product = tg.emit(at, aten.slice.Tensor, product, 1, 0, tg.emit_size(at, padding.length))
    product = tg.reshape(at, tg.transpose(at, product) if use.flipped else product, tg.shape_of(at))
    if matmul.alpha != 1 and use.matrix.form != "G @ W":
        product = tg.emit(at, aten.mul.Tensor, product, matmul.alpha)
    if matmul.addend is not None and use.bias is None:
        product = tg.emit(at, aten.add.Tensor, product, matmul.addend, alpha=matmul.beta)
    tg.replace(at, tg.laid_out_like(at, product, at))
