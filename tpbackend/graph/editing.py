"""Add nodes to a graph, with the fake values that later passes and Inductor read."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from ..compat.distributed import c10d
from ..compat.fx import CAST, evaluate
from ..compat.lowering import PLANNED, planned_gathers
from .collectives import Collective, Kind
from .sizes import Size, shape_of, size_of, source_of, terms_of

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


def erase_unused(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Erase those of `nodes` that nothing else needs, and return the others."""
    kept = []
    for node in sorted(nodes, reverse=True):
        if node.users:
            kept.append(node)
        else:
            node.graph.erase_node(node)
    return kept


def emit_size(before: fx.Node, size: Size) -> int | fx.Node:
    if isinstance(size, int | sympy.Integer):
        return int(size)
    if (source := source_of(before.graph, size)) is not None:
        return source[0] if source[1] is None else emit(before, aten.sym_size.int, *source)
    step = terms_of(size)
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


def transpose(before: fx.Node, matrix: fx.Node) -> fx.Node:
    return emit(before, aten.permute.default, matrix, [1, 0])


def emit_parts(before: fx.Node, target: Callable[..., Any], *args: Any) -> list[fx.Node]:
    """Add a call that returns several tensors, and a node for each."""
    node = emit(before, target, *args)
    return [emit_known(before, part, operator.getitem, node, index) for index, part in enumerate(node.meta["val"])]
