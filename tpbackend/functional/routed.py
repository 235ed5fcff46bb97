"""The expert functions on checked operands, and their gradients.

Each backward is the other operator, with the same routing. As in `products`, it makes the same collectives whichever
operands need gradients. Unless a matrix is `cleared`, its rows past the last expert's hold arbitrary bits.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.calls import needs_derivative
from ..compat.tensors import as_kernel
from ..ops import DispatchMatmul, MatmulCombine, MatmulReduceScatter, Route, expert_rows, pack_scales
from ..ops.experts import has_local_kernels
from ..runtime.faults import PeerError
from ..triton_kernels.local.rows import clear_unused
from .operands import Operands, check_tensor, checked
from .products import Gradients, Saved
from .running import as_backward, run
from .settings import Target


class Layer(NamedTuple):
    target: Target
    tables: tuple[Tensor, ...]  # `Route`'s sources, row weights, places, blocks and first rows
    ends: Tensor
    max_tokens: int
    top_k: int
    capacity: int

    @property
    def triton(self) -> bool:
        return has_local_kernels(self.target.common, self.ends.device)

    def call(self, kind: Any, phase: str, weights: list[Tensor], dtype: torch.dtype, *rest: Any) -> list[Tensor]:
        """The plain path works on all `capacity` rows, so the cost model has nothing to weigh."""
        (sources, _, *others), settings = self.tables, self.target.settings(kind)._replace(path="overlapped")
        sizes = (self.max_tokens, self.top_k, self.capacity)
        return run(kind(settings, [sources, *others, self.ends], *sizes, weights, dtype, *rest), self.target, phase)

    def save(self, ctx: Any, *tensors: Tensor | None) -> None:
        ctx.save_for_backward(self.ends, *self.tables, *tensors)
        ctx.layer = self._replace(tables=(), ends=None)  # type: ignore[arg-type]

    def restore(self, saved: Saved) -> tuple["Layer", Saved]:
        return self._replace(ends=saved[0], tables=saved[1:6]), saved[6:]

    def weight_gradient(self, inputs: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
        """In the weight's layout, so that it is accumulated with no copy."""
        if weight.stride(2) != 1:
            return expert_rows.contract(grad, inputs, self.ends).mT
        return expert_rows.contract(inputs, grad, self.ends)


def checked_stacks(x: Tensor, weights: list[Tensor], scaling: Sequence[Any], name: str = "weight") -> Operands:
    operands = checked(x, weights, [], scaling, stacked=name)
    if x.dtype == torch.float64:
        raise TypeError("x is torch.float64, and experts take bfloat16, float16, float32 or float8")
    for weight in weights:
        if 0 in weight.shape or weight.shape[0] != weights[0].shape[0]:
            shapes = ", ".join(str(list(each.shape)) for each in weights)
            raise ValueError(f"{name} is {shapes}; each must have the same number of experts, and none may be empty")
    return operands


def _check_choices(x: Tensor, choices: Tensor, router_weights: Tensor) -> None:
    check_tensor("choices", choices, x.device)
    check_tensor("router_weights", router_weights, x.device)
    if choices.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"choices must be torch.int64 or torch.int32, not {choices.dtype}")
    if router_weights.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"router_weights must be float32, bfloat16 or float16, not {router_weights.dtype}")
    if choices.dim() != x.dim() or choices.shape[:-1] != x.shape[:-1] or not choices.shape[-1]:
        raise ValueError(
            f"choices is {list(choices.shape)}, and must have one or more for each of {list(x.shape[:-1])} tokens"
        )
    if router_weights.shape != choices.shape:
        raise ValueError(f"router_weights is {list(router_weights.shape)}, and choices is {list(choices.shape)}")


