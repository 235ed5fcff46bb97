"""Exact arithmetic on sizes that may be symbolic. It proves by algebra alone, so it never adds a guard."""

import functools
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx

from ..compat.fx import guarded_expression_of, unless_empty

# An int, or an expanded sympy expression, so that == compares values.
Size: TypeAlias = Any


def normal(size: Size) -> Size:
    if isinstance(size, int):
        return size
    return _expanded(size)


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
    return tuple(
        [each if type(each) is int else normal(unless_empty(size_of(each))) for each in node.meta["val"].stride()]
    )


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
