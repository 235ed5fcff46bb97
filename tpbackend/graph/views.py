"""Emit the views and copies that give a tensor's elements the order and the strides that its readers expect."""

from collections.abc import Sequence

import torch
from torch import fx

from .aliases import viewed
from .chains import keeps_order
from .collectives import WAIT
from .editing import emit, emit_size, erase_unused, replace, reshape
from .index_map import Axis, Factor, IndexMap, dense_order, layout_of, merged
from .sizes import Size, count_of, shape_of, strides_of
from .waits import drop_waits

aten = torch.ops.aten


def view_as_dtype(before: fx.Node, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return node if node.meta["val"].dtype == dtype else emit(before, aten.view.dtype, node, dtype)


def _permute(before: fx.Node, node: fx.Node, dims: list[int]) -> fx.Node:
    return node if dims == sorted(dims) else emit(before, aten.permute.default, node, dims)


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _order(factors: Sequence[Factor]) -> list[int]:
    order = dense_order(factors)
    assert order is not None, "a proof checks that its maps cover their source"
    return order


def rearrange(before: fx.Node, node: fx.Node, shape: Sequence[Size], *, have: Axis = (), want: Axis = ()) -> fx.Node:
    """Reorder a source's elements from the order `have` to the order `want`. Each defaults to the source's own."""
    have, want = merged(have), merged(want)
    if have != want:
        if len(have) > 1:
            node = _permute(before, reshape(before, node, [factor.size for factor in have]), _order(have))
        if len(want) > 1:
            node = reshape(before, node, [want[index].size for index in _order(want)])
            node = _permute(before, node, _inverse(_order(want)))
    return reshape(before, node, shape)


def rearrange_as(
    before: fx.Node, node: fx.Node, dtype: torch.dtype, shape: Sequence[Size], *, have: Axis = (), want: Axis = ()
) -> fx.Node:
    """As `rearrange`, and viewed as `dtype`. `have` counts the node's elements, and `want` those of `dtype`."""
    old, new = node.meta["val"].itemsize, dtype.itemsize
    if old == new:
        return view_as_dtype(before, rearrange(before, node, shape, have=have, want=want), dtype)
    # The smaller elements are the ones to reorder, since an order may part the bytes of a larger one.
    if new < old:
        return rearrange(before, _flat_view(before, node, dtype), shape, have=_in_parts(have, old // new), want=want)
    ordered = rearrange(before, node, [count_of(node)], have=have, want=_in_parts(want, new // old))
    return reshape(before, _flat_view(before, ordered, dtype), shape)


def _in_parts(order: Axis, parts: int) -> Axis:
    finer = IndexMap((order,)).resized(parts, 1)
    assert finer is not None, "any element can be split"
    return finer.flat


def _flat_view(before: fx.Node, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    flat = reshape(before, node, [count_of(node)])
    if strides_of(flat) != (1,) or not _is_aligned(flat, dtype.itemsize):
        flat = emit(before, aten.clone.default, flat, memory_format=torch.contiguous_format)
    return view_as_dtype(before, flat, dtype)


def _is_aligned(node: fx.Node, itemsize: int) -> bool:
    """Whether it starts where a tensor of such elements does. Fake values cannot tell: no guard fixes their offsets."""
    while node.meta["val"].itemsize < itemsize:
        if (parent := viewed(node)) is None or not (keeps_order(node) or node.target is aten.view.dtype):
            return False
        node = parent
    return True


def laid_out_like(before: fx.Node, node: fx.Node, model: fx.Node, *, copy: bool = False) -> fx.Node:
    """`node` with the strides of the dense tensor `model`, which the views that follow rely on."""
    if count_of(model) == 0 or (not copy and merged(layout_of(node)) == merged(layout_of(model))):
        return node
    order = _order(layout_of(model))
    dense = emit(before, aten.clone.default, _permute(before, node, order), memory_format=torch.contiguous_format)
    return _permute(before, dense, _inverse(order))


def emit_layout(before: fx.Node, order: Axis) -> list[int | fx.Node]:
    """Encode `order` as a fused operator's `layout`: the sizes to view a tensor as, and then their permutation."""
    stored = _order(order) if len(order) > 1 else []
    return [*(emit_size(before, order[index].size) for index in stored), *_inverse(stored)]


def replace_reduction(node: fx.Node, result: fx.Node, order: Axis) -> None:
    """Remove a collective and its waits. Its readers get the elements of `result` in this order."""
    same = rearrange(node, result, shape_of(node), want=order)
    drop_waits(node)
    replace(node, laid_out_like(node, same, node))


def replace_gather(
    chain: list[fx.Node], maps: dict[fx.Node, IndexMap], owner: fx.Node, gathered: fx.Node | None, order: Axis
) -> None:
    """Remove a gather, the first node of `chain`. `gathered` holds the elements of its result in this order."""
    root = chain[0]
    rebuilt = list(dict.fromkeys((owner, root)))
    rest = [node for node in chain if node not in rebuilt]
    for wait in [node for node in rest if node.target is WAIT]:
        rest.remove(wait)
        replace(wait, wait.all_input_nodes[0])
    # `gathered` becomes the memory of `owner`. Tensors that had other memory still get their own.
    for node in rebuilt:
        rest = erase_unused(rest)
        if node.users:
            assert gathered is not None
            same = rearrange_as(
                root, gathered, node.meta["val"].dtype, shape_of(node), have=order, want=maps[node].flat
            )
            node.replace_all_uses_with(laid_out_like(root, same, node, copy=node is not owner))
        node.graph.erase_node(node)
