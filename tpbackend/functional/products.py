"""The dense functions on checked operands, and their gradients.

No rank can see which of its peers' operands need gradients. So a backward makes the same collectives whichever do, and
it always unpacks a saved tensor, so that activation checkpointing repeats the call on every rank.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.calls import dispatch_modes
from ..compat.tensors import as_kernel
from ..ops import AllGatherMatmul, MatmulAllReduce, MatmulReduceScatter, pack_scales
from .operands import Operands
from .running import as_backward, run
from .settings import Target

Saved = tuple[Any, ...]
Gradients = tuple[Tensor | None, ...]


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def _shaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.view(shape)


def _as_shard(tensor: Tensor, dim: int) -> Tensor:
    """As `[outer, inner, k]`, where `inner` starts at `dim`."""
    if len(shape := tensor.shape) == 3 and dim == 1:
        return tensor
    return tensor.reshape(math.prod(shape[:dim]), math.prod(shape[dim:-1]), shape[-1])


def _leading(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    """All sizes but the last, with another length on `dim`."""
    return (*shape[:dim], length, *shape[dim + 1 : -1])


def _is_transposed(weight: Tensor) -> bool:
    """As that of an `nn.Linear` is. A gradient in the same layout is accumulated with no copy."""
    return bool(weight.stride(1) != 1)


def _weight_gradient(inputs: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    return (grad.T @ inputs).T if _is_transposed(weight) else inputs.T @ grad


def _gather(
    target: Target, phase: str, shard: Tensor, weights: list[Tensor], dtype: torch.dtype, **rest: Any
) -> list[Tensor]:
    settings = target.settings(AllGatherMatmul, plain=dtype is torch.float64)
    return run(AllGatherMatmul(settings, shard, weights, dtype, **rest), target, phase)


def _scatter(
    target: Target, phase: str, shape: tuple[int, ...], dim: int, *operands: Any, **rest: Any
) -> tuple[Tensor, list[Tensor]]:
    """This rank's part of the sum, which has `shape`, and the independent products."""
    settings = target.settings(MatmulReduceScatter, plain=operands[2] is torch.float64)
    rest.update(outer=math.prod(shape[:dim]), inner=math.prod(shape[dim:-1]))
    total, *others = run(MatmulReduceScatter(settings, *operands, **rest), target, phase)
    return _shaped(total, shape), others


def _all_reduce(target: Target, phase: str, shape: tuple[int, ...], *operands: Any) -> Tensor:
    settings = target.settings(MatmulAllReduce, plain=operands[2] is torch.float64)
    return _shaped(run(MatmulAllReduce(settings, *operands), target, phase)[0], shape)


@as_kernel
def gathered_products(target: Target, phase: str, operands: Operands, dim: int, keep: bool) -> list[Tensor]:
    """With `keep`, the gathered rows follow the products, as a matrix."""
    x, weights, biases, scaling = operands
    dtype, shard, rows, scales = (
        scaling.dtype if scaling else x.dtype,
        _as_shard(x, dim),
        scaling.rows if scaling else None,
        0,
    )
    epilogue: list[Tensor | None] = []
    if scaling and scaling.by_row and rows is not None:
        shard, scales = pack_scales(shard, _as_shard(rows, dim)), rows.shape[-1]
        rows = None
    for index in range(len(weights)) if scaling or biases else ():
        bias = biases[index] if biases else None
        epilogue += (rows, scaling.columns[index] if scaling else None, None if bias is None else bias[None])
    fast = bool(scaling and scaling.fast_accumulation)
    results = _gather(
        target, phase, shard, weights, dtype, epilogue=epilogue, fast_accumulation=fast, keep=keep, scales=scales
    )
    if len(shape := x.shape) > 2:
        leading = _leading(shape, dim, shape[dim] * target.common.ranks)
        for index, weight in enumerate(weights):
            results[index] = results[index].view(*leading, weight.shape[1])
    return results


