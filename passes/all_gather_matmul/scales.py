"""Send each float8 row with its scales in front of it, as `ops.pack_scales` lays them out, and part them again."""

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import ops, proofs

aten = torch.ops.aten


def pack(at: fx.Node, shard: fx.Node, scales: proofs.ScaleGather) -> fx.Node:
    """In the graph, where Inductor can do it in the kernel that quantises."""
    outer, inner, count = scales.shard.shape
    size = ops.AllGatherMatmul.head_bytes(count)
    head = tg.rearrange(at, scales.gather.inputs[0], (outer, inner, count), want=scales.shard.flat)
    if missing := size // 4 - count:
        head = tg.emit(at, aten.constant_pad_nd.default, head, [0, missing])
    parts = [tg.rearrange_as(at, head, torch.uint8, (outer, inner, size)), tg.view_as_dtype(at, shard, torch.uint8)]
    return tg.view_as_dtype(at, tg.emit(at, aten.cat.default, parts, 2), shard.meta["val"].dtype)


def _columns(at: fx.Node, gathered: fx.Node, start: int, stop: int | None) -> fx.Node:
    part = tg.emit(at, aten.slice.Tensor, tg.view_as_dtype(at, gathered, torch.uint8), 1, start, stop)
    return tg.emit(at, aten.clone.default, part, memory_format=torch.contiguous_format)


def rows_of(at: fx.Node, gathered: fx.Node, scales: proofs.ScaleGather) -> fx.Node:
    start = ops.AllGatherMatmul.head_bytes(scales.shard.shape[2])
    return tg.view_as_dtype(at, _columns(at, gathered, start, None), gathered.meta["val"].dtype)


def remove_scale_gather(at: fx.Node, gathered: fx.Node, scales: proofs.ScaleGather) -> None:
    """Once the matmuls are gone, serve its other readers from the `gathered` rows, which are there before `at`."""
    for node in scales.sizes:
        tg.replace(node, tg.emit_size(node, tg.size_of(node)))  # type: ignore[arg-type]
    matrix = None
    if scales.read_elsewhere:
        head = _columns(at, gathered, 0, 4 * scales.shard.shape[2])
        matrix = tg.rearrange_as(at, head, torch.float32, scales.matrix.shape)
    for node in [node for node in scales.chain if node < at]:
        at.prepend(node)
    tg.replace_gather(scales.chain, scales.maps, scales.gather.node, matrix, scales.matrix.flat)
