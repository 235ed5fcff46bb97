"""Tensors' memory and streams, and what stands between an operator and its kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import ScalingType
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# The public `torch.nn.functional.scaled_mm` cannot write into a given tensor.
scaled_mm = torch._scaled_mm
# Raises on a CPU. A GPU prints the message and stops, and the host does not wait.
assert_async = torch._assert_async


def block_scaled_mm(
    a: torch.Tensor, b: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, out: torch.Tensor
) -> None:
    """Only `_scaled_mm_v2` takes padded scales, and only `_scaled_mm` takes float8_e5m2."""
    if a.dtype == torch.float8_e5m2:
        scaled_mm(a, b, rows, columns, None, None, out.dtype, out=out)
    else:
        by_row, square = ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value
        torch.ops.aten._scaled_mm_v2.out(a, b, [rows], [by_row], [], [columns], [square], [], None, out.dtype, out=out)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, function, tree)


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share their memory, even if it is empty."""
    return tensor.untyped_storage()._cdata


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """Memory that `device` addresses, even if it lies on a GPU that this process cannot see. It keeps nothing alive."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def current_stream(device: torch.device) -> int:
    """Its handle, many times sooner than `torch.cuda.current_stream` gives it."""
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


def schema_of_operator(target: object) -> torch.FunctionSchema | None:
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


class Intercepted(TorchDispatchMode):
    """While this is active, operators go to `handle`, with their arguments and keywords."""

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard against Dynamo takes longer than a small operator

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(target, args, kwargs or {})


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph has its casts already. The caller's autocast, as around `backward()`, must not add more."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    return run


def as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`without_autocast`, and below autograd, whose wrappers take the host as long as a small collective does."""

    def run(*args: Any) -> Any:
        with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            return function(*args)

    return run
