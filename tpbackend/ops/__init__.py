"""The fused operators, `torch.ops.tpbackend.*`. They are private: a graph that holds one is not for storing."""

from .gather import ALL_GATHER_MATMUL
from .scatter import MATMUL_REDUCE_SCATTER

__all__ = ["ALL_GATHER_MATMUL", "MATMUL_REDUCE_SCATTER"]
