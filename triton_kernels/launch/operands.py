"""Bring matrices into the layouts that tensor descriptors need: rows that start on 16-byte boundaries."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..device.epilogue import BlockScales, Extras
from . import Aligned, ceil_div, describe, is_aligned
from .products import Epilogue

T = TypeVar("T")
Vectors = tuple[tuple[torch.Tensor, int, int, int], ...]  # see `Extras`

# Triton 3.6 cannot launch with a tuple of descriptors, so the kernels name three: enough for q, k and v.
MAX_OPERANDS = 3


def row_bytes(columns: int, dtype: torch.dtype) -> int:
    """The length of a row, padded to whole 16-byte vectors."""
    return ceil_div(columns * dtype.itemsize, 16) * 16


def empty_matrix(rows: int, columns: int, like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    padding = -columns % (16 // (dtype or like.dtype).itemsize)
    matrix = like.new_empty((rows, columns + padding), dtype=dtype)
    return matrix[:, :columns] if padding else matrix


def _copied(matrix: torch.Tensor) -> torch.Tensor:
    copy = empty_matrix(matrix.shape[:-1].numel(), matrix.shape[-1], matrix)
    return (copy if matrix.dim() == 2 else copy.unflatten(0, matrix.shape[:2])).copy_(matrix)


def aligned(matrix: torch.Tensor) -> torch.Tensor:
    return matrix if is_aligned(matrix) else _copied(matrix)


def packed(matrix: torch.Tensor) -> torch.Tensor:
    """Aligned, with no gap between rows but the padding, which may be read."""
    return matrix if is_aligned(matrix) and matrix.stride(0) == matrix.shape[1] else _copied(matrix)


def describe_weights(weights: Sequence[torch.Tensor], k: int, n: int) -> tuple[list[TensorDescriptor], bool]:
    """Descriptors of the right operands, and whether they describe the transposes, as `nn.Linear` stores them."""
    if weights[0].stride(-1) == 1 and weights[0].itemsize > 1:  # tensor cores read float8 only along the contraction
        return [describe(aligned(weight), k, n) for weight in weights], False
    return [describe(aligned(weight.mT), n, k) for weight in weights], True


def three(operands: Sequence[T]) -> list[T | None]:
    return [*operands, *[None] * (MAX_OPERANDS - len(operands))]


@functools.lru_cache(maxsize=4096)
def block_ends(lengths: tuple[int, ...], block: int) -> tuple[int, ...]:
    """Where each of three operands ends, in blocks, when they are laid end to end."""
    return tuple(accumulate(ceil_div(length or 0, block) for length in three(lengths)))


def _stride(tensor: torch.Tensor, dim: int) -> int:
    """Along an axis that may be broadcast."""
    return tensor.stride(dim) if tensor.dim() >= -dim and tensor.shape[dim] > 1 else 0


def _vectors(matrices: Sequence[torch.Tensor | None], lengths: Sequence[int], dim: int) -> Vectors:
    present = [matrix for matrix in matrices if matrix is not None]
    if not present:
        return ()
    dtype = present[0].dtype
    if dtype.itemsize == 1 or any(matrix.dtype != dtype for matrix in present):
        return _vectors([matrix if matrix is None else matrix.float() for matrix in matrices], lengths, dim)
    return tuple(
        (present[0], 0, 0, 0) if matrix is None else (matrix, length, _stride(matrix, dim), _stride(matrix, -3))
        for matrix, length in zip(matrices, lengths, strict=True)
    )


def _block_scales(rows: torch.Tensor, columns: torch.Tensor) -> BlockScales:
    strides = _stride(columns, -3), _stride(columns, -1), _stride(columns, -2)
    return BlockScales(rows, len(rows), rows.stride(0), rows.stride(1), columns, *strides)


def describe_epilogues(epilogues: Sequence[Epilogue], m: int, widths: Sequence[int]) -> Extras:
    """Only a lone product may have a whole matrix for its addend."""
    _, row_scales, column_scales, addends, _ = zip(*epilogues, strict=True)
    scales, blocks = (_vectors(row_scales, [m] * len(widths), -2), _vectors(column_scales, widths, -1)), ()
    if epilogues[0].in_blocks:
        scales, blocks = ((), ()), tuple(map(_block_scales, row_scales, column_scales))  # type: ignore[assignment]
    if (addend := addends[0]) is None or addend.shape[-2] <= 1:
        return Extras(*scales, _vectors(addends, widths, -1), (), blocks)
    addend = aligned((addend if addend.itemsize in (2, 4) else addend.float()).expand(m, widths[0]))
    vectors, pitch = row_bytes(widths[0], addend.dtype) // 16, addend.stride(0) * addend.itemsize // 16
    return Extras(*scales, (), Aligned(addend, m, vectors, pitch), blocks)


def dtypes_in(extras: Extras) -> list[torch.dtype | None]:
    *vectors, addend, _ = extras
    return [*(each[0][0].dtype if each else None for each in vectors), addend.matrix.dtype if addend else None]


def is_promoted(dtype: torch.dtype, epilogue: Epilogue) -> bool:
    return dtype.itemsize == 1 and (epilogue.in_blocks or not epilogue.fast_accumulation)
