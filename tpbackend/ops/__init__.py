"""The fused operators, and what a plugin needs to add one. A graph that holds one is not for storing."""

from ..cost.model import Work
from ..cost.rates import Path
from ..runtime.messages import Message
from .all_reduce import MatmulAllReduce, MatmulAllReduceNorm
from .async_tp import AsyncTPCall, async_tp_call
from .declaration import FusedOp, Settings
from .deferred import DeferAllGather, DeferredAllGather
from .dispatch import call, operator_of
from .gather import AllGatherMatmul
from .merged import MergedReduction
from .product_gather import MatmulAllGather
from .scatter import MatmulReduceScatter
from .transfer import Transfer

# fmt: off
__all__ = [
    "AllGatherMatmul",
    "AsyncTPCall",
    "DeferAllGather",
    "DeferredAllGather",
    "FusedOp",
    "MatmulAllGather",
    "MatmulAllReduce",
    "MatmulAllReduceNorm",
    "MatmulReduceScatter",
    "MergedReduction",
    "Message",
    "Path",
    "Settings",
    "Transfer",
    "Work",
    "async_tp_call",
    "call",
    "operator_of",
]
