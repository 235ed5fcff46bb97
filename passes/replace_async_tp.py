import math
import warnings

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage, ops

aten = torch.ops.aten


class ReplaceAsyncTP:
    """Spell out each call of PyTorch's async-TP as a collective and matmuls, which the later passes fuse.

    The shards travel as `tpbackend.replace_async_tp()` sends them, so a compiled rank pairs with one in eager.
    """

    name = "replace_async_tp"
    stage = Stage.NORMALIZE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        changed = False
        for node in list(graph.nodes):
            if (call := ops.async_tp_call(node)) is None:
                continue
            if all(map(tg.has_known_size, (call.left, *call.rights))):
                (_replace_scatter if call.reduction else _replace_gather)(node, call)
                changed = True
            else:
                warnings.warn(f"tpbackend's pass leaves a call of {node.target}: data decides its sizes", stacklevel=1)
        if changed:
            tg.note_in_flight(graph)  # this is the first pass, so no wait has moved


def _dense(at: fx.Node, node: fx.Node) -> fx.Node:
    if tg.is_contiguous(node):
        return node
    return tg.emit(at, aten.clone.default, node, memory_format=torch.contiguous_format)


def _moved(at: fx.Node, node: fx.Node, source: int, destination: int) -> fx.Node:
    dims = list(range(len(tg.shape_of(node))))
    dims.insert(destination, dims.pop(source))
    return node if source == destination else tg.emit(at, aten.permute.default, node, dims)


def _as_matrix(at: fx.Node, node: fx.Node, split: int = -1) -> fx.Node:
    shape = tg.shape_of(node)
    return tg.reshape(at, node, (math.prod(shape[:split]), math.prod(shape[split:])))


def _gathered(at: fx.Node, shard: fx.Node, call: ops.AsyncTPCall) -> fx.Node:
    """With the gathered dimension first. gloo gathers float8 only as bytes."""
    dtype = shard.meta["val"].dtype
    sent = _moved(at, tg.view_as_dtype(at, shard, torch.uint8 if dtype.itemsize == 1 else dtype), call.dim, 0)
    whole = tg.emit(at, tg.Kind.ALL_GATHER.operator, _dense(at, sent), call.ranks, call.group)
    return tg.view_as_dtype(at, tg.emit(at, tg.WAIT, whole), dtype)


def _product(at: fx.Node, call: ops.AsyncTPCall, index: int, left: fx.Node, scale: fx.Node | None) -> fx.Node:
    if scale is None:
        return tg.emit(at, call.matmul, left, call.rights[index])
    if tg.count_of(scale) != 1:
        scale = _dense(at, _as_matrix(at, scale))
    scaling = (scale, call.right_scales[index], call.biases[index], None, call.dtype, call.fast_accumulation)
    return tg.emit(at, call.matmul, _dense(at, left), call.rights[index], *scaling)


def _parts(node: fx.Node) -> list[tuple[int, fx.Node]]:
    """The nodes that take a tuple or a list apart, with their indices."""
    return [(user.args[1], user) for user in node.users]  # type: ignore[misc]


def _replace_gather(at: fx.Node, call: ops.AsyncTPCall) -> None:
    dim, scale, ndim = call.dim, call.left_scale, len(tg.shape_of(call.left))
    if call.gathers_scale:
        scale = _gathered(at, scale, call)
    elif scale is not None and tg.count_of(scale) != 1:
        scale = _moved(at, scale, dim, 0)
    whole = _gathered(at, call.left, call)
    if dim == ndim - 1:
        left, rows, place = tg.transpose(at, _as_matrix(at, whole, 1)), tg.shape_of(whole)[1:], 0
    else:
        left, rows, place = _as_matrix(at, whole), tg.shape_of(whole)[:-1], dim
    for is_products, part in _parts(at):
        for index, result in _parts(part) if is_products else ():
            if result.users:
                product = _product(at, call, index, left, scale)
                product = tg.reshape(at, product, (*rows, tg.shape_of(product)[1]))
                result.replace_all_uses_with(tg.laid_out_like(at, _moved(at, product, 0, place), result))
            at.graph.erase_node(result)
        if part.users:
            part.replace_all_uses_with(tg.laid_out_like(at, _moved(at, whole, 0, dim), part))
        at.graph.erase_node(part)
    at.graph.erase_node(at)


def _replace_scatter(at: fx.Node, call: ops.AsyncTPCall) -> None:
    shape, dim, ranks = tg.shape_of(at), call.dim, call.ranks
    product = _product(at, call, 0, _as_matrix(at, call.left), call.left_scale)
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim:-1])
    if by_column := dim == len(shape) - 1:
        product = tg.transpose(at, product)
    elif outer != 1:
        dealt = _moved(at, tg.reshape(at, product, (outer, ranks, inner, shape[-1])), 1, 0)
        product = _as_matrix(at, _dense(at, dealt))
    rows = tg.emit(at, tg.Kind.REDUCE_SCATTER.operator, _dense(at, product), call.reduction, ranks, call.group)
    rows = tg.emit(at, tg.WAIT, rows)
    tg.replace(at, tg.reshape(at, _dense(at, tg.transpose(at, rows)) if by_column else rows, shape))
