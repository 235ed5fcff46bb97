"""Bring matrices into the layouts that tensor descriptors need: rows that start on 16-byte boundaries."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..device.epilogue import Extras
from . import Aligned, ceil_div, describe
from .products import Epilogue

T = TypeVar("T")
Vectors = tuple[tuple[torch.Tensor, int, int], ...]  # for each product: a vector, its length and its stride

# Triton 3.6 cannot launch with a tuple of descriptors, so the kernels name three: enough for q, k and v.
MAX_OPERANDS = 3


def row_bytes(columns: int, dtype: torch.dtype) -> int:
    """The length of a row, padded to whole 16-byte vectors."""
    return ceil_div(columns * dtype.itemsize, 16) * 16


def empty_matrix(rows: int, columns: int, like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    padding = -columns % (16 // (dtype or like.dtype).itemsize)
    matrix = like.new_empty((rows, columns + padding), dtype=dtype)
    return matrix[:, :columns] if padding else matrix


def _is_aligned(matrix: torch.Tensor, dim: int = 0) -> bool:
    """Whether the slices along `dim` are dense, and each starts on a 16-byte boundary."""
    strides = matrix.stride()
    dense = strides[1 - dim] == 1 and strides[dim] >= matrix.shape[1 - dim]
    return dense and (strides[dim] * matrix.itemsize | matrix.data_ptr()) % 16 == 0


def _copied(matrix: torch.Tensor) -> torch.Tensor:
    return empty_matrix(matrix.shape[0], matrix.shape[1], matrix).copy_(matrix)


def aligned(matrix: torch.Tensor) -> torch.Tensor:
    return matrix if _is_aligned(matrix) else _copied(matrix)


def packed(matrix: torch.Tensor) -> torch.Tensor:
    """Aligned, with no gap between rows but the padding, which may be read."""
    return matrix if _is_aligned(matrix) and matrix.stride(0) == matrix.shape[1] else _copied(matrix)


def describe_weights(weights: Sequence[torch.Tensor], k: int, n: int) -> tuple[list[TensorDescriptor], bool]:
    """Descriptors of the right operands, and whether they describe the transposes, as `nn.Linear` stores them."""
    if weights[0].stride(1) == 1 and weights[0].itemsize > 1:  # tensor cores read float8 only along the contraction
        return [describe(aligned(weight), k, n) for weight in weights], False
    usable = [weight if _is_aligned(weight, 1) else _copied(weight.T).T for weight in weights]
    return [describe(weight, n, k, transposed=True) for weight in usable], True


def three(operands: Sequence[T]) -> list[T | None]:
    return [*operands, *[None] * (MAX_OPERANDS - len(operands))]


@functools.lru_cache(maxsize=4096)
def block_ends(lengths: tuple[int, ...], block: int) -> tuple[int, ...]:
    """Where each of three operands ends, in blocks, when they are laid end to end."""
    return tuple(accumulate(ceil_div(length or 0, block) for length in three(lengths)))


def _vectors(matrices: Sequence[torch.Tensor | None], lengths: Sequence[int], dim: int) -> Vectors:
    present = [matrix for matrix in matrices if matrix is not None]
    if not present:
        return ()
    dtype = present[0].dtype
    if dtype.itemsize == 1 or any(matrix.dtype != dtype for matrix in present):
        return _vectors([matrix if matrix is None else matrix.float() for matrix in matrices], lengths, dim)
    return tuple(
        (present[0], 0, 0) if matrix is None else (matrix, length, matrix.stride(dim) if matrix.shape[dim] > 1 else 0)
        for matrix, length in zip(matrices, lengths, strict=True)
    )


def describe_epilogues(epilogues: Sequence[Epilogue], m: int, widths: Sequence[int]) -> Extras:
    """Only a lone product may have a whole matrix for its addend."""
    _, row_scales, column_scales, addends, _ = zip(*epilogues, strict=True)
    scales = _vectors(row_scales, [m] * len(widths), 0), _vectors(column_scales, widths, 1)
    if (addend := addends[0]) is None or len(addend) <= 1:
        return Extras(*scales, _vectors(addends, widths, 1), ())
    addend = aligned((addend if addend.itemsize in (2, 4) else addend.float()).expand(m, widths[0]))
    vectors, pitch = row_bytes(widths[0], addend.dtype) // 16, addend.stride(0) * addend.itemsize // 16
    return Extras(*scales, (), Aligned(addend, m, vectors, pitch))


def dtypes_in(extras: Extras) -> list[torch.dtype | None]:
    *vectors, addend = extras
    return [*(each[0][0].dtype if each else None for each in vectors), addend.matrix.dtype if addend else None]


def is_promoted(dtype: torch.dtype, epilogue: Epilogue) -> bool:
    return dtype.itemsize == 1 and not epilogue.fast_accumulation
