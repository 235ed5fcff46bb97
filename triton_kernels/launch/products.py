"""What a fused operator multiplies, and the same product in plain PyTorch."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from ..device.epilogue import SCALE_BLOCK as _SCALE_BLOCK
from . import is_aligned

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_BLOCK = _SCALE_BLOCK.value

# cuBLAS's float8 matmuls. Their names are private to PyTorch, so the operators supply them.
scaled_mm: Any = None
block_scaled_mm: Any = None

_CUDA = tuple(map(int, (torch.version.cuda or "0").split(".")))
_capability = functools.cache(torch.cuda.get_device_capability)

# Left and right operands, whose products are summed. Scaled float8 operands come one term at a time. A right operand
# of `[groups, k, n]` has a matrix for each group of consecutive rows.
Terms = Sequence[tuple[torch.Tensor, torch.Tensor]]


class Epilogue(NamedTuple):
    """A product is stored as `(product * row_scale * column_scale + addend).to(dtype)`, computed in float32.

    The scales of float8 operands deeper than 128 may instead be for blocks: `[m, k / 128]` and `[k / 128, n / 128]`,
    rounded up. With groups, the column scale and the addend, which is then one row, have the group as their first axis.
    """

    dtype: torch.dtype
    row_scale: torch.Tensor | None = None  # float32, `[m, 1]` or `[1, 1]`
    column_scale: torch.Tensor | None = None  # float32, `[1, n]` or `[1, 1]`
    addend: torch.Tensor | None = None  # any float, `[m, n]` or `[1, n]`, with any strides
    fast_accumulation: bool = False  # float8 products may stay in the tensor cores' short accumulator

    @property
    def scaled(self) -> bool:
        return self.row_scale is not None or self.column_scale is not None

    @property
    def in_blocks(self) -> bool:
        return self.row_scale is not None and self.row_scale.shape[1] > 1

    def group(self, index: int) -> "Epilogue":
        column_scale, addend = (x if x is None else x[index] for x in (self.column_scale, self.addend))
        return self._replace(column_scale=column_scale, addend=addend)

    def columns(self, start: int, stop: int) -> "Epilogue":
        """`start` is a multiple of 128."""
        dtype, row_scale, column_scale, addend, fast_accumulation = self
        if column_scale is not None and self.in_blocks:
            column_scale = column_scale[:, start // SCALE_BLOCK : -(-stop // SCALE_BLOCK)]
        elif column_scale is not None and column_scale.shape[1] > 1:
            column_scale = column_scale[:, start:stop]
        addend = addend if addend is None or addend.shape[1] == 1 else addend[:, start:stop]
        return Epilogue(dtype, row_scale, column_scale, addend, fast_accumulation)

    def rows(self, start: int, stop: int) -> "Epilogue":
        dtype, row_scale, column_scale, addend, fast_accumulation = self
        row_scale, addend = (x if x is None or x.shape[0] == 1 else x[start:stop] for x in (row_scale, addend))
        return Epilogue(dtype, row_scale, column_scale, addend, fast_accumulation)


def epilogue_of(tensors: Sequence[torch.Tensor | None], dtype: torch.dtype, fast: bool, index: int = 0) -> Epilogue:
    """From a row scale, a column scale and an addend for each product, or from nothing."""
    row_scale, column_scale, addend = tensors[3 * index : 3 * index + 3] or (None, None, None)
    return Epilogue(dtype, row_scale, column_scale, addend, fast)


def suits_cublas(a: torch.Tensor, b: torch.Tensor, epilogue: Epilogue) -> bool:
    """Whether cuBLAS computes this product with its scales. For float8, the rules that hold on every chip."""
    dtype, addend = epilogue.dtype, epilogue.addend
    if addend is not None and addend.dtype != dtype:
        return False
    if a.itemsize > 1:
        return a.dtype == dtype and not epilogue.scaled
    if not (a.is_cuda and a.dtype in FLOAT8 and b.dtype in FLOAT8) or a.dtype == b.dtype == torch.float8_e5m2:
        return False
    if not (a.numel() and b.numel()) or (b.shape[0] | b.shape[1]) % 16 or _capability(a.device) < (8, 9):
        return False
    if _per_tensor(epilogue):
        return dtype.itemsize > 1
    if epilogue.in_blocks:
        exists = _capability(a.device) == (9, 0) and _CUDA >= (12, 9)
        fits = a.dtype == torch.float8_e4m3fn or not (b.shape[0] % (4 * SCALE_BLOCK) or b.shape[1] % SCALE_BLOCK)
        return exists and fits and b.dtype == torch.float8_e4m3fn and dtype.itemsize > 1
    return dtype == torch.bfloat16 and b.dtype == torch.float8_e4m3fn


def _per_tensor(epilogue: Epilogue) -> bool:
    return all(scale is None or scale.numel() == 1 for scale in (epilogue.row_scale, epilogue.column_scale))


def _dense(matrix: torch.Tensor) -> torch.Tensor:
    """With the very strides that `scaled_mm` checks, which a contiguous tensor need not have along an axis of one."""
    if matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % 16 == 0:
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)


def _in_blocks(a: torch.Tensor, b: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, out: torch.Tensor) -> None:
    """cuBLAS takes rows in fours, and so also the scales of a block of columns."""
    if missing := -len(a) % 4:
        a, rows = pad(a.view(torch.uint8), (0, 0, 0, missing)).view(a.dtype), pad(rows, (0, 0, 0, missing))
        _in_blocks(a, b, rows, columns, taller := out.new_empty(len(a), out.shape[1]))
        out.copy_(taller[:-missing])
    else:
        columns = pad(columns.T, (0, -len(columns) % 4)) if len(columns) % 4 else columns.T
        block_scaled_mm(a, b, _dense(rows.T).T, _dense(columns).T, out)


def _in_float8(a: torch.Tensor, b: torch.Tensor, epilogue: Epilogue, out: torch.Tensor) -> torch.Tensor:
    dtype, row_scale, column_scale, addend, fast_accumulation = epilogue
    a, b = a if is_aligned(a) else _dense(a), _dense(b.T).T  # rows may have gaps, such as those where their scales lie
    if epilogue.in_blocks:
        _in_blocks(a, b, row_scale, column_scale, out)  # type: ignore[arg-type]
    else:
        shapes = ((1, 1), (1, 1)) if _per_tensor(epilogue) else ((a.shape[0], 1), (1, b.shape[1]))
        pairs, bias = zip((row_scale, column_scale), shapes, strict=True), None
        scales = [a.new_ones(size, dtype=torch.float32) if x is None else _dense(x.expand(size)) for x, size in pairs]
        if addend is not None and addend.shape == (1, b.shape[1]) and dtype != torch.float32:
            bias, addend = _dense(addend)[0], None
        scaled_mm(a, b, *scales, bias, None, dtype, fast_accumulation, out=out)
    return out if addend is None else out.add_(addend)


def _in_float32(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not a.is_cuda or a.dtype == torch.float32:
        return a.float() @ b.float()
    if a.itemsize == 1:
        a, b = a.bfloat16(), b.bfloat16()
    return torch.mm(a, b, out_dtype=torch.float32)


def unscaled(terms: Terms, epilogue: Epilogue) -> tuple[Terms, Epilogue]:
    """The same product, with its scales for blocks multiplied into float32 operands."""
    ((a, b),), (dtype, row_scale, column_scale, addend, _) = terms, epilogue
    assert row_scale is not None
    assert column_scale is not None
    k, n = b.shape[-2:]
    a = a.float() * row_scale.repeat_interleave(SCALE_BLOCK, 1)[:, :k]
    b = b.float() * column_scale.repeat_interleave(SCALE_BLOCK, -2).repeat_interleave(SCALE_BLOCK, -1)[..., :k, :n]
    return [(a, b)], Epilogue(dtype, addend=addend)


def multiply_in_turn(terms: Terms, epilogue: Epilogue, ends: Sequence[int], out: torch.Tensor) -> torch.Tensor:
    """One matmul for each group of rows."""
    for index, (start, stop) in enumerate(pairwise([0, *ends])):
        own = [(a[start:stop], b[index]) for a, b in terms]
        multiply(own, epilogue.group(index).rows(start, stop), out[start:stop])
    return out


def _in_equal_groups(terms: Terms, epilogue: Epilogue, out: torch.Tensor) -> torch.Tensor:
    ((a, b), *rest), addend = terms, epilogue.addend
    shape = (len(b), len(a) // len(b))
    if rest or a.itemsize == 1 or not suits_cublas(a, b, epilogue):
        return multiply_in_turn(terms, epilogue, [shape[1] * (index + 1) for index in range(len(b))], out)
    a, batch = a.unflatten(0, shape), out.unflatten(0, shape)
    torch.bmm(a, b, out=batch) if addend is None else torch.baddbmm(addend, a, b, out=batch)
    return out


def multiply(terms: Terms, epilogue: Epilogue, out: torch.Tensor | None = None) -> torch.Tensor:
    """Any groups are equally tall."""
    (a, b), *rest = terms
    addend = epilogue.addend
    if out is None:
        out = a.new_empty((a.shape[0], b.shape[-1]), dtype=epilogue.dtype)
    if b.dim() == 3:
        return _in_equal_groups(terms, epilogue, out)
    if not (a.shape[1] or rest or addend is None or epilogue.scaled):
        return out.copy_(addend)
    by_cublas = suits_cublas(a, b, epilogue)
    if by_cublas and a.itemsize == 1 and not rest:
        if out.is_contiguous() and out.data_ptr() % 16 == 0:
            return _in_float8(a, b, epilogue, out)
        return out.copy_(_in_float8(a, b, epilogue, out.new_empty(out.shape)))
    # A running sum in float16 can overflow where the whole sum does not.
    if by_cublas and a.itemsize > 1 and not (rest and a.dtype == torch.float16):
        torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)
        for term in rest:
            out.addmm_(*term)
        return out
    if epilogue.in_blocks:
        return multiply(*unscaled(terms, epilogue), out)
    total = _in_float32(a, b)
    for term in rest:
        total += _in_float32(*term)
    for scale in (epilogue.row_scale, epilogue.column_scale):
        if scale is not None:
            total *= scale
    return out.copy_(total if addend is None else total.add_(addend))
