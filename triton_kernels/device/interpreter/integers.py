"""Quick arithmetic on signed integers, which is most of what the warps of a kernel do.

The results are those of Triton's interpreter, which takes twenty times as long to check types and shapes.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from .values import tensor


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Rounded towards zero, as on a GPU."""
    return (a - np.fmod(a, b)) // b


_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "floordiv": _quotient, "mod": np.fmod}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}
_DTYPES = {np.dtype(np.int32): tl.int32, np.dtype(np.int64): tl.int64, np.dtype(np.bool_): tl.int1}


@functools.cache
def _model(shape: tuple[int, ...] | None, dtype: np.dtype) -> tl.tensor:
    return tensor(0 if shape is None else np.zeros(shape), _DTYPES[dtype])


def _like(model: Any, **changes: Any) -> Any:
    copy = object.__new__(type(model))
    vars(copy).update(vars(model), **changes)
    return copy


def _operand(x: Any) -> Any:
    """None if it is not a signed integer."""
    if type(x) is tl.tensor:
        return x.handle.data if x.dtype is tl.int32 or x.dtype is tl.int64 else None
    x = x.value if type(x) is tl.constexpr else x
    return np.int32(x) if type(x) is int and abs(x) < 1 << 31 else None


def _quick(operation: Any, general: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def apply(self: tl.tensor, other: Any, **keywords: Any) -> tl.tensor:
        if (a := _operand(self)) is None or (b := _operand(other)) is None:
            return general(self, other, **keywords)
        data = operation(b, a) if reflected else operation(a, b)
        is_block = self.type.is_block() or (type(other) is tl.tensor and other.type.is_block())
        model = _model(data.shape if is_block else None, data.dtype)
        return _like(model, handle=_like(model.handle, data=data, attr={}))

    return apply


def operators() -> dict[str, Callable[..., Any]]:
    """Methods for `tl.tensor`, which leave other types to those that it has now."""
    names = [(f"__{name}__", operation, False) for name, operation in (_ARITHMETIC | _COMPARISONS).items()]
    names += [(f"__r{name}__", operation, True) for name, operation in _ARITHMETIC.items()]
    return {name: _quick(operation, getattr(tl.tensor, name), reflected) for name, operation, reflected in names}
