"""Bring all-to-alls into the one form that the proofs read: `all_to_all_single` on rows that the ranks divide."""

import torch
from torch import fx

from ..compat.distributed import c10d, find_group, group_name, is_dtensors_all_to_all
from ..compat.fx import argument, hint_of
from .collectives import WAIT, Collective, Kind
from .editing import emit, replace, reshape
from .index_map import is_contiguous
from .sizes import can_emit_sizes, divide, shape_of
from .wire import take_place_on_wire

aten = torch.ops.aten

_DTENSOR_ARGUMENTS = ("input", "gather_dim", "shard_dim", "group_name")


def contiguous(before: fx.Node, node: fx.Node) -> fx.Node:
    if is_contiguous(node):
        return node
    return emit(before, aten.clone.default, node, memory_format=torch.contiguous_format)


def _guard_multiple(node: fx.Node, dim: int, ranks: int) -> None:
    """An even all-to-all fails on any other size, so no valid call compiles again because of this guard."""
    size = node.meta["val"].shape[dim]
    if divide(shape_of(node)[dim], ranks) is None and hint_of(size) is not None:
        bool(size % ranks == 0)


def guard_even_splits(exchange: Collective) -> None:
    """Let the proofs know that the ranks divide the rows of an all-to-all whose splits are all equal."""
    if exchange.is_even and shape_of(exchange.inputs[0]):
        _guard_multiple(exchange.inputs[0], 0, exchange.ranks or 1)


def expand_dtensor_all_to_alls(graph: fx.Graph) -> None:
    """Spell out DTensor's blocking operator as its copies, an `all_to_all_single` of the same bytes, and a wait."""
    for node in list(filter(is_dtensors_all_to_all, graph.nodes)):
        source, gather_dim, shard_dim, name = (argument(node, each) for each in _DTENSOR_ARGUMENTS)
        if (group := find_group(group_name(name))) is None or source.meta["val"].is_complex():
            continue
        _guard_multiple(source, shard_dim, ranks := group.size())
        shape = shape_of(source)
        part, dims = divide(shape[shard_dim], ranks), range(1, len(shape) + 1)
        if part is None or min(gather_dim, shard_dim) < 0 or not can_emit_sizes(graph, [*shape, part, *shape_of(node)]):
            continue
        chunks = reshape(node, source, [*shape[:shard_dim], ranks, part, *shape[shard_dim + 1 :]])
        sent = _permuted(node, chunks, [shard_dim, *range(shard_dim), *dims[shard_dim:]])
        start = emit(node, c10d.all_to_all_single.default, sent, [1] * ranks, [1] * ranks, name)
        take_place_on_wire(start, Collective(node, Kind.ALL_TO_ALL))
        joined = _permuted(node, emit(node, WAIT, start), [*dims[:gather_dim], 0, *dims[gather_dim:]])
        replace(node, reshape(node, joined, shape_of(node)))


def _permuted(before: fx.Node, node: fx.Node, dims: list[int]) -> fx.Node:
    return contiguous(before, emit(before, aten.permute.default, node, dims))
