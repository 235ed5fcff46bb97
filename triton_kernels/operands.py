"""Bring matrices into the layouts that tensor descriptors need: rows that start on 16-byte boundaries."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import describe
from .tuning import Tile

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
    padded = like.new_empty(rows, pitch(columns, like.dtype))
    return padded if padded.shape[1] == columns else padded[:, :columns]


def _is_aligned(matrix: torch.Tensor) -> bool:
    stride, step = matrix.stride()
    return step == 1 and stride >= matrix.shape[1] and (stride * matrix.itemsize | matrix.data_ptr()) % 16 == 0


def aligned(matrix: torch.Tensor) -> torch.Tensor:
    return matrix if _is_aligned(matrix) else empty_matrix(*matrix.shape, like=matrix).copy_(matrix)


def packed(matrix: torch.Tensor) -> torch.Tensor:
    """Aligned, with no gap between rows but the padding, which may be read."""
    if _is_aligned(matrix) and matrix.stride(0) == matrix.shape[1]:
        return matrix
    return empty_matrix(*matrix.shape, like=matrix).copy_(matrix)


def describe_weights(weights: Sequence[torch.Tensor], tile: Tile) -> tuple[list[TensorDescriptor], bool]:
    """Descriptors of the right operands, and whether they describe the transposes, as `nn.Linear` stores them."""
    if weights[0].stride(1) != 1:
        return [describe(aligned(weight.T), tile.n, tile.k) for weight in weights], True
    return [describe(aligned(weight), tile.k, tile.n) for weight in weights], False


def three(operands: Sequence[T]) -> list[T | None]:
    return [*operands, *[None] * (MAX_OPERANDS - len(operands))]


def block_ends(lengths: Sequence[int], block: int) -> list[int]:
    """Where each of three operands ends, in blocks, when they are laid end to end."""
    return list(accumulate(ceil_div(length or 0, block) for length in three(lengths)))


def precision(dtype: torch.dtype) -> str:
    """Triton's name for what PyTorch's TF32 setting asks of a matmul at this moment."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
