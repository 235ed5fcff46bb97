"""The fused operators as differentiable functions, which need no compiler."""

from .dense import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter

__all__ = ["all_gather_matmul", "matmul_all_reduce", "matmul_reduce_scatter"]
