"""What a fused operator multiplies, and the same product in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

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


def _in_float32(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not a.is_cuda or a.dtype == torch.float32:
        return a.float() @ b.float()
    if a.itemsize == 1:
        a, b = a.bfloat16(), b.bfloat16()
    return torch.mm(a, b, out_dtype=torch.float32)


def multiply(terms: Terms, epilogue: Epilogue, out: torch.Tensor | None = None) -> torch.Tensor:
    (a, b), *rest = terms
    addend = epilogue.addend
    if out is None:
        out = a.new_empty((a.shape[0], b.shape[1]), dtype=epilogue.dtype)
    if a.dtype == out.dtype and not epilogue.scaled and (addend is None or addend.dtype == out.dtype):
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
