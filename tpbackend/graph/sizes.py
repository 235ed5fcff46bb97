"""Exact arithmetic on sizes that may be symbolic. It proves by algebra alone, so it never adds a guard."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx

from ..compat.fx import SIZE_OPERATORS, expression_of, guarded_expression_of, unless_empty

# An int, or an expanded sympy expression, so that == compares values.
Size: TypeAlias = Any


def normal(size: Size) -> Size:
    return size if isinstance(size, int) else _expanded(size)


@functools.lru_cache(maxsize=4096)
def _expanded(size: Size) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def size_of(value: int | torch.SymInt | fx.Node) -> Size:
    if isinstance(value, int):
        return value
    return normal(guarded_expression_of(value.meta["val"] if isinstance(value, fx.Node) else value))


def shape_of(node: fx.Node) -> tuple[Size, ...]:
    return tuple([size if type(size) is int else size_of(size) for size in node.meta["val"].shape])


def strides_of(node: fx.Node) -> tuple[Size, ...]:
    strides = node.meta["val"].stride()
    return tuple([each if type(each) is int else normal(unless_empty(size_of(each))) for each in strides])


def count_of(node: fx.Node) -> Size:
    return product(shape_of(node))


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def divide(a: Size, b: Size) -> Size | None:
    """`a / b`, if that is a whole number whatever the symbols stand for."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    return _quotient(a, b)


@functools.lru_cache(maxsize=4096)
def _quotient(a: Size, b: Size) -> Size | None:
    numerator, denominator = sympy.fraction(sympy.together(sympy.cancel(sympy.sympify(a) / b)))
    return normal(numerator) if denominator == 1 else None


def is_negative(size: Size) -> bool | None:
    """None if it depends on the symbols."""
    return size < 0 if isinstance(size, int) else size.is_negative


# For each graph: its number of inputs, and which of them, or which dimension of one, has each symbolic size.
_sources: weakref.WeakKeyDictionary[fx.Graph, tuple[int, dict[Size, tuple[int, int | None]]]]
_sources = weakref.WeakKeyDictionary()


def source_of(graph: fx.Graph, size: Size) -> tuple[fx.Node, int | None] | None:
    """The input of the graph that is this size, or else one that has it, with the dimension."""
    inputs = graph.find_nodes(op="placeholder", sort=False)
    if _sources.get(graph, (-1,))[0] != len(inputs):
        found: dict[Size, tuple[int, int | None]] = {}
        for index, node in enumerate(inputs):
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt):
                found[size_of(value)] = found[expression_of(value)] = (index, None)
            elif isinstance(value, torch.Tensor):
                for dim, length in enumerate(value.shape):
                    found.setdefault(size_of(length), (index, dim))
                    found.setdefault(expression_of(length), (index, dim))
        _sources[graph] = (len(inputs), found)
    source = _sources[graph][1].get(size)
    return source and (inputs[source[0]], source[1])


def terms_of(size: Size) -> tuple[Callable[[Any, Any], Any], Sequence[Size]] | None:
    """One step of computing a symbolic size: an operator, and what to fold it over."""
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return SIZE_OPERATORS[sympy.Mul], [size.base] * int(size.exp)
    fold = SIZE_OPERATORS.get(type(size))
    return None if fold is None else (fold, size.args)


def can_emit_sizes(graph: fx.Graph, sizes: Iterable[Size]) -> bool:
    """Whether these sizes can be computed from the graph's inputs."""
    pending = [size for size in sizes if not isinstance(size, int)]
    while pending:
        size = pending.pop()
        if not size.is_Integer and source_of(graph, size) is None:
            if (step := terms_of(size)) is None:
                return False
            pending.extend(step[1])
    return True


def has_known_size(node: fx.Node) -> bool:
    """Whether a tensor's shape follows from the sizes of the graph's inputs, and not from data."""
    return can_emit_sizes(node.graph, shape_of(node))
