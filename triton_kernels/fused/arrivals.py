"""Matmuls on a matrix whose rows are still arriving: what the gather, the all-to-all and the dispatch share."""

from collections.abc import Sequence
from typing import Any

import torch

from ..device.state import Call
from ..device.tiles import in_sequence
from ..launch import Chip, ceil_div, operands, tuning
from ..launch.operands import MAX_OPERANDS
from ..launch.products import Epilogue
from ..launch.steps import Step
from ..transports import rows
from .matmul import Matmul, Ragged, groups_of

Weights = Sequence[torch.Tensor]
Results = tuple[torch.Tensor, list[torch.Tensor]]  # the matrix, and the products with the first few weights


def fusable(chip: Chip, dtype: torch.dtype, weights: Weights, epilogues: Sequence[Epilogue]) -> int:
    """How many of the first weights one launch takes. An uneven split can leave a weight with no columns."""
    if not (weights and chip.multiplies(dtype) and chip.multiplies(weights[0].dtype)):
        return 0
    first = (weights[0].dtype, weights[0].shape[:-2], epilogues[0].in_blocks)
    for index, (weight, epilogue) in enumerate(zip(weights[:MAX_OPERANDS], epilogues, strict=False)):
        if (weight.dtype, weight.shape[:-2], epilogue.in_blocks) != first or not weight.shape[-1]:
            return index
        if epilogue.dtype.itemsize == 1 or (epilogue.addend is not None and epilogue.addend.shape[-2] > 1):
            return index
    return min(len(weights), MAX_OPERANDS)


def side_by_side(
    chip: Chip,
    call: Call,
    left: torch.Tensor,
    weights: Weights,
    epilogues: Sequence[Epilogue],
    tile: tuning.Tile,
    gated: bool = False,
) -> Matmul:
    """`left @ weight` for each weight, or their SwiGLU, in new memory."""
    (m, k), widths = left.shape, tuple([weight.shape[-1] for weight in weights])
    products = [operands.empty_matrix(m, width, left, epilogues[0].dtype) for width in widths[gated:]]
    _, shares, programs, _ = tuning.schedule(chip, tile, m, widths, k)
    if weights[0].dim() == 3:
        scratch = None
    elif shares > 1:
        scratch = left.new_empty(programs * tile.m * tile.n, dtype=torch.float32)
    else:  # a kernel that has no tile to share still takes a pointer, so that new sizes compile nothing
        scratch = call.slot.view(torch.float32)
    return Matmul(tile, [left], weights, products, epilogues[gated:], scratch=scratch, gated=gated)


def plan(
    chip: Chip,
    call: Call,
    way: Any,
    source: rows.Source,
    sent: torch.Tensor,
    matrix: torch.Tensor,
    weights: Weights,
    epilogues: Sequence[Epilogue],
    ragged: Ragged | None = None,
    head: int = 0,
    gated: bool = False,
) -> tuple[list[Step], list[torch.Tensor]]:
    """Pull the matrix's rows, beside the matmuls that a kernel takes. Returns their products too.

    The first `head` elements of a row are not multiplied. If two weights are `gated` and the tile suits that, the one
    product is their SwiGLU.
    """
    m, block, count = len(matrix), tuning.block_rows(chip), fusable(chip, matrix.dtype, weights, epilogues)
    groups, blocks, height = groups_of(chip, m, weights[0] if count else None, ragged)
    first_block = min(call.rank * source.inner, groups.rows - 1) // block if way is rows.BY_ROWS else 0
    first_segment = call.rank if way is rows.BY_COLUMNS else 0
    if not count:
        order = in_sequence(ceil_div(m, block), first_block, call.ranks)
        transport = rows.in_bulk(chip, way, source, sent, matrix, groups, order, first_segment)
        return [transport.alone(chip, call)], []
    left, weights, epilogues = matrix[:, head:] if head else matrix, weights[:count], epilogues[:count]
    widths, promoted = tuple([weight.shape[-1] for weight in weights]), operands.is_promoted(left.dtype, epilogues[0])
    tile = tuning.choose_tile(chip, left.itemsize, height, widths, promoted, left.shape[1] * (weights[0].dim() == 2))
    step_bytes = tile.k * left.itemsize
    if source.segment % step_bytes or epilogues[0].in_blocks:
        first_segment = 0
    order = in_sequence(blocks, first_block, tuning.gather_band(chip, tile, height // call.ranks, widths))
    matmul = side_by_side(chip, call, left, weights, epilogues, tile, gated and tile.panels == count == 2)
    matmul = matmul._replace(groups=groups, first_step=first_segment * source.segment // step_bytes, head=head)
    transport = rows.in_bulk(chip, way, source, sent, matrix, groups, order, first_segment)
    return [matmul.beside(chip, call, transport)], list(matmul.results)
