"""Bring matrices into the layouts that tensor descriptors need: rows that start on 16-byte boundaries."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import describe

T = TypeVar("T")

# Triton 3.6 cannot launch with a tuple of descriptors, so the kernels name three: enough for q, k and v.
MAX_OPERANDS = 3


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def row_vectors(columns: int, dtype: torch.dtype) -> int:
    """The length of a padded row, in 16-byte vectors."""
    return ceil_div(columns * dtype.itemsize, 16)


def pitch(columns: int, dtype: torch.dtype) -> int:
    """The length of a padded row, in elements."""
    return row_vectors(columns, dtype) * 16 // dtype.itemsize


def empty_matrix(rows: int, columns: int, like: torch.Tensor) -> torch.Tensor:
    padded = pitch(columns, like.dtype)
    return like.new_empty((rows, columns)) if padded == columns else like.new_empty((rows, padded))[:, :columns]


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


def describe_weights(
    weights: Sequence[torch.Tensor], block_k: int, blocks_n: Sequence[int]
) -> tuple[list[TensorDescriptor], bool]:
    """Descriptors of the right operands, and whether they describe the transposes, as `nn.Linear` stores them."""
    pairs = zip(weights, blocks_n, strict=True)
    if weights[0].stride(1) == 1:
        return [describe(aligned(weight), block_k, block_n) for weight, block_n in pairs], False
    return [
        describe(weight if _is_aligned(weight, 1) else _copied(weight.T).T, block_n, block_k, transposed=True)
        for weight, block_n in pairs
    ], True


def three(operands: Sequence[T]) -> list[T | None]:
    return [*operands, *[None] * (MAX_OPERANDS - len(operands))]


def block_ends(lengths: Sequence[int], block: int) -> list[int]:
    """Where each of three operands ends, in blocks, when they are laid end to end."""
    return list(accumulate(ceil_div(length or 0, block) for length in three(lengths)))


def precision(dtype: torch.dtype) -> str:
    """Triton's name for what PyTorch's TF32 setting asks of a matmul at this moment."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
