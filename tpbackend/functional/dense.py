"""A matmul with the collective before it or after it, as one call.

Dynamo traces each public function, which only turns `group` and `options` into constants.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.calls import needs_derivative
from . import products
from .operands import checked, for_each_weight, row_dimension
from .running import opaque
from .settings import Frozen, Group, frozen, name_of_group, target_of

PerWeight = Tensor | Sequence[Tensor | None] | None
Options = Mapping[str, Any] | None


def all_gather_matmul(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    group: Group,
    dim: int = 0,
    *,
    bias: PerWeight = None,
    x_scale: Tensor | None = None,
    weight_scale: PerWeight = None,
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
    regather: bool = False,
    options: Options = None,
) -> Any:
    """`gather(x, dim) @ weight + bias`, or a list of those for a list of weights, which share the gather.

    Each weight is `[k, n]`, with any strides and an `n` of this rank's own. The backward reduce-scatters the gradient
    of `x`. With `regather`, it also gathers `x` again for the weights' gradients, so that only the shard is saved.
    """
    scaling = (x_scale, weight_scale, out_dtype, fast_accumulation)
    return _all_gather_matmul(x, weight, bias, scaling, dim, regather, name_of_group(group), frozen(options))


def matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    group: Group,
    dim: int = 0,
    *,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
    options: Options = None,
) -> Tensor:
    """This rank's part along `dim` of the sum of every rank's `x @ weight`, plus `bias`. The backward gathers.

    `bias` is added once, after the sum. Every rank gets its whole gradient.
    """
    scaling = (x_scale, weight_scale, out_dtype, fast_accumulation)
    return _matmul_reduce(x, weight, bias, scaling, (dim,), name_of_group(group), frozen(options))


def matmul_all_reduce(
    x: Tensor,
    weight: Tensor,
    group: Group,
    *,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
    options: Options = None,
) -> Tensor:
    """The sum of every rank's `x @ weight`, plus `bias`.

    As in Megatron and DTensor, every rank is taken to have the result's whole gradient, so the backward sends nothing.
    """
    scaling = (x_scale, weight_scale, out_dtype, fast_accumulation)
    return _matmul_reduce(x, weight, bias, scaling, (), name_of_group(group), frozen(options))


def replicated_matmul(
    x: Tensor, weight: Tensor, group: Group, *, bias: Tensor | None = None, options: Options = None
) -> Tensor:
    """`x @ weight + bias` for an `x` that is the same on every rank. The backward all-reduces its gradient."""
    return _replicated_matmul(x, weight, bias, name_of_group(group), frozen(options))


@opaque
def _all_gather_matmul(
    x: Tensor, weight: Any, bias: Any, scaling: tuple[Any, ...], dim: int, regather: bool, group: str, options: Frozen
) -> Any:
    if not (alone := isinstance(weight, Tensor)) and not (isinstance(weight, list | tuple) and weight):
        raise TypeError(f"weight must be a tensor or a list of one or more, not {weight!r}")
    weights: list[Any] = [weight] if alone else list(weight)
    biases, scales = for_each_weight("bias", bias, weight), for_each_weight("weight_scale", scaling[1], weight)
    operands = checked(x, weights, biases, (scaling[0], scales, *scaling[2:]))
    target, dim = target_of(group, options), row_dimension(dim, x)
    if needs_derivative(tensors := (operands.x, *weights, *biases)):
        results = list(products.GatheredProducts.apply((target, operands, dim, regather), *tensors))
    else:
        results = products.gathered_products(target, "inference", operands, dim, False)
    return results[0] if alone else results


@opaque
def _matmul_reduce(
    x: Tensor, weight: Tensor, bias: Any, scaling: tuple[Any, ...], dims: tuple[int, ...], group: str, options: Frozen
) -> Tensor:
    """`dims` holds the dimension to scatter, or nothing for an all-reduce."""
    operands = checked(x, [weight], [bias], (scaling[0], [] if scaling[1] is None else [scaling[1]], *scaling[2:]))
    target, dim = target_of(group, options), row_dimension(dims[0], x) if dims else None
    if dim is not None and x.shape[dim] % target.common.ranks:
        problem = f"x has {x.shape[dim]} rows on dim {dim}, which do not divide among {target.common.ranks} ranks"
        raise ValueError(f"{problem}; pad it")
    if needs_derivative(tensors := (operands.x, *operands.weights, *operands.biases)):
        return products.ReducedProduct.apply((target, operands, dim), *tensors)
    return products.reduced_product(target, "inference", operands, dim)


@opaque
def _replicated_matmul(x: Tensor, weight: Tensor, bias: Any, group: str, options: Frozen) -> Tensor:
    x, (weight,), (bias,), _ = checked(x, [weight], [bias])
    if needs_derivative((x, weight, bias)):
        return products.ProductOfReplica.apply(target_of(group, options), x, weight, bias)
    return torch.nn.functional.linear(x, weight.T, bias)
