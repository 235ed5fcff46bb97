"""Read a call of PyTorch's async-TP operators, in eager or in a graph, and tell whether ours can serve it.

PyTorch's kernel cannot pair with ours. So only what valid calls have in common on all ranks may decide that.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ..compat import async_tp
from ..compat.distributed import find_group
from ..compat.fx import SCALED_MM, guarded_expression_of
from ..triton_kernels.device.state import MAX_RANKS
from ..triton_kernels.launch.products import FLOAT8

Operand = Any  # a tensor, or a node

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_BY_TENSOR, _BY_ROW = 0, 1  # values of torch.nn.functional.ScalingType


class AsyncTPCall(NamedTuple):
    """`gather(left, dim) @ right` for each right operand, or `scatter(left @ right, dim)`."""

    group: str
    ranks: int
    left: Operand
    rights: Sequence[Operand]
    dim: int
    dtype: torch.dtype  # of the products
    reduction: str = ""  # a scatter's. A gather has none.
    shape: Sequence[Any] = ()  # of a scatter's whole product, whose rows are in the order of `left`'s
    left_scale: Operand = None  # one value, or a column with one for each row
    gathers_scale: bool = False  # it covers only this rank's rows
    right_scales: Sequence[Operand] = ()  # each one value, or one for each column
    biases: Sequence[Operand] = ()  # each may be None
    fast_accumulation: bool = False

    @property
    def matmul(self) -> Any:
        """The ATen operator that computes each product."""
        return torch.ops.aten.mm.default if self.left_scale is None else SCALED_MM


class _NotCoveredError(Exception):
    """Says why a call stays PyTorch's."""


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _NotCoveredError(otherwise)


def _value(operand: Operand) -> Any:
    return operand.meta["val"] if isinstance(operand, fx.Node) else operand


def _size(size: Any) -> Any:
    """An int or a sympy expression, so that comparing adds no guard."""
    expression = size if type(size) is int else guarded_expression_of(_value(size))
    return expression if isinstance(expression, int) else sympy.expand(expression)


def _shape(operand: Operand) -> tuple[Any, ...]:
    return tuple(map(_size, operand.meta["val"].shape) if isinstance(operand, fx.Node) else operand.shape)


def _may_equal(first: Any, second: Any) -> bool:
    """For what PyTorch's fake kernel has checked already, if the sizes are symbolic."""
    return first == second or not (isinstance(first, int) and isinstance(second, int))


def _may_divide(ranks: int, size: Any) -> bool:
    return _may_equal(size % ranks, 0)


def _is_scalar(operand: Operand) -> bool:
    return math.prod(_shape(operand)) == 1


def _check_matmuls(call: AsyncTPCall, depth_parts: int = 1) -> None:
    left, shape = _value(call.left), _shape(call.left)
    _require(len(shape) >= 2 and all(len(_shape(each)) == 2 for each in call.rights), "an operand is not a matrix")
    fit = all(_may_equal(shape[-1] * depth_parts, _shape(each)[0]) for each in call.rights)
    _require(fit, "the operands' sizes do not match")
    others = [_value(each) for each in (*call.rights, call.left_scale, *call.right_scales, *call.biases)]
    together = all(each is None or each.device == left.device for each in others)
    _require(together and (left.is_cuda or left.is_cpu), "the operands are not all on one GPU, or on the CPU")
    dtypes = {left.dtype, *(_value(each).dtype for each in call.rights)}
    if call.left_scale is None:
        _require(dtypes == {call.dtype} and call.dtype in _FLOATS, "the operands are not all bf16, fp16 or fp32")
    else:
        _require(dtypes.issubset(FLOAT8), "the operands are not float8_e4m3fn or float8_e5m2")
        _require(call.dtype in _FLOATS, "the result is not bf16, fp16 or fp32")


def _check_scales(call: AsyncTPCall, named: Mapping[str, Any], rows: tuple[Any, ...]) -> None:
    """`rows` are the sizes that a scale by row must have."""
    result_scales = named.get("result_scales", [named.get("result_scale")])
    _require(all(each is None for each in result_scales), "it scales its result")
    kind = named.get("scaling_type_a")
    usual = kind in (None, _BY_TENSOR, _BY_ROW) and kind == named.get("scaling_type_b")
    usual &= not (named.get("swizzle_type_a") or named.get("swizzle_type_b"))
    usual &= all(_value(each).dtype == torch.float32 for each in (call.left_scale, *call.right_scales))
    wholes = [(*rows, 1), *((1, _shape(each)[1]) for each in call.rights)]
    for scale, whole in zip((call.left_scale, *call.right_scales), wholes, strict=True):
        usual &= (kind != _BY_ROW and _is_scalar(scale)) or (kind != _BY_TENSOR and _shape(scale) == whole)
    _require(usual, "its scales are not float32, by tensor or by row")
    for bias, right in zip(call.biases, call.rights, strict=True):
        fits = bias is None or (_value(bias).dtype in _FLOATS and _may_equal(math.prod(_shape(bias)), _shape(right)[1]))
        _require(fits, "a bias does not have one number for each column")


