"""Carry index maps through the operators that only move elements."""

import operator
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate

import torch
from torch import fx

from ..compat.fx import UNSAFE_VIEW, argument
from .collectives import WAIT
from .index_map import IndexMap
from .sizes import is_negative, normal, shape_of, size_of

aten = torch.ops.aten

_KEEP_ORDER = {
    *(aten.view.default, aten.reshape.default, UNSAFE_VIEW, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.expand.default, aten.clone.default, aten.alias.default, aten.detach.default, WAIT),
}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int}
_PERMUTES = {aten.permute.default, aten.transpose.int, aten.t.default}
_MOVES = {*_KEEP_ORDER, *_SPLITS, *_PERMUTES, aten.slice.Tensor, aten.select.int, aten.cat.default}


def moves_elements(node: fx.Node) -> bool:
    """Whether `node` only rearranges or selects elements of its operands."""
    return node.target in _MOVES or (node.target is operator.getitem and operands(node)[0].target in _SPLITS)


def operands(node: fx.Node) -> list[fx.Node]:
    """The tensors whose elements a moving node takes."""
    first = node.args[0]
    return list(first) if isinstance(first, list | tuple) else [first]  # type: ignore[arg-type, list-item]


def reachable(start: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> list[fx.Node]:
    """`start` and all that `neighbours` leads to, in graph order. Chains can be too deep for recursion."""
    seen, stack = {start}, [start]
    while stack:
        for node in neighbours(stack.pop()):
            if node not in seen:
                seen.add(node)
                stack.append(node)
    return sorted(seen)


def follow(node: fx.Node, maps: Mapping[fx.Node, IndexMap]) -> IndexMap | None:
    """The map of a moving node, given its operands' maps of one source. A split keeps its operand's, for its parts."""
    if not moves_elements(node) or any(operand not in maps for operand in operands(node)):
        return None
    source = maps[operands(node)[0]]
    if node.target in _SPLITS:
        return source
    if node.target is operator.getitem:
        moved = _part(node, source)
    elif node.target is aten.cat.default:
        moved = IndexMap.cat([maps[operand] for operand in operands(node)], argument(node, "dim"))
    elif node.target in _PERMUTES:
        moved = source.permute(_permutation(node, len(source.axes)))
    elif node.target in _KEEP_ORDER:
        moved = source
    else:
        moved = _slice(node, source)
    # This also drops the axis of a select, and refuses an expand that repeats elements.
    return moved if moved is None or moved.shape == shape_of(node) else moved.reshape(shape_of(node))


def _permutation(node: fx.Node, rank: int) -> list[int]:
    if node.target is aten.permute.default:
        return list(argument(node, "dims"))
    dims = list(range(rank))
    if rank > 1:
        a, b = (0, 1) if node.target is aten.t.default else (argument(node, "dim0"), argument(node, "dim1"))
        dims[a], dims[b] = dims[b], dims[a]
    return dims


def _part(node: fx.Node, source: IndexMap) -> IndexMap | None:
    split, index = operands(node)[0], node.args[1]
    assert isinstance(index, int)
    dim = argument(split, "dim")
    sizes = [1 if split.target is aten.unbind.int else size_of(part.shape[dim]) for part in split.meta["val"]]
    starts = [0, *accumulate(sizes)][:-1]
    return source.narrow(dim, normal(starts[index]), sizes[index])


def _slice(node: fx.Node, source: IndexMap) -> IndexMap | None:
    dim = argument(node, "dim")
    if node.target is aten.select.int:
        start, count = size_of(argument(node, "index")), 1
    elif size_of(argument(node, "step")) == 1:
        start, count = size_of(argument(node, "start") or 0), shape_of(node)[dim]
    else:
        return None
    if count == source.shape[dim]:
        return source
    if is_negative(start):
        start = normal(start + source.shape[dim])
        start = 0 if is_negative(start) else start
    return source.narrow(dim, start, count) if is_negative(start) is False else None
