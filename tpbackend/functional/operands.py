"""Check a function's operands, and apply autocast to them. Each error names its argument."""

import operator
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..compat.calls import any_autocast
from ..triton_kernels.launch.products import FLOAT8, SCALE_BLOCK
from .running import ORDINARY

FUSED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_DTYPES = (*FUSED_DTYPES, *FLOAT8, torch.float64)


class Scaling(NamedTuple):
    """What only float8 products have."""

    rows: Tensor | None  # in the shape of `x` with one column or one for each block, or `[1, 1]`
    by_row: bool
    columns: list[Tensor | None]  # for each weight, as an `Epilogue` has them, or `[1, 1]`
    dtype: torch.dtype  # of the products
    fast_accumulation: bool


class Operands(NamedTuple):
    x: Tensor
    weights: list[Tensor]
    biases: list[Tensor | None]  # one for each weight, or none at all
    scaling: Scaling | None = None


def for_each_weight(name: str, given: Any, weight: Any) -> list[Any]:
    """An argument that is a list if `weight` is one, as a list. It is empty for None."""
    if given is None:
        return []
    if isinstance(weight, Tensor):
        return [given]
    if not isinstance(given, list | tuple) or len(given) != len(weight):
        raise ValueError(f"weight is a list of {len(weight)}, so {name} must be a list of as many tensors or Nones")
    return list(given)


def check_tensor(name: str, value: Any, device: torch.device | None) -> None:
    if type(value) not in ORDINARY:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        if isinstance(value, DTensor):
            raise TypeError(f"{name} is a DTensor; pass {name}.to_local(), or use the styles of tpbackend.parallel")
    if value.layout is not torch.strided or value.is_nested:
        raise ValueError(f"{name} must be a dense tensor, and not a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, and x on {device}")


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.dtype != dtype and tensor.dtype in FUSED_DTYPES else tensor


def _wrong_shape(name: str, sizes: torch.Size, x: torch.Size, axes: int) -> ValueError:
    wanted, hint = f"[{'experts, ' * (axes - 2)}{x[-1]}, n]", ""
    if len(sizes) == axes and sizes[-1] == x[-1]:
        hint = f"; for the weight of an nn.Linear, pass {name}.{'m' * (axes - 2)}T"
    return ValueError(f"{name} is {list(sizes)}, and must be {wanted} for an x of {list(x)}{hint}")


def checked(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], scaling: Sequence[Any] = (), stacked: str = ""
) -> Operands:
    """It changes the lists. `scaling` is `x_scale`, a list of `weight_scale`, `out_dtype` and `fast_accumulation`.

    `stacked` names the weights if they are experts'.
    """
    check_tensor("x", x, None)
    device, shape = x.device, x.shape
    if not shape:
        raise ValueError("x must have at least one dimension")
    if x.dtype not in _DTYPES:
        raise TypeError(f"x is {x.dtype}, and must be one of {', '.join(map(str, _DTYPES))}")
    autocast, in_float8 = None, x.dtype in FLOAT8
    if any_autocast() and not (in_float8 or x.is_meta) and torch.is_autocast_enabled(device.type):
        x = _cast(x, autocast := torch.get_autocast_dtype(device.type))
    dtypes, name, axes = FLOAT8 if in_float8 else (x.dtype,), stacked or "weight", 3 if stacked else 2
    for index, weight in enumerate(weights):
        check_tensor(name, weight, device)
        if len(sizes := weight.shape) != axes or sizes[-2] != shape[-1]:
            raise _wrong_shape(name, sizes, shape, axes)
        weight = weights[index] = _cast(weight, autocast)
        if weight.dtype not in dtypes:
            raise TypeError(f"{name} is {weight.dtype}, and x is {x.dtype}")
    for index, bias in enumerate(biases):
        if bias is not None:
            check_tensor("bias", bias, device)
            if bias.shape != weights[index].shape[1:]:
                raise ValueError(f"bias is {list(bias.shape)}, and its weight has {weights[index].shape[1]} columns")
            bias = biases[index] = _cast(bias, autocast)
            if bias.dtype not in (FUSED_DTYPES if in_float8 else dtypes):
                raise TypeError(f"bias is {bias.dtype}, and x is {x.dtype}")
    if in_float8:
        return Operands(x, weights, biases, _scaling(x, weights, biases, *scaling))
    if scaling and (scaling[0] is not None or scaling[1] or scaling[2] or scaling[3]):
        _refuse_scaling(x.dtype, *scaling)
    return Operands(x, weights, biases)


