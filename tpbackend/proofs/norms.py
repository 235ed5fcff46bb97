"""Prove that a residual add and an RMSNorm follow a reduced product, as they do twice in each transformer block."""

from dataclasses import dataclass

import torch
from torch import fx

from ..compat.fx import CASTS, FUSED_RMS_NORM, argument
from ..graph.chains import keeps_order, needed_since, only_reader, operands
from ..graph.index_map import is_contiguous
from ..graph.placement import may_precede
from ..graph.refusals import mutation_between
from ..graph.sizes import shape_of
from .sums import Partial

aten = torch.ops.aten


@dataclass(frozen=True)
class Norm:
    hidden: fx.Node  # the all-reduce's result plus the residual
    normed: fx.Node
    residual: fx.Node
    weight: fx.Node
    epsilon: float
    nodes: list[fx.Node]  # from the all-reduce to `normed`
    late: list[fx.Node]  # nodes after the all-reduce that the residual and the weight need


def prove_norm(partial: Partial) -> Norm | None:
    """None unless nothing else reads what lies between, as a backward graph would."""
    reduce = partial.collective.node
    chain = [reduce]
    while (reader := only_reader(chain[-1])) and keeps_order(reader) and operands(reader) == chain[-1:]:
        chain.append(reader)
    if partial.kept or len(partial.held.map.flat) > 1 or reader is None or reader.target is not aten.add.Tensor:
        return None
    hidden, residual = reader, _other_operand(reader, chain[-1])
    if residual is None or argument(hidden, "alpha") != 1 or not _is_like(residual, hidden, chain[-1]):
        return None
    if shape_of(hidden)[-1:] != partial.held.shape[1:] or not (found := _norm_of(hidden)):
        return None
    steps, weight, epsilon = found
    normed, inside = max(steps), {*steps, hidden}
    tensor = weight.meta["val"]
    if (tensor.dtype, tensor.device, shape_of(weight)) != (_dtype(hidden), _device(hidden), shape_of(hidden)[-1:]):
        return None
    if not _is_like(normed, hidden) or not (is_contiguous(hidden) and is_contiguous(normed)):
        return None
    if any(user not in inside for step in steps if step is not normed for user in step.users):
        return None
    late = needed_since(reduce, (residual, weight))
    if not all(may_precede(node, partial.collective) for node in late) or mutation_between(reduce, normed):
        return None
    return Norm(hidden, normed, residual, weight, epsilon, [*chain, *inside], late)


def _dtype(node: fx.Node) -> torch.dtype:
    return node.meta["val"].dtype


def _device(node: fx.Node) -> torch.device:
    return node.meta["val"].device


def _is_like(*nodes: fx.Node) -> bool:
    return len({(shape_of(node), _dtype(node), _device(node)) for node in nodes}) == 1


def _other_operand(node: fx.Node, operand: fx.Node) -> fx.Node | None:
    others = [each for each in node.args[:2] if each is not operand]
    is_tensor = len(others) == 1 and isinstance(getattr(others[0], "meta", {}).get("val"), torch.Tensor)
    return others[0] if is_tensor else None  # type: ignore[return-value]


def _is_cast(node: fx.Node, *dtypes: torch.dtype) -> bool:
    return node.target in CASTS and _dtype(node) in dtypes and _device(node) == _device(operands(node)[0])


def _norm_of(hidden: fx.Node) -> tuple[list[fx.Node], fx.Node, float] | None:
    """The nodes of `hidden * rsqrt(mean(hidden ** 2) + epsilon) * weight`, its weight and its epsilon."""
    wide = [hidden, *(user for user in hidden.users if _is_cast(user, torch.float32))]
    for source in wide:
        squares = ((aten.pow.Tensor_Scalar, (source, 2)), (aten.mul.Tensor, (source, source)))
        for user in source.users:
            if user.target is FUSED_RMS_NORM and source is hidden and (found := _fused_norm(user, hidden)):
                return found
            is_square = (user.target, user.args) in squares and _dtype(user) == torch.float32
            if is_square and (found := _spelled_out(user, wide)):
                return found
    return None


def _fused_norm(node: fx.Node, hidden: fx.Node) -> tuple[list[fx.Node], fx.Node, float] | None:
    source, axes, weight, epsilon = (argument(node, name) for name in ("input", "normalized_shape", "weight", "eps"))
    result = only_reader(node)
    if source is not hidden or len(axes) != 1 or weight is None or epsilon is None or not result or result.args[1] != 0:
        return None
    return [node, result], weight, epsilon


def _spelled_out(square: fx.Node, wide: list[fx.Node]) -> tuple[list[fx.Node], fx.Node, float] | None:
    steps = [square]
    for targets in ([aten.mean.dim], [aten.add.Tensor, aten.add.Scalar], [aten.rsqrt.default], [aten.mul.Tensor]):
        if (reader := only_reader(steps[-1])) is None or reader.target not in targets:
            return None
        steps.append(reader)
    _, mean, shifted, scale, scaled = steps
    last, epsilon, source = len(shape_of(square)) - 1, shifted.args[1], _other_operand(scaled, scale)
    if list(argument(mean, "dim") or ()) not in ([-1], [last]) or not argument(mean, "keepdim"):
        return None
    if _dtype(mean) != torch.float32 or not isinstance(epsilon, float) or argument(shifted, "alpha") != 1:
        return None
    if source not in wide:
        return None
    steps += {operands(square)[0], source} - {wide[0]}
    # Models round to their dtype before the weight, or after it.
    result, weight, dtype = scaled, None, _dtype(wide[0])
    while (weight is None or _dtype(result) != dtype) and (reader := only_reader(result)):
        if weight is None and reader.target is aten.mul.Tensor and (weight := _other_operand(reader, result)):
            if _is_cast(weight, torch.float32) and only_reader(weight):
                steps.append(weight)
                weight = operands(weight)[0]
        elif not _is_cast(reader, dtype):
            return None
        steps.append(result := reader)
    return None if weight is None else (steps, weight, epsilon)
