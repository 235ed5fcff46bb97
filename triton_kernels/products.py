"""What a fused operator multiplies, and the same product in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import ScalingType, scaled_mm

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

# Left and right operands, whose products are summed. Scaled float8 operands come one term at a time.
Terms = Sequence[tuple[torch.Tensor, torch.Tensor]]


class Epilogue(NamedTuple):
    """A product is stored as `(product * row_scale * column_scale + addend).to(dtype)`, computed in float32."""

    dtype: torch.dtype
    row_scale: torch.Tensor | None = None  # float32, `[m, 1]` or `[1, 1]`
    column_scale: torch.Tensor | None = None  # float32, `[1, n]` or `[1, 1]`
    addend: torch.Tensor | None = None  # any float, `[m, n]` or `[1, n]`, with any strides
    fast_accumulation: bool = False  # float8 products may stay in the tensor cores' short accumulator

    @property
    def scaled(self) -> bool:
        return self.row_scale is not None or self.column_scale is not None


def _cublas_scales(a: torch.Tensor, b: torch.Tensor, epilogue: Epilogue) -> bool:
    """Whether `scaled_mm` takes this product. Of its many rules, these hold on every chip that has float8."""
    if not (a.is_cuda and a.dtype in FLOAT8 and b.dtype in FLOAT8) or a.dtype == b.dtype == torch.float8_e5m2:
        return False
    if not (a.numel() and b.numel()) or (b.shape[0] | b.shape[1]) % 16 or torch.cuda.get_device_capability() < (8, 9):
        return False
    if _per_tensor(epilogue):
        return epilogue.dtype.itemsize > 1
    return epilogue.dtype == torch.bfloat16 and b.dtype == torch.float8_e4m3fn


def _per_tensor(epilogue: Epilogue) -> bool:
    return all(scale is None or scale.numel() == 1 for scale in (epilogue.row_scale, epilogue.column_scale))


def _dense(matrix: torch.Tensor) -> torch.Tensor:
    """With the very strides that `scaled_mm` checks, which a contiguous tensor need not have along an axis of one."""
    if matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % 16 == 0:
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)


def _in_float8(a: torch.Tensor, b: torch.Tensor, epilogue: Epilogue, bias: torch.Tensor | None) -> torch.Tensor:
    per_tensor = _per_tensor(epilogue)
    shapes = ((1, 1), (1, 1)) if per_tensor else ((len(a), 1), (1, b.shape[1]))
    left, right = (
        a.new_ones(shape, dtype=torch.float32) if scale is None else _dense(scale.expand(shape))
        for scale, shape in zip((epilogue.row_scale, epilogue.column_scale), shapes, strict=True)
    )
    recipe = ScalingType.TensorWise if per_tensor else ScalingType.RowWise
    return scaled_mm(
        *(_dense(a), _dense(b.T).T, left, recipe, right, recipe),
        bias=None if bias is None else _dense(bias)[0],
        output_dtype=epilogue.dtype,
        use_fast_accum=epilogue.fast_accumulation,
    )


def _in_float32(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not a.is_cuda or a.dtype == torch.float32:
        return a.float() @ b.float()
    if a.itemsize == 1:
        a, b = a.bfloat16(), b.bfloat16()
    return torch.mm(a, b, out_dtype=torch.float32)


def multiply(terms: Terms, epilogue: Epilogue, out: torch.Tensor | None = None) -> torch.Tensor:
    (a, b), *rest = terms
    addend = epilogue.addend
    bias = addend is None or (addend.shape == (1, b.shape[1]) and addend.dtype == epilogue.dtype != torch.float32)
    if bias and not rest and _cublas_scales(a, b, epilogue):
        product = _in_float8(a, b, epilogue, addend)
        return product if out is None else out.copy_(product)
    if out is None:
        out = a.new_empty((a.shape[0], b.shape[1]), dtype=epilogue.dtype)
    if (
        a.dtype == out.dtype
        and a.itemsize > 1
        and not epilogue.scaled
        and (addend is None or addend.dtype == out.dtype)
    ):
        torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)
        for term in rest:
            out.addmm_(*term)
        return out
    total = _in_float32(a, b)
    for term in rest:
        total += _in_float32(*term)
    for scale in (epilogue.row_scale, epilogue.column_scale):
        if scale is not None:
            total *= scale
    return out.copy_(total if addend is None else total.add_(addend))
