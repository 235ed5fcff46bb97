"""Matmuls in plain PyTorch on groups of rows whose sizes only the device knows.

In bfloat16 and float8, with rows of whole 16-byte vectors, a GPU runs PyTorch's grouped matmul. Otherwise the host
reads where the groups end.
"""

from itertools import pairwise

import torch
from torch.nn.functional import grouped_mm

from . import operands
from .products import Epilogue, Terms, multiply_in_turn, unscaled


def _suits_grouped_mm(a: torch.Tensor, *sizes: int) -> bool:
    narrow = a.dtype == torch.bfloat16 or a.itemsize == 1
    return a.is_cuda and narrow and len(a) > 0 and all(size > 0 and size % 8 == 0 for size in sizes)


def _usable(operand: torch.Tensor) -> torch.Tensor:
    operand = operand.bfloat16()
    return operands.aligned(operand) if operand.stride(-1) == 1 else operands.aligned(operand.mT).mT


def groups_of_rows(ends: torch.Tensor, rows: int) -> torch.Tensor:
    """Each row's group. Rows past the last get the number of groups."""
    return torch.bucketize(torch.arange(rows, dtype=ends.dtype, device=ends.device), ends, right=True)


def multiply_ragged(terms: Terms, epilogue: Epilogue, ends: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Rows of `out` past the last group's are left with arbitrary bits."""
    if not all(_suits_grouped_mm(a, *b.shape[1:]) for a, b in terms):
        return multiply_in_turn(terms, epilogue, ends.tolist(), out)
    terms, epilogue = unscaled(terms, epilogue) if epilogue.in_blocks else (terms, epilogue)
    total, *others = [grouped_mm(_usable(a), _usable(b), offs=ends) for a, b in terms]
    _, row_scale, column_scale, addend, _ = epilogue
    for other in others:
        total += other
    if column_scale is not None or addend is not None:
        groups = groups_of_rows(ends, len(out)).clamp_(max=len(ends) - 1)
        total = total if column_scale is None else total * column_scale[groups, 0]
    if addend is None:
        return out.copy_(total) if row_scale is None else torch.mul(total, row_scale, out=out)
    return torch.add(total if row_scale is None else total * row_scale, addend[groups, 0], out=out)


def contract_ragged(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`a.T @ b` for each group of their rows, as a weight's gradient is."""
    if _suits_grouped_mm(a, a.shape[1], b.shape[1]):
        return grouped_mm(operands.aligned(a).T, operands.aligned(b), offs=ends)
    return torch.stack([a[start:stop].T @ b[start:stop] for start, stop in pairwise([0, *ends.tolist()])])
