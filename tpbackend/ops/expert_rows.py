"""The steps of an expert layer that involve no peer, as PyTorch operators, so that a compiler can trace them."""

import torch
from torch import Tensor
from torch.library import custom_op

from ..compat.tensors import assert_async, current_stream, without_autocast
from ..triton_kernels.launch.ragged import contract_ragged
from ..triton_kernels.local import rows


def _stream(tensor: Tensor, triton: bool) -> int | None:
    return current_stream(tensor.device) if triton else None


@custom_op("tpbackend_local::checked_ends", mutates_args=())
def checked_ends(summary: Tensor, capacity: int | None) -> Tensor:
    """The ends of the experts' rows, from `Route`'s summary. All ranks have seen all choices, and fail together."""
    assert_async(summary[-2], "tpbackend: a router's choice is not the number of an expert")
    if capacity is not None:
        problem = f"the router sends one rank more rows than the capacity of {capacity}"
        assert_async(summary[-1] <= capacity, f"tpbackend: {problem}; raise it, or leave it out")
    return summary[:-2].clone()


@checked_ends.register_fake
def _(summary: Tensor, capacity: int | None) -> Tensor:
    return summary.new_empty(summary.shape[0] - 2)


@custom_op("tpbackend_local::swiglu", mutates_args=())
def swiglu(parts: list[Tensor], ends: Tensor, triton: bool) -> Tensor:
    return rows.swiglu(parts, ends, _stream(ends, triton))


@swiglu.register_fake
def _(parts: list[Tensor], ends: Tensor, triton: bool) -> Tensor:
    return parts[0].new_empty(parts[0].shape[0], parts[0].shape[1] * len(parts) // 2)


@custom_op("tpbackend_local::swiglu_backward", mutates_args=())
def swiglu_backward(grad: Tensor, parts: list[Tensor], ends: Tensor, triton: bool) -> list[Tensor]:
    return rows.swiglu_backward(grad, parts, ends, _stream(ends, triton))


@swiglu_backward.register_fake
def _(grad: Tensor, parts: list[Tensor], ends: Tensor, triton: bool) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in parts]


@custom_op("tpbackend_local::weigh", mutates_args=())
def weigh(
    grad: Tensor, x: Tensor, row_weights: Tensor, sources: Tensor, ends: Tensor, cleared: bool, triton: bool
) -> list[Tensor]:
    """See `rows.weigh`. If it is `cleared`, the first result has zeros past the last expert's rows."""
    results = rows.weigh(grad, x, row_weights, sources, ends, stream := _stream(ends, triton))
    if cleared:
        rows.clear_unused(results[0], ends, stream)
    return results


@weigh.register_fake
def _(grad: Tensor, x: Tensor, row_weights: Tensor, *_: object) -> list[Tensor]:
    return [grad.new_empty(grad.shape), grad.new_empty(grad.shape), torch.empty_like(row_weights)]


@custom_op("tpbackend_local::contract", mutates_args=())
def contract(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`a.T @ b` for each expert's rows."""
    return without_autocast(contract_ragged)(a, b, ends)


@contract.register_fake
def _(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(ends.shape[0], a.shape[1], b.shape[1])
