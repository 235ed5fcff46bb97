"""Prove that an RMSNorm follows a reduced product, with or without a residual add, as it does twice in each block."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from ..compat.fx import CASTS, FUSED_RMS_NORM, argument, tags_of
from ..graph.chains import keeps_order, moves_elements, needed_since, only_reader, operands
from ..graph.index_map import is_contiguous
from ..graph.matmuls import nearest
from ..graph.placement import may_precede
from ..graph.refusals import Refusal, mutation_between
from ..graph.sizes import shape_of
from .sums import Partial

aten = torch.ops.aten

_ADDS = (aten.add.Tensor, aten.add.Scalar)
_ROOTS = (aten.rsqrt.default, aten.sqrt.default)
_LAYER_NORMS = (aten.native_layer_norm.default, aten.var_mean.correction)

_OTHER_FORM = Refusal(
    "it is not x * rsqrt(mean(x ** 2) + epsilon) * weight in float32, of the sum and any residual",
    "write it in that form, if the model allows",
)
_ALSO_READ = Refusal(
    "what lies between is read elsewhere too, as by a backward graph", "in inference, let only the norm read its steps"
)
_OTHER_AXES = Refusal(
    "it does not normalise each row of the product by itself", "normalise over the last dimension, if the model allows"
)
_LAYER_NORM = Refusal("it is a LayerNorm, and the kernels have only RMSNorm", "none: only an RMSNorm joins")
_NO_WEIGHT = Refusal("it has no weight", "give it a weight of ones")
_NO_EPSILON = Refusal(
    "its epsilon is not given as a constant", "give epsilon as a number, and compile without dynamic=True"
)


@dataclass(frozen=True)
class Norm:
    hidden: fx.Node  # the all-reduce's result, plus any residual
    normed: fx.Node
    residual: fx.Node | None
    weight: fx.Node  # in the dtype of `hidden`, or in float32
    epsilon: float
    nodes: list[fx.Node]  # from the all-reduce and the weight to `normed`
    late: list[fx.Node]  # nodes after the all-reduce that the residual and the weight need
    weight_offset: float = 0.0  # the norm scales by `weight + weight_offset`


class _Steps(NamedTuple):
    """The norm itself."""

    nodes: list[fx.Node]
    factor: fx.Node  # that it scales by
    epsilon: float


def prove_norm(partial: Partial) -> Norm | None:
    """None unless nothing else reads what lies between, as a backward graph would."""
    return norm if isinstance(norm := _prove(partial), Norm) else None


def refuse_norm(partial: Partial) -> Refusal | None:
    """Why the norm that follows has no proof. None if it has one, or if no norm follows."""

    def onwards(node: fx.Node) -> list[fx.Node]:
        light = moves_elements(node) or torch.Tag.pointwise in tags_of(node) or node.target in (*CASTS, aten.mean.dim)
        return list(node.users) if light or node is partial.collective.node else []

    norms = (*_ROOTS, *_LAYER_NORMS, FUSED_RMS_NORM)
    norm = next((node for node in nearest(partial.collective.node, onwards, 48) if node.target in norms), None)
    if norm is None or isinstance(refusal := _prove(partial), Norm):
        return None
    return _LAYER_NORM if norm.target in _LAYER_NORMS else refusal


def _prove(partial: Partial) -> Norm | Refusal:
    reduce = partial.collective.node
    chain = [reduce]
    while (reader := only_reader(chain[-1])) and keeps_order(reader) and operands(reader) == chain[-1:]:
        chain.append(reader)
    hidden, residual = chain[-1], None
    if reader and reader.target is aten.add.Tensor:
        hidden, residual = reader, _other_operand(reader, chain[-1])
        if residual is None or argument(hidden, "alpha") != 1 or not _is_like(residual, hidden, chain[-1]):
            return Refusal(
                "what is added before it is not a residual of the product's shape and dtype",
                "add one tensor of that shape and dtype, if the model allows",
            )
    if isinstance(steps := _norm_of(hidden), Refusal):
        return steps
    if len(partial.held.map.flat) > 1 or shape_of(hidden)[-1:] != partial.held.shape[1:]:
        return _OTHER_AXES
    weight, offset, to_weight = _weight_of(steps.factor, _dtype(hidden))
    fits = _dtype(weight) in (_dtype(hidden), torch.float32) and _device(weight) == _device(hidden)
    if not fits or shape_of(weight) != shape_of(hidden)[-1:]:
        return Refusal(
            "its weight is not one value for each column, in the product's dtype or in float32", "give it such a weight"
        )
    normed, inside = max(steps.nodes), {*steps.nodes, *chain, hidden, *partial.nodes}
    if not _is_like(normed, hidden) or not (is_contiguous(hidden) and is_contiguous(normed)):
        return Refusal("its result is not contiguous, or not in the product's dtype", "cast its result to that dtype")
    # An in-place all-reduce copies its result over the product, which is no reading of it.
    read_elsewhere = any(user not in inside for node in inside - {hidden, normed} for user in node.users)
    if read_elsewhere or not inside.isdisjoint((residual, weight)):
        return _ALSO_READ
    late = needed_since(reduce, filter(None, (residual, weight)))
    if not all(may_precede(node, partial.collective) for node in late):
        return Refusal(
            "its weight or its residual is not ready when the all-reduce starts", "compute them before the all-reduce"
        )
    if mutation_between(min([reduce, *to_weight]), normed):
        return Refusal(
            "the program writes to memory before it", "move that write before the all-reduce or after the norm"
        )
    nodes = [*{*steps.nodes, *chain, hidden, *to_weight}]
    return Norm(hidden, normed, residual, weight, steps.epsilon, nodes, late, offset)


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


def _weight_of(factor: fx.Node, dtype: torch.dtype) -> tuple[fx.Node, float, list[fx.Node]]:
    """See through `weight.float() + offset`, which would take a kernel of its own. Also returns the nodes of that."""
    offset, nodes = 0.0, []
    while factor.target in (*_ADDS, *CASTS) and len(factor.all_input_nodes) == 1:
        source, number = factor.args[0], factor.args[-1]
        if not isinstance(source, fx.Node) or _dtype(source) not in (dtype, torch.float32):
            break
        if factor.target in _ADDS and isinstance(number, int | float) and not offset:
            offset = float(number * argument(factor, "alpha"))
        elif not _is_cast(factor, torch.float32):
            break
        nodes.append(factor)
        factor = source
    return factor, offset, nodes


def _norm_of(hidden: fx.Node) -> _Steps | Refusal:
    wide = [hidden, *(user for user in hidden.users if _is_cast(user, torch.float32))]
    found: list[_Steps | Refusal] = [
        _fused_norm(user, hidden) for user in hidden.users if user.target is FUSED_RMS_NORM
    ]
    for source in wide:
        forms = ((aten.pow.Tensor_Scalar, (source, 2)), (aten.mul.Tensor, (source, source)))
        squares = [user for user in source.users if (user.target, user.args) in forms and _dtype(user) == torch.float32]
        found += [_spelled_out(square, wide) for square in squares]
    return min(found, key=lambda each: isinstance(each, Refusal), default=_OTHER_FORM)


def _fused_norm(node: fx.Node, hidden: fx.Node) -> _Steps | Refusal:
    source, axes, weight, epsilon = (argument(node, name) for name in ("input", "normalized_shape", "weight", "eps"))
    if source is not hidden or len(axes) != 1:
        return _OTHER_AXES
    if weight is None or not isinstance(epsilon, float):
        return _NO_WEIGHT if weight is None else _NO_EPSILON
    result = only_reader(node)
    return _Steps([node, result], weight, epsilon) if result and result.args[1] == 0 else _ALSO_READ


def _spelled_out(square: fx.Node, wide: list[fx.Node]) -> _Steps | Refusal:
    steps = [square]
    for targets in ([aten.mean.dim], _ADDS, [aten.rsqrt.default], [aten.mul.Tensor]):
        if (reader := only_reader(steps[-1])) is None or reader.target not in targets:
            return _OTHER_FORM if reader else _ALSO_READ
        steps.append(reader)
    _, mean, shifted, scale, scaled = steps
    last, epsilon, source = len(shape_of(square)) - 1, shifted.args[1], _other_operand(scaled, scale)
    if list(argument(mean, "dim") or ()) not in ([-1], [last]) or not argument(mean, "keepdim"):
        return _OTHER_AXES
    if not isinstance(epsilon, float):
        return _NO_EPSILON
    if _dtype(mean) != torch.float32 or argument(shifted, "alpha") != 1 or source not in wide:
        return _OTHER_FORM
    steps += {operands(square)[0], source} - {wide[0]}
    # Models round to their dtype before the weight, or after it.
    result, factor, dtype = scaled, None, _dtype(wide[0])
    while (factor is None or _dtype(result) != dtype) and (reader := only_reader(result)):
        if factor is None and reader.target is aten.mul.Tensor:
            if (factor := _other_operand(reader, result)) is None:
                return _OTHER_FORM
        elif reader.target not in CASTS:
            break
        elif not _is_cast(reader, dtype):
            return _OTHER_FORM
        steps.append(result := reader)
    if factor is None:
        return _ALSO_READ if len(result.users) > 1 else _NO_WEIGHT
    return _Steps(steps, factor, epsilon)