def _refuse_scaling(dtype: torch.dtype, x_scale: Any, weight_scales: list[Any], out_dtype: Any, fast: bool) -> None:
    given = {"x_scale": x_scale is not None, "weight_scale": any(each is not None for each in weight_scales)}
    for name, is_given in {**given, "out_dtype": out_dtype not in (None, dtype), "fast_accumulation": fast}.items():
        if is_given:
            raise ValueError(f"{name} is for float8 operands, and x is {dtype}")


def _scale(name: str, scale: Tensor, device: torch.device, shapes: list[list[int]]) -> tuple[Tensor, bool]:
    """As it is if it has one of the shapes, or else as `[1, 1]`, and whether it has."""
    check_tensor(name, scale, device)
    if scale.dtype != torch.float32:
        raise TypeError(f"{name} must be torch.float32, not {scale.dtype}")
    if list(scale.shape) in shapes:
        return scale, True
    if scale.numel() != 1:
        raise ValueError(f"{name} is {list(scale.shape)}, and must have one element or be {shapes[0]} or {shapes[-1]}")
    return scale if scale.dim() == 2 else scale.view(1, 1), False


def _blocks(length: int) -> int:
    return (length + SCALE_BLOCK - 1) // SCALE_BLOCK


def _column_scale(scale: Tensor | None, weight: Tensor, in_blocks: bool) -> Tensor | None:
    *stack, k, n = weight.shape
    blocks = [*stack, _blocks(k), _blocks(n)]
    if scale is None and not in_blocks:
        return None
    if scale is not None:
        shapes = [[*stack, 1, n], [*stack, n], [*stack, 1, 1], blocks]
        scale, is_shaped = _scale("weight_scale", scale, weight.device, shapes)
        scale = scale.unsqueeze(-2) if is_shaped and scale.dim() < weight.dim() else scale
    if scale is None or in_blocks != (scale.shape[-2] > 1):
        found = scale if scale is None else list(scale.shape)
        raise ValueError(f"weight_scale is {found}; it must be {blocks} if x_scale is for blocks, and only then")
    # With one block of depth, the scales are simply those of rows and columns.
    return scale if in_blocks or scale.shape[-1] in (1, n) else scale.repeat_interleave(SCALE_BLOCK, -1)[..., :n]


def _scaling(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    x_scale: Tensor | None = None,
    weight_scales: Sequence[Tensor | None] = (),
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
) -> Scaling:
    if out_dtype not in (None, *FUSED_DTYPES):
        raise TypeError(f"out_dtype must be one of {', '.join(map(str, FUSED_DTYPES))}, not {out_dtype!r}")
    shapes = [[*x.shape[:-1], count] for count in (1, _blocks(x.shape[-1]))]
    rows, by_row = (None, False) if x_scale is None else _scale("x_scale", x_scale, x.device, shapes)
    in_blocks = rows is not None and bool(rows.shape[-1] > 1)
    columns = [_column_scale(*pair, in_blocks) for pair in zip_longest(weight_scales, weights)]
    named: dict[str, Any] = {
        "x": [x],
        "weight": weights,
        "bias": biases,
        "x_scale": [x_scale],
        "weight_scale": weight_scales,
    }
    for name, tensors in named.items() if torch.is_grad_enabled() else ():
        if any(each is not None and each.requires_grad for each in tensors):
            raise ValueError(
                f"{name} requires a gradient, and a float8 product has none; call it in your own autograd.Function"
            )
    return Scaling(rows, by_row, columns, out_dtype or torch.bfloat16, bool(fast_accumulation))


def row_dimension(dim: Any, x: Tensor) -> int:
    """`dim`, counted from the front."""
    try:
        dim, count = operator.index(dim), x.dim()
    except TypeError:
        raise TypeError(f"dim must be an integer, not {dim!r}") from None
    if not -count <= dim < count:
        raise IndexError(f"dim is {dim}, and x has {count} dimensions")
    if dim % count == count - 1:
        raise ValueError(f"dim is {dim}, the last of x, which the matmul contracts; it must be one of those before it")
    return dim % count