@as_kernel
def reduced_product(target: Target, phase: str, operands: Operands, dim: int | None) -> Tensor:
    """Scattered on `dim`, or with None all-reduced."""
    x, weights, biases, scaling = operands
    product: tuple[Any, ...] = ([_matrix(x)], weights, x.dtype)
    if scaling:
        epilogue = [None if scaling.rows is None else _matrix(scaling.rows), scaling.columns[0], None]
        product = (*product[:2], scaling.dtype, epilogue, scaling.fast_accumulation)
    shape, width = x.shape, weights[0].shape[1]
    if dim is None:
        total = _all_reduce(target, phase, (*shape[:-1], width), *product)
    else:
        leading = _leading(shape, dim, shape[dim] // target.common.ranks)
        total, _ = _scatter(target, phase, (*leading, width), dim, *product)
    if not biases or biases[0] is None:
        return total
    # Selective checkpointing may have kept the sum, and cannot see a change that is made below autograd.
    return (total + biases[0]).to(total.dtype) if dispatch_modes() else total.add_(biases[0])


class GatheredProducts(torch.autograd.Function):
    """The tensors are `x`, the weights, and a bias for each or none at all."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Target, Operands, int, bool], x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        target, operands, dim, regather = how
        weights = operands.weights
        keep = not regather and any(ctx.needs_input_grad[2 : 2 + len(weights)])
        results = gathered_products(target, "forward", operands, dim, keep)
        ctx.save_for_backward(results.pop() if keep else x if regather else None, *weights)
        ctx.how = target, dim, regather, tuple(x.shape)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @as_backward
    def backward(ctx: Any, tensors: Saved, *given: Tensor | None) -> Gradients:
        (target, dim, regather, shape), (saved, *weights), count = ctx.how, tensors, len(given)
        grads = {index: _matrix(grad) for index, grad in enumerate(given) if grad is not None}
        if not grads:
            grads[0] = weights[0].new_zeros(math.prod(shape[:-1]) * target.common.ranks, weights[0].shape[1])
        needs, dtype = ctx.needs_input_grad[2:], weights[0].dtype
        trained, transposed = [index for index in grads if needs[index]], _is_transposed(weights[0])
        factors = [grads[index].T if transposed else grads[index] for index in trained]
        independent: list[Tensor] = []
        products: list[Tensor] = []
        if regather:
            # The empty factor ties the call to the gradients, without which a compiler would move it into the forward.
            empty, form = next(iter(grads.values()))[:, :0], "W @ G" if transposed else "G.T @ W"
            factors = factors or [empty.T if transposed else empty]
            products = _gather(target, "backward", _as_shard(saved, dim), factors, dtype, form=form)
        else:
            for factor in factors:
                independent += (factor, saved) if transposed else (saved.T, factor)
        terms = (list(grads.values()), [weights[index].T for index in grads], dtype)
        x_grad, others = _scatter(target, "backward", shape, dim, *terms, independent=independent)
        results: list[Tensor | None] = [None] * len(needs)
        for index, product in zip(trained, products or others, strict=False):
            results[index] = product.T if transposed else product
        for index, grad in grads.items() if len(needs) > count else ():
            results[count + index] = grad.sum(0) if needs[count + index] else None
        return None, x_grad, *results


class ReducedProduct(torch.autograd.Function):
    """An all-reduce's result is one value that every rank holds, and so is its gradient, which needs no collective."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Target, Operands, int | None], x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        target, operands, dim = how
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        ctx.how = target, dim, tuple(x.shape)
        return reduced_product(target, "forward", operands, dim)

    @as_backward
    def backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
        (target, dim, shape), (x, weight) = ctx.how, saved
        _, for_x, for_weight, for_bias = ctx.needs_input_grad
        if dim is None:
            grad = _matrix(grad)
            x_grad = grad @ weight.T if for_x else None
        else:
            shard, keep = _as_shard(grad, dim), for_weight or for_bias
            results = _gather(target, "backward", shard, [weight.T] * for_x, weight.dtype, keep=keep)
            x_grad, grad = results[0], results[-1]
        return (
            None,
            _shaped(x_grad, shape) if for_x and x_grad is not None else None,
            _weight_gradient(_matrix(x), grad, weight) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


class ProductOfReplica(torch.autograd.Function):
    """`x @ weight + bias` for an `x` that every rank holds whole, so that its gradient is a sum over the ranks."""

    @staticmethod
    def forward(ctx: Any, target: Target, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        ctx.how = target, tuple(x.shape)
        return _linear(x, weight.T, bias)

    @as_backward
    def backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
        (target, shape), (x, weight), grad = ctx.how, saved, _matrix(grad)
        return (
            None,
            _all_reduce(target, "backward", shape, [grad], [weight.T], weight.dtype),
            _weight_gradient(_matrix(x), grad, weight) if ctx.needs_input_grad[2] else None,
            grad.sum(0) if ctx.needs_input_grad[3] else None,
        )


# Below autograd, its result does not count as a view, which a caller could not change in place.
_linear = as_kernel(torch.nn.functional.linear)
