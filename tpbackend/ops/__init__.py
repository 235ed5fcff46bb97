"""The fused operators, `torch.ops.tpbackend.*`. They are private: a graph that holds one is not for storing."""

from .all_reduce import MATMUL_ALL_REDUCE
from .gather import ALL_GATHER_MATMUL
from .merged import CONFIRM_MERGED
from .product_gather import MATMUL_ALL_GATHER
from .scatter import MATMUL_REDUCE_SCATTER
from .unread_gather import UNREAD_ALL_GATHER

__all__ = [
    "ALL_GATHER_MATMUL",
    "CONFIRM_MERGED",
    "MATMUL_ALL_GATHER",
    "MATMUL_ALL_REDUCE",
    "MATMUL_REDUCE_SCATTER",
    "UNREAD_ALL_GATHER",
]
