"""Carry index maps through the operators that only move elements."""

import operator
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import fx

from ..compat.fx import UNSAFE_VIEW, argument
from .collectives import WAIT
from .index_map import IndexMap
from .sizes import Size, count_of, is_negative, normal, shape_of, size_of

aten = torch.ops.aten

_KEEP_ORDER = {
    *(aten.view.default, aten.reshape.default, UNSAFE_VIEW, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.expand.default, aten.clone.default, aten.alias.default, aten.detach.default, aten.copy.default, WAIT),
}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int}
_PERMUTES = {aten.permute.default, aten.transpose.int, aten.t.default}
_MOVES = {*_KEEP_ORDER, *_SPLITS, *_PERMUTES, aten.slice.Tensor, aten.select.int, aten.cat.default}


def moves_elements(node: fx.Node) -> bool:
    """Whether `node` only rearranges or selects elements of its operands."""
    if node.target in (aten.view.dtype, aten.copy.default):
        tensor, source = node.meta["val"], getattr(operands(node)[0], "meta", {}).get("val")
        if not isinstance(source, torch.Tensor) or source.device != tensor.device:
            return False
        if node.target is aten.view.dtype:
            return source.itemsize == tensor.itemsize
        return source.dtype == tensor.dtype and count_of(node) == count_of(operands(node)[0])
    return node.target in _MOVES or (node.target is operator.getitem and operands(node)[0].target in _SPLITS)


def keeps_order(node: fx.Node) -> bool:
    """Whether `node` holds the very values of its operand, in the same order."""
    in_order = node.target in _KEEP_ORDER or node.target is aten.slice.Tensor
    return in_order and moves_elements(node) and count_of(node) == count_of(operands(node)[0])


def before_views(node: fx.Node) -> fx.Node:
    """The earliest node of which `node` is a reshaped copy."""
    while keeps_order(node) and node.target is not WAIT:
        node = operands(node)[0]
    return node


def operands(node: fx.Node) -> list[fx.Node]:
    """The tensors whose elements a moving node takes."""
    first = node.args[1 if node.target is aten.copy.default else 0]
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


def needed_since(start: fx.Node, inputs: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes from `start` on that `inputs` are computed from, in graph order."""
    found = (reachable(node, lambda user: user.all_input_nodes if user > start else []) for node in inputs)
    return sorted({node for nodes in found for node in nodes if node >= start})


def moves_before(end: fx.Node) -> list[fx.Node]:
    """`end`, and the nodes whose elements it holds, in graph order."""
    return reachable(end, lambda node: operands(node) if moves_elements(node) else [])


def moves_after(start: fx.Node, *, any_dtype: bool = False) -> list[fx.Node]:
    """`start`, and the nodes that only move its elements, in graph order.

    With `any_dtype`, it also passes the views as a dtype of another size, which split or join elements.
    """

    def moves(node: fx.Node) -> bool:
        return moves_elements(node) or (any_dtype and node.target is aten.view.dtype)

    chain = {start: None}
    for node in reachable(start, lambda parent: filter(moves, parent.users))[1:]:
        if all(operand in chain for operand in operands(node)):
            chain[node] = None
    return list(chain)


def follow_all(chain: list[fx.Node], first: IndexMap) -> dict[fx.Node, IndexMap]:
    """The map of each node of a chain that has one. Each is into the source, viewed as that node's dtype."""
    maps = {chain[0]: first}
    for node in chain[1:]:
        parts, value = operands(node), node.meta["val"]
        if node.target is aten.cat.default and any(part.meta["val"].dtype != value.dtype for part in parts):
            continue  # it converts them
        if node.target is aten.view.dtype and not moves_elements(node) and parts[0] in maps:
            moved = maps[parts[0]].resized(parts[0].meta["val"].itemsize, value.itemsize)
        else:
            moved = follow(node, maps)
        if moved is not None:
            maps[node] = moved
    return maps


def follow(node: fx.Node, maps: Mapping[fx.Node, IndexMap]) -> IndexMap | None:
    """The map of a moving node, given its operands' maps of one source. A split keeps its operand's, for its parts."""
    if not moves_elements(node) or any(operand not in maps for operand in operands(node)):
        return None
    source = maps[operands(node)[0]]
    if node.target in _SPLITS:
        return source
    if node.target in (operator.getitem, aten.slice.Tensor, aten.select.int):
        piece = as_piece(node)
        moved = source.narrow(piece.dim, piece.start, piece.size) if piece else None
    elif node.target is aten.cat.default:
        moved = IndexMap.cat([maps[operand] for operand in operands(node)], argument(node, "dim"))
    elif node.target in _PERMUTES:
        moved = source.permute(_permutation(node, len(source.axes)))
    else:
        moved = source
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


class Piece(NamedTuple):
    """`size` entries of one axis of a tensor, from `start` on."""

    whole: fx.Node
    dim: int
    start: Size
    size: Size


def as_piece(node: fx.Node) -> Piece | None:
    """What a slice, a select or a part of a split takes."""
    if node.target is operator.getitem and (split := operands(node)[0]).target in _SPLITS:
        whole, index = operands(split)[0], node.args[1]
        assert isinstance(index, int)
        dim = argument(split, "dim") % len(shape_of(whole))
        sizes = [1 if split.target is aten.unbind.int else size_of(part.shape[dim]) for part in split.meta["val"]]
        return Piece(whole, dim, normal([0, *accumulate(sizes)][:-1][index]), sizes[index])
    if node.target is aten.select.int:
        start, size = size_of(argument(node, "index")), 1
    elif node.target is aten.slice.Tensor and size_of(argument(node, "step")) == 1:
        start, size = size_of(argument(node, "start") or 0), shape_of(node)[argument(node, "dim")]
    else:
        return None
    whole = operands(node)[0]
    dim = argument(node, "dim") % len(shape_of(whole))
    if size == shape_of(whole)[dim]:
        start = 0
    elif is_negative(start):
        start = normal(start + shape_of(whole)[dim])
        start = 0 if is_negative(start) else start
    return Piece(whole, dim, start, size) if is_negative(start) is False else None


def only_reader(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
