"""Replace a gather, and the matmuls that read it, with one operator."""

import dataclasses
import math

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, ops, proofs

from .defer import Written, defer
from .scales import pack, remove_scale_gather, rows_of

aten = torch.ops.aten


def fuse_consumers(context: Context, consumers: proofs.Consumers, written: Written) -> None:
    gather, uses, keep, scales = consumers.gather, consumers.uses, consumers.read_elsewhere, written.scales
    consumers.placement.make_ready(scales.gather.inputs if scales else [])
    at, start, matrix = gather.node, gather.node.prev, uses[0].matrix
    consumers.placement.make_ready(consumers.inputs_but_row_scales if scales else consumers.inputs)
    shard = tg.rearrange_as(at, gather.inputs[0], matrix.dtypes[0], consumers.shard.shape, want=consumers.shard.flat)
    if scales:
        shard, uses = pack(at, shard, scales), [dataclasses.replace(use, carries_scales=True) for use in uses]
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
        keep=keep or bool(scales and scales.read_elsewhere),
        layout=[] if scales else tg.emit_layout(at, consumers.shard.flat),
        deferred=deferred,
        scales=scales.shard.shape[2] if scales else 0,
    )
    # Last to first, since a matmul's addend may be an earlier one.
    for use, product in reversed(list(zip(uses, products, strict=False))):
        replace_matmul(use, product)
    gathered = products[-1] if keep else None
    if scales:
        remove_scale_gather(at, products[-1], scales)
        gathered = gathered and rows_of(at, gathered, scales)
    consumers.remove_gather(gathered)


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
    columns = matmul.scales[not use.flipped]
    columns = tg.emit_block_columns(at, matmul) if matmul.blocks else tg.reshape(at, columns, (1, tg.count_of(columns)))
    return [None if use.carries_scales else _row_scale(at, use), columns, bias]


def _row_scale(at: fx.Node, use: proofs.Use) -> fx.Node:
    matmul, rows = use.matmul, use.row_scale
    rows = tg.emit_block_rows(at, matmul) if matmul.blocks else tg.reshape(at, rows, (tg.count_of(rows), 1))
    if (padding := use.matrix.padding) and (matmul.blocks or tg.count_of(rows) != 1):
        count, missing = tg.shape_of(rows)[1], tg.emit_size(at, padding.missing)
        rows = tg.emit(
            at, aten.constant_pad_nd.default, tg.reshape(at, rows, (*padding[:2], count)), [0, 0, 0, missing]
        )
        rows = tg.reshape(at, rows, (math.prod(tg.shape_of(rows)[:2]), count))
    return rows


def replace_matmul(use: proofs.Use, product: fx.Node) -> None:
    matmul, at = use.matmul, use.matmul.node
    if padding := use.matrix.padding:
        product = tg.reshape(at, product, (padding.outer, padding.full, tg.shape_of(product)[1]))
        product = tg.emit(at, aten.slice.Tensor, product, 1, 0, tg.emit_size(at, padding.length))
    product = tg.reshape(at, tg.transpose(at, product) if use.flipped else product, tg.shape_of(at))
    if matmul.alpha != 1 and use.matrix.form != "G @ W":
        product = tg.emit(at, aten.mul.Tensor, product, matmul.alpha)
    if matmul.addend is not None and use.bias is None:
        total = tg.emit(at, aten.add.Tensor, product, matmul.addend, alpha=matmul.beta)
        product = tg.cast(at, total, at.meta["val"].dtype)  # a float8 matmul's bias has a dtype of its own
    tg.replace(at, tg.laid_out_like(at, product, at))
