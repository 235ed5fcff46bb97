"""Operators, fake tensors and symbolic sizes."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import CleanDiv, FloorDiv, Max, Mod, PythonMod

from .divisors import known_divisors

aten = torch.ops.aten
UNSAFE_VIEW = aten._unsafe_view.default
CASTS = frozenset({aten._to_copy.default, torch.ops.prims.convert_element_type.default})
SCALED_MM = aten._scaled_mm.default
SCALED_MM_V2 = aten._scaled_mm_v2.default
GROUPED_MMS = (aten._grouped_mm.default, aten._scaled_grouped_mm.default, aten._scaled_grouped_mm_v2.default)
FUSED_RMS_NORM = aten._fused_rms_norm.default
CAST = torch.ops.prims.convert_element_type.default

# How to compute each kind of size expression, two arguments at a time.
SIZE_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    FloorDiv: operator.floordiv,
    CleanDiv: operator.floordiv,
    Mod: operator.mod,
    PythonMod: operator.mod,
}


def schema_of(node: fx.Node) -> torch.FunctionSchema | None:
    return node.target._schema if isinstance(node.target, OpOverload) else None


def tags_of(node: fx.Node) -> Sequence[torch.Tag]:
    return node.target.tags if isinstance(node.target, OpOverload) else ()


def is_higher_order(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def argument(node: fx.Node, name: str) -> Any:
    """An operator's argument by name, however it was passed. None if this PyTorch's operator has no such argument."""
    schema = schema_of(node)
    for index, declared in enumerate(schema.arguments if schema else ()):
        if declared.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, declared.default_value)
    return None


def expression_of(size: int | torch.SymInt) -> Any:
    """An int, or a sympy expression. Reading it adds no guard."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def hint_of(size: int | torch.SymInt) -> int | None:
    """A size in the example inputs, unless it depends on data. Reading it adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def guarded_expression_of(size: int | torch.SymInt) -> Any:
    """As `expression_of`, but where a guard says that `d` divides a symbol `s`, in terms of `s // d`.

    Then `s`, `d * ceil(s / d)` and the other forms that chunking leaves behind are all one expression.
    """
    expression = expression_of(size)
    if isinstance(size, int) or isinstance(expression, int):
        return expression
    return _in_quotients(expression, known_divisors(size.node.shape_env))


@functools.lru_cache(maxsize=4096)
def _in_quotients(expression: Any, divisors: frozenset[tuple[Any, int]]) -> Any:
    expression = expression.replace(FloorDiv, _floor_division)
    for symbol, divisor in divisors:
        if symbol in expression.free_symbols:
            quotient = sympy.Dummy(integer=True, positive=True)
            expression = expression.xreplace({symbol: divisor * quotient})
            expression = expression.xreplace({quotient: FloorDiv(symbol, divisor)})
    return expression


def _floor_division(dividend: Any, divisor: Any) -> Any:
    """A view leaves `s**2 // s` where two of its sizes are equal."""
    quotient, denominator = sympy.fraction(sympy.together(dividend / divisor))
    return quotient if denominator == 1 else FloorDiv(dividend, divisor)


def unless_empty(stride: Any) -> Any:
    """A stride without the `max(1, size)` in it, which matters only to a tensor with no elements."""
    if isinstance(stride, int):
        return stride
    return stride.replace(
        lambda part: isinstance(part, Max | sympy.Max) and len(part.args) == 2 and 1 in part.args,
        lambda part: math.prod(part.args),
    )


def depends_on_data(tensor: torch.Tensor) -> bool:
    return bool(free_unbacked_symbols(tensor))


def varies(tensor: torch.Tensor) -> bool:
    return not all(isinstance(expression_of(size), int) for size in tensor.shape)


def bytes_of(tensors: Sequence[torch.Tensor]) -> int | None:
    """With symbolic sizes as they were when traced. It adds no guard, and is None if data decides a size."""
    shapes: list[Any] = [[*map(hint_of, tensor.shape)] for tensor in tensors]
    if not tensors or any(None in shape for shape in shapes):
        return None
    return sum(int(math.prod(shape)) * tensor.itemsize for shape, tensor in zip(shapes, tensors, strict=True))


def returned_to_caller(graph: fx.Graph) -> set[fx.Node]:
    """The outputs, without those that Inductor knows to be only saved for backward."""
    (output,) = graph.find_nodes(op="output")
    if visible := output.meta.get("user_visible_output_idxs"):
        return {node for index, node in enumerate(output.args[0]) if index in visible and isinstance(node, fx.Node)}
    return set(output.all_input_nodes)


def evaluate(target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], graph: fx.Graph) -> Any:
    """The fake value of a call whose arguments may be nodes."""
    args, kwargs = fx.map_arg((tuple(args), dict(kwargs)), lambda node: node.meta["val"])
    modes = (detect_fake_mode([node.meta.get("val")]) for node in graph.nodes)
    mode = detect_fake_mode((args, kwargs)) or next(filter(None, modes), None)
    assert mode is not None, "the graph has no fake values"
    with mode, enable_python_dispatcher(), torch.no_grad():
        return target(*args, **kwargs)


def may_write_inputs_later(node: fx.Node) -> bool:
    """Whether Inductor may turn this functional node into one that overwrites an input, after our passes."""
    from torch._inductor.fx_passes import reinplace

    scatters = (aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, aten.as_strided_scatter, aten.copy)
    reinplaced = node.target in reinplace.inplaceable_ops or node.target in reinplace.inplaceable_foreach_ops
    return reinplaced or is_higher_order(node) or getattr(node.target, "overloadpacket", None) in scatters
