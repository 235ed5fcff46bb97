"""Which nodes share memory, and which write to it."""

import operator

import torch
from torch import fx

from ..compat.fx import UNSAFE_VIEW, argument, schema_of
from .chains import operands, reachable
from .collectives import WAIT, WAIT_MANY

_CONCATENATIONS = (torch.ops.aten.cat.default, torch.ops.aten.constant_pad_nd.default)


def mutates(node: fx.Node) -> bool:
    schema = schema_of(node)
    return schema is not None and schema.is_mutable


def _aliased_argument(node: fx.Node) -> fx.Node | list[fx.Node] | None:
    # These return their argument, though their schemas do not say so.
    if node.target in (WAIT, WAIT_MANY, UNSAFE_VIEW):
        return node.args[0]  # type: ignore[return-value]
    schema = schema_of(node)
    if schema is None or not any(result.alias_info for result in schema.returns):
        return None
    return next((argument(node, declared.name) for declared in schema.arguments if declared.alias_info), None)


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory `node` may return: it is a view, a wait or an in-place operator."""
    if node.target is operator.getitem:
        parent, index = node.args
        assert isinstance(parent, fx.Node)
        aliased = _aliased_argument(parent)
        if isinstance(aliased, list | tuple):
            return aliased[index]  # type: ignore[index]
        return None if aliased is None else parent
    aliased = _aliased_argument(node)
    return aliased if isinstance(aliased, fx.Node) else None


def base_of(node: fx.Node) -> fx.Node:
    """The node that owns `node`'s memory."""
    while (parent := viewed(node)) is not None:
        node = parent
    return node


def views_of(node: fx.Node) -> list[fx.Node]:
    """`node`, and the views and waits that descend from it without reading or writing it, in graph order."""
    return reachable(node, lambda base: (user for user in base.users if viewed(user) is base and not mutates(user)))


def shares_with_operand(node: fx.Node) -> bool:
    """Whether Inductor may keep a tensor that others read inside `node`, as it does with the operands of a cat."""

    def inside(outer: fx.Node) -> list[fx.Node]:
        parts = operands(outer) if outer.target in _CONCATENATIONS else [viewed(outer)]
        return [part for part in parts if part is not None and part.op == "call_function"]

    base = base_of(node)
    return any(len(part.users) > 1 for part in reachable(base, inside) if part is not base)


def why_not_overwritable(node: fx.Node) -> str | None:
    """Why the one reader of `node` must not overwrite it. None if that is proven safe."""
    tensor = node.meta["val"]
    if base_of(node).op != "call_function":
        return "is an input or a constant of the graph"
    while True:
        if any(user.op == "output" for user in node.users):
            return "is returned, or saved for backward"
        if len(node.users) > 1:
            return "is also read elsewhere"
        if (parent := viewed(node)) is None:
            break
        node = parent
    producer = node
    if node.target is operator.getitem:
        producer = node.all_input_nodes[0]
        if any(user is not node and user.args[1:] == node.args[1:] for user in producer.users):
            return "is also read elsewhere"
    if schema_of(producer) is None:
        return f"comes from {producer.name}, which may return memory that it does not own"
    if shares_with_operand(node):
        return "joins tensors that are also read elsewhere"
    if tensor.dtype != node.meta["val"].dtype:
        return "is a view as another dtype"
    return None
