"""What the passes that fuse a product with the collective after it share."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, ops, proofs

aten = torch.ops.aten

_USUAL_ADDENDS = (torch.bfloat16, torch.float16, torch.float32)


def emit_product(
    context: Context, kind: type[ops.FusedOp], partial: proofs.Partial, order: Any = None, **rest: Any
) -> list[fx.Node]:
    """Add an operator that computes the partial product and sends it. Its layout is `order`, or the input's."""
    at = partial.place
    lefts, rights, epilogue = emit_operands(at, partial)
    return context.emit(
        kind,
        partial.collective,
        at,
        inputs=lefts,
        weights=rights,
        dtype=partial.collective.inputs[0].meta["val"].dtype,
        epilogue=epilogue if any(epilogue) else [],
        fast_accumulation=any(matmul.fast_accumulation for matmul in partial.held.sum.matmuls[:1]),
        keep=partial.kept is not None,
        layout=tg.emit_layout(at, partial.held.map.flat if order is None else order),
        reduction=partial.collective.reduction or "",
        merged=[len(part.matmuls) for part in partial.parts] if partial.parts[1:] else [],
        **rest,
    )


def emit_operands(at: fx.Node, partial: proofs.Partial) -> tuple[list[fx.Node], list[fx.Node], list[fx.Node | None]]:
    """The left and the right matrix of each matmul, and the three tensors of each part's epilogue."""
    matmuls = partial.matmuls
    lefts, rights = [each.left_matrix(at) for each in matmuls], [each.right_matrix(at) for each in matmuls]
    if partial.transposed:
        lefts, rights = [tg.transpose(at, right) for right in rights], [tg.transpose(at, left) for left in lefts]
    epilogue = [tensor for part in partial.parts for tensor in _epilogue(at, part.scales, part.addends, part.shape)]
    for index, part in enumerate(partial.parts):
        if matmul := part.in_blocks:
            rows = tg.emit_block_rows(at, matmul)
            for factor in filter(None, epilogue[3 * index : 3 * index + 2]):  # neither varies by column
                rows = tg.emit(at, aten.mul.Tensor, rows, factor)
            epilogue[3 * index : 3 * index + 2] = rows, tg.emit_block_columns(at, matmul)
    if not matmuls:  # empty views stand for the operands
        whole = tg.reshape(at, partial.held.sum.root, partial.held.shape)
        lefts, rights = ([tg.emit(at, aten.slice.Tensor, whole, dim, 0, 0)] for dim in (1, 0))
    return lefts, rights, epilogue


def remove_product(partial: proofs.Partial, kept: Sequence[fx.Node]) -> None:
    """Once the collective is gone, remove the matmuls, and serve their other readers from the operator's copy."""
    if partial.kept:
        at, root = kept[0].next, partial.held.sum.root
        early = partial.readers_before(at)
        same = tg.rearrange(at, kept[0], tg.shape_of(root), want=partial.kept.flat)
        root.replace_all_uses_with(tg.laid_out_like(at, tg.cast(at, same, root.meta["val"].dtype), root))
        for node in early:
            at.prepend(node)
    tg.erase_unused(partial.nodes)


def _as_matrix(at: fx.Node, extra: proofs.Extra, shape: Sequence[tg.Size]) -> fx.Node:
    """In the product's own order, with a size of one where it does not vary."""
    (rows, columns), varies = shape, extra.varies
    if extra.tensor is None:
        return tg.emit(at, aten.full.default, [1, 1], extra.factor, dtype=torch.float32, device=at.meta["val"].device)
    if varies is proofs.Varies.BY_BOTH and extra.onto:
        tensor = extra.tensor
        if matmul := extra.matmul:  # with a beta of zero, the first operand is not read
            like = tensor.meta["val"]
            unread = tg.emit(at, aten.full.default, [1], 0, dtype=like.dtype, device=like.device)
            tensor = tg.emit(at, aten.addmm.default, unread, matmul.left, matmul.right, beta=0, alpha=matmul.alpha)
        matrix = tg.rearrange(at, tg.expand(at, tensor, extra.onto.shape), shape, have=extra.onto.flat)
    else:
        sizes = (rows if varies is proofs.Varies.BY_ROW else 1, columns if varies is proofs.Varies.BY_COLUMN else 1)
        matrix = tg.reshape(at, extra.tensor, sizes)
    if extra.factor == 1:
        return matrix
    return tg.emit(at, aten.mul.Tensor, tg.cast(at, matrix, torch.float32), extra.factor)


def _epilogue(
    at: fx.Node, scales: Sequence[proofs.Extra], addends: Sequence[proofs.Extra], shape: Sequence[tg.Size]
) -> list[fx.Node | None]:
    """An operator's row scale, column scale and addend, each None if there is none."""

    def folded(extras: Sequence[proofs.Extra], operator: Any, widen: bool) -> fx.Node | None:
        parts = [_as_matrix(at, extra, shape) for extra in extras]
        # Inductor, too, computes a run of pointwise operators in float32.
        parts = [tg.cast(at, part, torch.float32) if widen or len(parts) > 1 else part for part in parts]
        return functools.reduce(functools.partial(tg.emit, at, operator), parts) if parts else None

    by_row = [scale for scale in scales if scale.varies is proofs.Varies.BY_ROW]
    others = [scale for scale in scales if scale.varies is not proofs.Varies.BY_ROW and not scale.only_shrinks]
    if not by_row and len(others) > 1 and others[0].varies is proofs.Varies.NEVER:
        by_row, others = others[:1], others[1:]
    (by_row if by_row or others else others).extend(scale for scale in scales if scale.only_shrinks)
    odd = any(each.tensor is not None and each.tensor.meta["val"].dtype not in _USUAL_ADDENDS for each in addends)
    addend = folded(addends, aten.add.Tensor, widen=odd)
    if addend is not None and tg.shape_of(addend)[1] != shape[1]:
        addend = tg.emit(at, aten.expand.default, addend, [-1, tg.emit_size(at, shape[1])])
    return [folded(by_row, aten.mul.Tensor, widen=True), folded(others, aten.mul.Tensor, widen=True), addend]