def _check_count(name: str, value: Any, least: Any, meaning: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be {meaning}, not {value!r}")
    if value < least:
        raise ValueError(f"{name} is {value}, and must be at least {least}")


@as_kernel
def route(
    target: Target, operands: Operands, choices: Tensor, weights: Tensor, max_tokens: Any, capacity: Any
) -> Layer:
    _check_choices(x := operands.x, choices, weights)
    tokens, top_k, ranks = math.prod(x.shape[:-1]), choices.shape[-1], target.common.ranks
    _check_count("max_tokens", max_tokens := tokens if max_tokens is None else max_tokens, tokens, "an integer or None")
    max_tokens, experts = torch.sym_max(max_tokens, 1), ranks * operands.weights[0].shape[0]
    most = ranks * max_tokens * top_k
    if max_tokens * top_k * max(experts, ranks * ranks) >= 1 << 31:
        raise ValueError(f"{max_tokens} tokens are too many to route in 32 bits; call the layer on some at a time")
    if capacity == "exact" and (
        torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        raise ValueError('capacity="exact" reads a count on the host, which no graph can; give a number, or None')
    if capacity is not None and capacity != "exact":
        _check_count("capacity", capacity, 1, 'an integer, "exact" or None')
    # Without an id, ranks compare the call's sizes before anything is sent.
    settings = target.common._replace(path="auto", call_id="")
    op = Route(settings, choices.reshape(tokens, top_k), weights.detach().reshape(tokens, top_k), experts, max_tokens)
    try:
        *tables, summary = run(op, target, "")
    except PeerError as error:
        error.add_note("If ranks differ in their numbers of tokens, all must pass the same max_tokens.")
        raise
    ends = expert_rows.checked_ends(summary, None if capacity in (None, "exact") else capacity)
    if capacity == "exact":  # in steps, so that few sizes occur
        step = 1 << max((rows := max(int(summary[-1]), 1)).bit_length() - 5, 0)
        capacity = -(-rows // step) * step
    return Layer(
        target, tuple(tables), ends, max_tokens, top_k, most if capacity is None else torch.sym_min(capacity, most)
    )


def _column_scales(operands: Operands) -> list[Tensor | None]:
    assert operands.scaling
    pairs = zip(operands.scaling.columns, operands.weights, strict=True)
    return [scale if scale is None or scale.dim() == 3 else scale.expand(len(weight), 1, 1) for scale, weight in pairs]


@as_kernel
def _dispatch(
    layer: Layer, phase: str, operands: Operands, keep: bool, cleared: bool, gated: bool = False
) -> list[Tensor]:
    x, weights, _, scaling = operands
    tokens, epilogue, scales = x.reshape(-1, x.shape[-1]), [], 0
    if scaling:
        epilogue = [each for scale in _column_scales(operands) for each in (None, scale, None)]
        if scaling.rows is not None:  # even one scale for all tokens is this rank's own
            scales = scaling.rows.shape[-1]
            tokens = pack_scales(tokens, scaling.rows.reshape(-1, scales).expand(len(tokens), scales))
    dtype = scaling.dtype if scaling else x.dtype
    return layer.call(DispatchMatmul, phase, weights, dtype, epilogue, tokens, scales, keep, cleared, gated)


@as_kernel
def _combine(layer: Layer, phase: str, operands: Operands, shape: Sequence[int]) -> Tensor:
    (x, weights, _, scaling), rows, columns = operands, layer.tables[1][: layer.capacity, None], None
    if scaling:
        rows, (columns,) = rows if scaling.rows is None else rows * scaling.rows, _column_scales(operands)
    dtype = scaling.dtype if scaling else x.dtype
    (total,) = layer.call(MatmulCombine, phase, weights, dtype, [rows, columns, None], [x])
    return total.view(*shape[:-1], total.shape[1])


def dispatched(layer: Layer, operands: Operands, cleared: bool) -> list[Tensor]:
    if needs_derivative(tensors := (operands.x, *operands.weights)):
        return list(_Dispatched.apply((layer, operands, cleared), *tensors))
    return _dispatch(layer, "inference", operands, False, cleared)


def gated(layer: Layer, operands: Operands, later: Sequence[Tensor]) -> Tensor:
    """The SwiGLU of the dispatched products. Unless a backward needs those, they are never stored.

    A rank that trains only the call's `later` operands still joins its peers in the dispatch's backward.
    """
    if needs_derivative(tensors := (operands.x, *(weights := operands.weights), *later)):
        return _SwiGLU.apply(layer, *_Dispatched.apply((layer, operands, False), *tensors))
    halves = weights if weights[1:] else list(weights[0].chunk(2, 2))
    return _dispatch(layer, "inference", operands._replace(weights=halves), False, False, True)[0]


def combined(layer: Layer, operands: Operands, router_weights: Tensor, cleared: bool) -> Tensor:
    if needs_derivative(tensors := (operands.x, *operands.weights, router_weights)):
        if operands.scaling:
            raise ValueError("router_weights requires a gradient, and a float8 product has none; detach it")
        return _Combined.apply((layer, operands, cleared), *tensors)
    return _combine(layer, "inference", operands, router_weights.shape)


class _Dispatched(torch.autograd.Function):
    """The tensors are `x`, the weights, and any others for whose sake the backward must run."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Layer, Operands, bool], x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        layer, operands, cleared = how
        keep = any(ctx.needs_input_grad[2 : 2 + len(weights := operands.weights)])
        results = _dispatch(layer, "forward", operands, keep, cleared)
        layer.save(ctx, results.pop() if keep else None, *weights)
        ctx.shape = tuple(x.shape)
        return tuple(results)

    @as_backward
    def backward(ctx: Any, saved: Saved, *grads: Tensor) -> Gradients:
        layer, (rows, *weights) = ctx.layer.restore(saved)
        (x_grad,) = layer.call(
            MatmulCombine, "backward", [each.mT for each in weights], weights[0].dtype, [], list(grads)
        )
        wanted = zip(grads, weights, ctx.needs_input_grad[2:], strict=False)
        weight_grads = [
            layer.weight_gradient(rows, grad, weight) if needed else None for grad, weight, needed in wanted
        ]
        return None, x_grad.view(ctx.shape), *weight_grads, *[None] * (len(ctx.needs_input_grad) - 2 - len(weights))


class _Combined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: tuple[Layer, Operands, bool], x: Tensor, weight: Tensor, router_weights: Tensor
    ) -> Tensor:
        layer, operands, cleared = how
        layer.save(ctx, x, weight)
        ctx.how = cleared, tuple(router_weights.shape), router_weights.dtype
        return _combine(layer, "forward", operands, router_weights.shape)

    @as_backward
    def backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
        (layer, (x, weight)), (cleared, shape, dtype) = ctx.layer.restore(saved), ctx.how
        operands, trains = Operands(grad, [weight.mT], []), ctx.needs_input_grad[2]
        unweighted, *grad_rows = _dispatch(layer, "backward", operands, trains, False)
        sources, row_weights, *_ = layer.tables
        x_grad, weighted, dots = expert_rows.weigh(
            unweighted, x, row_weights, sources, layer.ends, cleared or _looks_for_nans(), layer.triton
        )
        router_grad = _own_share(layer.target, dots)[: math.prod(shape)].view(shape).to(dtype)
        return None, x_grad, layer.weight_gradient(weighted, *grad_rows, weight) if trains else None, router_grad


def _looks_for_nans() -> bool:
    """Anomaly detection reads the rows that are not in use too."""
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def _own_share(target: Target, values: Tensor) -> Tensor:
    """A reduce-scatter, as of a product with nothing to multiply."""
    values = values.view(target.common.ranks, -1)
    terms = [values[:, :0]], [values[:0]]
    op = MatmulReduceScatter(target.settings(MatmulReduceScatter), *terms, values.dtype, [None, None, values], inner=1)
    return run(op, target, "")[0].flatten()


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(layer.ends, *parts)
        ctx.triton = layer.triton
        return expert_rows.swiglu(list(parts), layer.ends, layer.triton)

    @as_backward
    def backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
        grads = expert_rows.swiglu_backward(grad, list(saved[1:]), saved[0], ctx.triton)
        return None, *([clear_unused(each, saved[0], None) for each in grads] if _looks_for_nans() else grads)
