"""The fused operators, and what a plugin needs to add one. A graph that holds one is not for storing."""

from ..cost.model import Work
from ..cost.rates import Path
from ..runtime.messages import Message
from ..triton_kernels.launch.scaled_rows import packed as pack_scales
from .all_reduce import MatmulAllReduce, MatmulAllReduceNorm
from .all_to_all import AllToAllMatmul, MatmulAllToAll
from .async_tp import AsyncTPCall, async_tp_call
from .bundle import MatmulAllReduceBundle
from .declaration import FusedOp, Settings
from .deferred import DeferAllGather, DeferredAllGather
from .dispatch import call, operator_of
from .experts import DispatchMatmul, MatmulCombine, Route
from .gather import AllGatherMatmul
from .merged import MergedReduction
from .product_gather import MatmulAllGather
from .scatter import MatmulReduceScatter
from .transfer import Transfer

# fmt: off
__all__ = [
    "AllGatherMatmul", "AllToAllMatmul", "AsyncTPCall", "DeferAllGather", "DeferredAllGather", "DispatchMatmul",
    "FusedOp", "MatmulAllGather", "MatmulAllReduce", "MatmulAllReduceBundle", "MatmulAllReduceNorm", "MatmulAllToAll",
    "MatmulCombine", "MatmulReduceScatter", "MergedReduction", "Message", "Path", "Route", "Settings", "Transfer",
    "Work", "async_tp_call", "call", "operator_of", "pack_scales",
]
