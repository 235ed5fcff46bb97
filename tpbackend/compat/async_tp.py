"""The operators of PyTorch's async-TP, `torch.ops.symm_mem.fused_*`, and their kernels."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed._symmetric_memory as symm_mem

GATHER = torch.ops.symm_mem.fused_all_gather_matmul.default
SCALED_GATHER = torch.ops.symm_mem.fused_all_gather_scaled_matmul.default
SCATTER = torch.ops.symm_mem.fused_matmul_reduce_scatter.default
SCALED_SCATTER = torch.ops.symm_mem.fused_scaled_matmul_reduce_scatter.default
OPERATORS = (GATHER, SCALED_GATHER, SCATTER, SCALED_SCATTER)

# By their numbers in c10's ScalarType, the dtypes that a fused operator can return.
_DTYPES = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}

# From an operator, its arguments by name, and a function that makes the call with PyTorch's kernel, to its results.
Kernel = Callable[[Any, dict[str, Any], Callable[[], Any]], Any]


@functools.cache
def _defaults(operator: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in operator._schema.arguments}


def arguments_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By name. Up to torch 2.13 the scaled operators take result scales, and in 2.16 scaling types and swizzles."""
    defaults = _defaults(operator)
    named = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
    if "out_dtypes" in named:  # a kernel in Python gets a list of dtypes as numbers
        named["out_dtypes"] = [_DTYPES.get(each, each) for each in named["out_dtypes"]]
    return named


@contextlib.contextmanager
def overridden(kernel: Kernel) -> Iterator[None]:
    """Let `kernel` serve the four operators on CPU and CUDA."""
    library = torch.library.Library("symm_mem", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator in OPERATORS:
                # PyTorch has no CPU kernel, but the one for fake tensors is a plain collective and matmuls.
                for key, suffix in (("CUDA", ""), ("CPU", "_fallback")):
                    theirs = getattr(symm_mem, f"_{operator._opname}{suffix}")
                    library.impl(operator, _bound(kernel, operator, theirs), key, allow_override=True)
        yield
    finally:
        library._destroy()


def _bound(kernel: Kernel, operator: Any, theirs: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable  # or Dynamo would compile the kernel's own frames, when it is called after a graph break
    def run(*args: Any, **kwargs: Any) -> Any:
        return kernel(operator, arguments_of(operator, args, kwargs), lambda: theirs(*args, **kwargs))

    return run
