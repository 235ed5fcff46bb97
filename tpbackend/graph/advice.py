"""What to advise when a matmul is near a collective, but other arithmetic lies between them.

Advice must leave the program's values as they are. Where no such change exists, the fix starts with "none".
"""

import operator

import torch
from torch import fx

from ..compat.fx import CASTS, tags_of
from .chains import moves_elements
from .matmuls import matmul_near
from .refusals import describe

aten = torch.ops.aten

# These commute with a matmul, since they only negate or pick its rows or columns.
_COMMUTING = (aten.neg, aten.index, aten.index_select, aten.flip, aten.roll, torch.ops.prims.rev)


def fix_between_matmul_and_collective(node: fx.Node) -> str:
    """Nothing else can move: the sum over ranks of `relu(product)`, say, is not the `relu` of their sum."""
    if getattr(node.target, "overloadpacket", None) in _COMMUTING:
        return f"apply {describe(node)} to an operand of the matmul, and not to its result"
    return f"none: what is sent comes from {describe(node)}, which needs the matmul's result first"


def fix_between_gather_and_matmul(node: fx.Node) -> str:
    """Attention, say, mixes the shards, and so cannot run on each."""
    if matmul_near(node, lambda each: each.users if _may_keep_shards_apart(each) else ()):
        condition = "if all up to the matmul keeps the shards apart and is the same on every rank"
        return f"apply {describe(node)} to each shard before the gather, {condition}"
    return f"none: {describe(node)} needs the whole tensor before the matmul can start"


def _may_keep_shards_apart(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "")
    is_statistic = name.startswith(("mean.", "var_mean.")) or "layer_norm" in name or "rms_norm" in name
    is_elementwise = torch.Tag.pointwise in tags_of(node) or node.target in CASTS
    return is_statistic or is_elementwise or moves_elements(node) or node.target is operator.getitem
