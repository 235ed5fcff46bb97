"""Make a model's layers call `tpbackend.functional`, so that they fuse with or without a compiler."""

from .experts import replace_experts
from .styles import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "RowwiseParallel", "replace_experts"]
