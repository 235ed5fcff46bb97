"""An expert-parallel layer: tokens travel to their experts' matmuls and back, with no host synchronisation.

Rank `r` of the group has experts `r * local` to `(r + 1) * local`, as weights of `[local, k, n]`.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import routed
from .dense import Options, PerWeight
from .operands import for_each_weight
from .running import opaque
from .settings import Frozen, Group, frozen, name_of_group, target_of

Capacity = int | Literal["exact"] | None


class Routing(NamedTuple):
    """Where a layer's tokens have gone. Only `ends` is for the caller to read."""

    ends: Tensor  # int32: where each of this rank's experts' rows end, as `grouped_mm` takes its offsets
    tables: tuple[Tensor, ...]
    router_weights: Tensor
    capacity: int
    group: str
    options: Frozen


def dispatch_matmul(
    x: Tensor,
    choices: Tensor,
    router_weights: Tensor,
    weight: Tensor | Sequence[Tensor],
    group: Group,
    *,
    max_tokens: int | None = None,
    capacity: Capacity = None,
    x_scale: Tensor | None = None,
    weight_scale: PerWeight = None,
    out_dtype: torch.dtype | None = None,
    options: Options = None,
) -> tuple[Any, Routing]:
    """Send each token to the experts that it has chosen, and multiply it by their weights.

    `x` is `[..., k]`, and `choices` and `router_weights` are `[..., top_k]`. The product, or each for a list of
    weights, has `capacity` rows: each expert's in turn, and then zeros. Pass the routing on to `matmul_combine`.

    If ranks differ in their numbers of tokens, all must pass the same `max_tokens`. `capacity` is by default
    `ranks * max_tokens * top_k`, which is always enough. A smaller one saves memory, and it is an error to exceed it.
    "exact" reads the count on the host.
    """
    name, given = name_of_group(group), frozen(options)
    scaling = (x_scale, weight_scale, out_dtype)
    products, ends, tables = _dispatch(x, choices, router_weights, weight, scaling, max_tokens, capacity, name, given)
    # The router's weights have been sent, so a later change of them must not reach their gradient.
    sent = router_weights.clone() if router_weights.requires_grad else router_weights.detach()
    routing = Routing(ends, tuple(tables), sent, products[0].shape[0], name, given)
    return products[0] if isinstance(weight, Tensor) else products, routing


def matmul_combine(
    x: Tensor,
    weight: Tensor,
    routing: Routing,
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """For each of this rank's tokens: the sum over its experts of their row of `x @ weight`, times the router's weight.

    `x` has the rows that `dispatch_matmul` gave. Those past the last expert's are ignored, and get a gradient of zero.
    """
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be the second result of dispatch_matmul, not {type(routing).__name__}")
    return _combine(x, weight, (x_scale, weight_scale, out_dtype), *routing)


def swiglu_experts(
    x: Tensor,
    choices: Tensor,
    router_weights: Tensor,
    gate_up: Tensor | Sequence[Tensor],
    down: Tensor,
    group: Group,
    *,
    max_tokens: int | None = None,
    capacity: Capacity = None,
    options: Options = None,
) -> Tensor:
    """`dispatch_matmul`, `silu(gate) * up` and `matmul_combine`, in a time that does not depend on `capacity`.

    `gate_up` is the two weights, or one that has the gate's columns and then the others.
    """
    sizes = (max_tokens, capacity)
    return _swiglu_experts(x, choices, router_weights, gate_up, down, *sizes, name_of_group(group), frozen(options))


def _weights(name: str, given: Any) -> list[Tensor]:
    if not (isinstance(given, Tensor) or (isinstance(given, list | tuple) and given)):
        raise TypeError(f"{name} must be a tensor or a list of one or more, not {given!r}")
    return for_each_weight(name, given, given)


@opaque
def _dispatch(
    x: Tensor,
    choices: Tensor,
    router_weights: Tensor,
    weight: Any,
    scaling: tuple[Any, ...],
    max_tokens: int | None,
    capacity: Capacity,
    group: str,
    options: Frozen,
) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    scales = for_each_weight("weight_scale", scaling[1], weight)
    operands = routed.checked_stacks(x, _weights("weight", weight), (scaling[0], scales, scaling[2], False))
    layer = routed.route(target_of(group, options), operands, choices, router_weights, max_tokens, capacity)
    return routed.dispatched(layer, operands, True), layer.ends, list(layer.tables)


@opaque
def _combine(
    x: Tensor,
    weight: Tensor,
    scaling: tuple[Any, ...],
    ends: Tensor,
    tables: tuple[Tensor, ...],
    router_weights: Tensor,
    capacity: int,
    group: str,
    options: Frozen,
) -> Tensor:
    scales = [] if scaling[1] is None else [scaling[1]]
    operands = routed.checked_stacks(x, [weight], (scaling[0], scales, scaling[2], False))
    if x.dim() != 2 or x.shape[0] != capacity:
        raise ValueError(f"x is {list(x.shape)}, and must be a matrix of the {capacity} rows that dispatch_matmul gave")
    if weight.shape[0] != ends.shape[0]:
        raise ValueError(f"weight has {weight.shape[0]} experts, and dispatch_matmul's had {ends.shape[0]}")
    target, top_k = target_of(group, options), router_weights.shape[-1]
    layer = routed.Layer(target, tables, ends, tables[0].shape[0] // (target.common.ranks * top_k), top_k, capacity)
    return routed.combined(layer, operands, router_weights, True)


@opaque
def _swiglu_experts(
    x: Tensor,
    choices: Tensor,
    router_weights: Tensor,
    gate_up: Any,
    down: Tensor,
    max_tokens: int | None,
    capacity: Capacity,
    group: str,
    options: Frozen,
) -> Tensor:
    operands = routed.checked_stacks(x, _weights("gate_up", gate_up), (), "gate_up")
    (local, _, width), count = operands.weights[0].shape, len(operands.weights)
    if operands.scaling:
        raise TypeError(f"x is {x.dtype}; for float8, call dispatch_matmul and matmul_combine")
    if count > 2 or width * count % 2 or operands.weights[-1].shape[2] != width:
        raise ValueError("gate_up must be two weights of one shape, or one with an even number of columns")
    (down,) = routed.checked_stacks(operands.x.new_empty(0, width * count // 2), [down], (), "down").weights
    if down.shape[0] != local:
        raise ValueError(f"down has {down.shape[0]} experts, and gate_up has {local}")
    layer = routed.route(target_of(group, options), operands, choices, router_weights, max_tokens, capacity)
    hidden = routed.gated(layer, operands, (down, router_weights))
    return routed.combined(layer, operands._replace(x=hidden, weights=[down]), router_weights, False)
