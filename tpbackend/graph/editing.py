"""Add nodes to a graph, with the fake values that later passes and Inductor read."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from ..compat.distributed import c10d
from ..compat.fx import CAST, SIZE_OPERATORS, evaluate, expression_of
from ..compat.lowering import PLANNED, planned_gathers
from .aliases import views_of
from .collectives import WAIT, Collective, Kind
from .index_map import Axis, Factor, IndexMap, dense_order, merged
from .sizes import Size, product, shape_of, size_of, strides_of

aten = torch.ops.aten

_PROVENANCE = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "custom")


def fake_value(target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], graph: fx.Graph) -> Any:
    """Where a size such as `s // 2` is now 1, PyTorch's reshape may move it to another axis. This puts it back."""
    value = evaluate(target, args, kwargs, graph)
    if target is aten.reshape.default and (asked := [*map(size_of, args[1])]) != [*map(size_of, value.shape)]:
        return value if -1 in asked else evaluate(aten.as_strided.default, (value, args[1], value.stride()), {}, graph)
    return value


def emit(before: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call just before a node, and attribute it to the same source line."""
    return emit_known(before, fake_value(target, args, kwargs, before.graph), target, *args, **kwargs)


def emit_known(before: fx.Node, value: Any, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
    """As `emit`, for a call whose fake value is at hand. Computing one is most of a pass's time."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update({key: before.meta[key] for key in _PROVENANCE if key in before.meta}, val=value)
    return node


def replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def drop_waits(node: fx.Node) -> None:
    """Remove the waits on `node` and on its views."""
    for view in views_of(node):
        if view.target is WAIT and view is not node:
            replace(view, view.all_input_nodes[0])


def erase_unused(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Erase those of `nodes` that nothing else needs, and return the others."""
    kept = []
    for node in sorted(nodes, reverse=True):
        if node.users:
            kept.append(node)
        else:
            node.graph.erase_node(node)
    return kept


# For each graph: its number of inputs, and which of them, or which dimension of one, has each symbolic size.
_sources: weakref.WeakKeyDictionary[fx.Graph, tuple[int, dict[Size, tuple[int, int | None]]]]
_sources = weakref.WeakKeyDictionary()


def _source_of(graph: fx.Graph, size: Size) -> tuple[fx.Node, int | None] | None:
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


def _terms(size: Size) -> tuple[Callable[[Any, Any], Any], Sequence[Size]] | None:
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
        if not size.is_Integer and _source_of(graph, size) is None:
            if (step := _terms(size)) is None:
                return False
            pending.extend(step[1])
    return True


def has_known_size(node: fx.Node) -> bool:
    """Whether a tensor's shape follows from the sizes of the graph's inputs, and not from data."""
    return can_emit_sizes(node.graph, shape_of(node))


def emit_size(before: fx.Node, size: Size) -> int | fx.Node:
    if isinstance(size, int | sympy.Integer):
        return int(size)
    if (source := _source_of(before.graph, size)) is not None:
        return source[0] if source[1] is None else emit(before, aten.sym_size.int, *source)
    step = _terms(size)
    assert step is not None, "a proof checks its sizes with can_emit_sizes"
    return functools.reduce(functools.partial(emit, before, step[0]), [emit_size(before, term) for term in step[1]])


def run_in_place(collective: Collective) -> None:
    """Make a collective overwrite its input or, if it is an all-gather, fill a buffer that the graph allocates."""
    node = collective.node
    if collective.kind is not Kind.ALL_GATHER:
        node.target = getattr(c10d, f"{collective.kind.value}_").default
        return
    tensor, shape = node.meta["val"], [emit_size(node, size) for size in shape_of(node)]
    node.target = c10d.all_gather_into_tensor_out.default
    node.update_kwarg("out", emit(node, aten.empty.memory_format, shape, dtype=tensor.dtype, device=tensor.device))
    node.meta[PLANNED] = True
    planned_gathers.apply_for_this_graph()


def reshape(before: fx.Node, node: fx.Node, shape: Sequence[Size]) -> fx.Node:
    if shape_of(node) == tuple(shape):
        return node
    return emit(before, aten.reshape.default, node, [emit_size(before, size) for size in shape])


def expand(before: fx.Node, node: fx.Node, shape: Sequence[Size]) -> fx.Node:
    if shape_of(node) == tuple(shape):
        return node
    return emit(before, aten.expand.default, node, [emit_size(before, size) for size in shape])


def cast(before: fx.Node, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return node if node.meta["val"].dtype == dtype else emit(before, CAST, node, dtype)


def view_as_dtype(before: fx.Node, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return node if node.meta["val"].dtype == dtype else emit(before, aten.view.dtype, node, dtype)


def transpose(before: fx.Node, matrix: fx.Node) -> fx.Node:
    return emit(before, aten.permute.default, matrix, [1, 0])


def emit_parts(before: fx.Node, target: Callable[..., Any], *args: Any) -> list[fx.Node]:
    """Add a call that returns several tensors, and a node for each."""
    node = emit(before, target, *args)
    return [emit_known(before, part, operator.getitem, node, index) for index, part in enumerate(node.meta["val"])]


def _permute(before: fx.Node, node: fx.Node, dims: list[int]) -> fx.Node:
    return node if dims == sorted(dims) else emit(before, aten.permute.default, node, dims)


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _order(factors: Sequence[Factor]) -> list[int]:
    order = dense_order(factors)
    assert order is not None, "a proof checks that its maps cover their source"
    return order


def rearrange(before: fx.Node, node: fx.Node, have: Axis, want: Axis, shape: Sequence[Size]) -> fx.Node:
    """From a tensor that holds a source's elements in the order `have`, one that holds them in the order `want`."""
    have, want = merged(have), merged(want)
    if have != want:
        if len(have) > 1:
            node = _permute(before, reshape(before, node, [factor.size for factor in have]), _order(have))
        if len(want) > 1:
            node = reshape(before, node, [want[index].size for index in _order(want)])
            node = _permute(before, node, _inverse(_order(want)))
    return reshape(before, node, shape)


def layout_of(node: fx.Node) -> list[Factor]:
    return [Factor(size, stride) for size, stride in zip(shape_of(node), strides_of(node), strict=True)]


def is_contiguous(node: fx.Node) -> bool:
    return merged(layout_of(node)) == merged([Factor(product(shape_of(node)), 1)])


def is_dense(node: fx.Node) -> bool:
    return dense_order(layout_of(node)) is not None


def laid_out_like(before: fx.Node, node: fx.Node, model: fx.Node, *, copy: bool = False) -> fx.Node:
    """`node` with the strides of the dense tensor `model`, which the views that follow rely on."""
    if not copy and merged(layout_of(node)) == merged(layout_of(model)):
        return node
    order = _order(layout_of(model))
    dense = emit(before, aten.clone.default, _permute(before, node, order), memory_format=torch.contiguous_format)
    return _permute(before, dense, _inverse(order))


def from_stored(before: fx.Node, node: fx.Node, want: Axis, shape: Sequence[Size]) -> fx.Node:
    """As `rearrange`, from a tensor that is itself the source."""
    return rearrange(before, node, IndexMap.identity(shape_of(node)).flat, want, shape)


def emit_layout(before: fx.Node, order: Axis) -> list[int | fx.Node]:
    """A fused operator's `layout`. `order` reads what it sends from what its collective would have, or the reverse."""
    stored = _order(order) if len(order) > 1 else []
    return [*(emit_size(before, order[index].size) for index in stored), *_inverse(stored)]


def replace_reduction(node: fx.Node, result: fx.Node, order: Axis) -> None:
    """Remove a collective and its waits. Its readers get the elements of `result` in this order."""
    same = from_stored(node, result, order, shape_of(node))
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
            same = view_as_dtype(root, gathered, node.meta["val"].dtype)
            same = rearrange(root, same, order, maps[node].flat, shape_of(node))
            node.replace_all_uses_with(laid_out_like(root, same, node, copy=node is not owner))
        node.graph.erase_node(node)
