"""Prove that a second gather brings one row of scales for each gathered row, so that one transfer can carry both."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import fx

from ..graph.chains import follow_all, keeps_order, moves_after, moves_before, moves_elements, needed_since, operands
from ..graph.collectives import Collective, Kind, as_collective
from ..graph.index_map import IndexMap
from ..graph.padding import as_unpadded
from ..graph.refusals import mutation_between, refuse_unsupported
from ..graph.sizes import can_emit_sizes, count_of, product, shape_of, size_of
from ..graph.wire import passed_by
from .gathers import Consumers, Use, shard_map

aten = torch.ops.aten


@dataclass(frozen=True)
class ScaleGather:
    gather: Collective
    chain: list[fx.Node]  # the gather, and the nodes that only move its elements
    maps: dict[fx.Node, IndexMap]  # of those, into the gather's result
    matrix: IndexMap  # of the scales, with one row for each of the gathered matrix
    shard: IndexMap  # of `[outer, inner, count]`, into the gather's input
    rows: IndexMap  # of `[outer, inner, k]`, into the input of the rows' gather
    sizes: list[fx.Node]  # that ask a node of the chain for a size which follows from the graph's inputs
    read_elsewhere: bool  # than by those and the matmuls


def prove_scale_gather(consumers: Consumers, own: Collection[fx.Node] = ()) -> ScaleGather | None:
    """The program's gathers must be neighbours on the wire. A caller that has added its `own` gets one of those."""
    rows, uses, placement = consumers.gather, consumers.uses, consumers.placement
    if not all(use.matmul.scales for use in uses):
        return None
    gather = as_collective(moves_before(uses[0].row_scale)[0])
    if not gather or (gather.kind, gather.group) != (Kind.ALL_GATHER, rows.group) or refuse_unsupported(gather):
        return None
    if gather == rows or (own and gather.node not in own) or gather.node.meta["val"].dtype != torch.float32:
        return None
    chain = moves_after(gather.node)
    maps = follow_all(chain, IndexMap.identity(shape_of(gather.node)))
    matrix, *others = (_matrix(use, maps) for use in uses)
    if matrix is None or any(each != matrix for each in others) or not matrix.covers(count_of(gather.node)):
        return None
    shard = shard_map(gather, matrix)
    if shard is None or shard.shape[:2] != consumers.shard.shape[:2] or not isinstance(shard.shape[2], int):
        return None
    if not can_emit_sizes(rows.node.graph, [factor.size for factor in (*shard.flat, *matrix.flat)]):
        return None

    first, second = sorted((rows.node, gather.node))
    last, inputs = max(use.matmul.node for use in uses), consumers.inputs_but_row_scales
    if {*passed_by(rows, first, second), *passed_by(gather, first, second)} - {*own} or mutation_between(first, last):
        return None
    # The scales are sent from the place of the rows' gather, and arrive where the fused operator stands.
    if gather.node in needed_since(gather.node, inputs) or placement.delays_gather(gather.inputs):
        return None
    place = placement.first_reader if placement.delays_gather(inputs) else rows.node
    readers = {user for node in chain for user in node.users} - {*chain}
    sizes = sorted(filter(_asks_for_a_known_size, readers))
    readers -= {*sizes}
    if min(readers) < place or not set(chain).isdisjoint([*inputs, *(use.matmul.addend for use in uses)]):
        return None
    read_elsewhere = bool(readers - {use.matmul.node for use in uses})
    return ScaleGather(gather, chain, maps, matrix, shard, consumers.shard, sizes, read_elsewhere)


def _asks_for_a_known_size(node: fx.Node) -> bool:
    size = size_of(node) if node.target is aten.sym_size.int and isinstance(node.meta["val"], torch.SymInt) else 0
    return not isinstance(size, int) and can_emit_sizes(node.graph, [size])


def _matrix(use: Use, maps: dict[fx.Node, IndexMap]) -> IndexMap | None:
    """The map of a matmul's row scales, with any rows of padding that it leaves out."""
    scale, padding, blocks = use.row_scale, use.matrix.padding, use.matmul.blocks
    dims = (1, 0) if (blocks.turned if blocks else use.flipped) else (0, 1)
    if len(shape_of(scale)) != 2:
        return None
    if padding is None:
        return maps[scale].permute(dims) if scale in maps else None
    # The same rows must be cut off, and the others must then keep their order.
    cut, count = scale, shape_of(scale)[dims[1]]
    while moves_elements(cut) and (cut.target is not aten.slice.Tensor or keeps_order(cut)):
        cut = operands(cut)[0]
    unpadded, whole = as_unpadded(cut, count), IndexMap.identity(shape_of(cut))
    after = follow_all(moves_after(cut), whole).get(scale)
    if not unpadded or unpadded[1] != padding or unpadded[0] not in maps or not after:
        return None
    in_order = after.permute(dims).flat == whole.flat and after.offset == 0
    return maps[unpadded[0]].reshape((product((padding.outer, padding.full)), count)) if in_order else None