def _gather(named: Mapping[str, Any], ranks: int) -> AsyncTPCall:
    left, rights, dim = named["A"], named["Bs"], named["gather_dim"]
    shape = _shape(left)
    if not -1 <= dim < len(shape):  # PyTorch's GPU kernel raises too, but its plain one would mix up the dimensions
        raise ValueError(f"gather_dim is {dim}, and must be from 0 to {len(shape) - 1}")
    _require(dim >= 0, "gather_dim is negative")
    call, is_last = (
        AsyncTPCall(named["group_name"], ranks, left, rights, dim, _value(left).dtype),
        dim == len(shape) - 1,
    )
    if (scale := named.get("A_scale")) is None:
        _check_matmuls(call, ranks if is_last else 1)
        return call
    _require(not is_last, "it gathers scaled operands on their last dimension")
    scales, biases, dtypes, fast = (named[name] for name in ("B_scales", "biases", "out_dtypes", "use_fast_accum"))
    _require({len(rights)} == set(map(len, (scales, biases, dtypes, fast))), "its lists differ in length")
    _require(len({*dtypes}) == len({*fast}) == 1, "its matmuls differ in out_dtype or use_fast_accum")
    # Where there are no scaling types, PyTorch takes the one scale of a one-row shard for a scale by row.
    sharded = _shape(scale) == (*shape[:-1], 1) and named.get("scaling_type_a") != _BY_TENSOR
    call = call._replace(dtype=dtypes[0], left_scale=scale, gathers_scale=sharded, right_scales=scales, biases=biases)
    _check_matmuls(call)
    whole = (*shape[:dim], shape[dim] * ranks, *shape[dim + 1 : -1])
    _check_scales(call, named, shape[:-1] if sharded else whole)
    return call._replace(fast_accumulation=fast[0])


def _scatter(named: Mapping[str, Any], ranks: int) -> AsyncTPCall:
    left, right, scale, reduction = named["A"], named["B"], named.get("A_scale"), named["reduce_op"]
    dim = named["scatter_dim" if scale is None else "orig_scatter_dim"]
    call = AsyncTPCall(named["group_name"], ranks, left, [right], dim, _value(left).dtype, reduction)
    if scale is not None:
        call = call._replace(dtype=named["out_dtype"], fast_accumulation=named["use_fast_accum"])
        call = call._replace(left_scale=scale, right_scales=[named["B_scale"]], biases=[named["bias"]])
    _check_matmuls(call)
    _require(reduction in ("sum", "avg"), "reduce_op is not 'sum' or 'avg'")
    shape = (*_shape(left)[:-1], _shape(right)[1])
    if scale is not None:
        _check_scales(call, named, shape[:-1])
        shape = _reshaped(shape, named, ranks)
    _require(0 <= dim < len(shape), "the scatter's dimension is negative or out of range")
    _require(_may_divide(ranks, shape[dim]), "the ranks do not divide the scatter's dimension")
    return call._replace(shape=shape)


def _reshaped(product: tuple[Any, ...], named: Mapping[str, Any], ranks: int) -> tuple[Any, ...]:
    """A scaled scatter's `output_shape`, if PyTorch's two kernels agree on what the call means.

    The GPU kernel deals out one dimension of the product, and the plain kernel another of its reshaped form. The GPU
    kernel also mislays rows if the second is past dimension 1.
    """
    shape = tuple(map(_size, named["output_shape"] or ()))
    before, after = named["scatter_dim_after_maybe_reshape"], named["orig_scatter_dim"]
    same = 0 <= before < len(product) - 1 and 0 <= after < min(len(shape) - 1, 2)
    same = same and math.prod(product[:before]) == math.prod(shape[:after]) and _may_divide(ranks, product[before])
    _require(same, "its two scatter dimensions do not deal out the same rows")
    fits = _may_equal(product[-1], shape[-1]) and _may_equal(math.prod(product[:-1]), math.prod(shape[:-1]))
    _require(fits, "output_shape is not a shape of the product")
    return shape


def read_call(operator: Any, named: Mapping[str, Any]) -> AsyncTPCall | None:
    """None, with a warning, for a call that our operators do not cover."""
    try:
        _require(group := find_group(named["group_name"]), "its process group does not exist")
        ranks = group.size()  # type: ignore[union-attr]
        _require(ranks <= MAX_RANKS.value, f"its group has more than {MAX_RANKS.value} ranks")
        return (_gather if "gather_dim" in named else _scatter)(named, ranks)
    except _NotCoveredError as reason:
        warnings.warn(f"tpbackend leaves a call of {operator} to PyTorch: {reason}", stacklevel=1)
        return None


def async_tp_call(node: fx.Node) -> AsyncTPCall | None:
    """What a node asks of PyTorch's async-TP, if it calls one of those operators in a way that ours cover."""
    if node.target not in async_tp.OPERATORS:
        return None
    return read_call(node.target, async_tp.arguments_of(node.target, node.args, node.kwargs))
