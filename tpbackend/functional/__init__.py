"""The fused operators as differentiable functions, which need no compiler."""

from .dense import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from .experts import Routing, dispatch_matmul, matmul_combine, swiglu_experts

__all__ = [
    "Routing",
    "all_gather_matmul",
    "dispatch_matmul",
    "matmul_all_reduce",
    "matmul_combine",
    "matmul_reduce_scatter",
    "swiglu_experts",
]
