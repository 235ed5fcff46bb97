"""Find the experts' matmuls whose weighted sum a tensor holds. No rewrite relies on this for its values."""

import torch
from torch import fx

from ..compat.fx import CASTS, GROUPED_MMS, tags_of
from .chains import moves_elements, operands
from .collectives import WAIT
from .matmuls import factors_of, nearest

aten = torch.ops.aten

_FARTHEST = 64  # nodes, among which are also the router's weights and the masks
# These put rows back in the order of their tokens, or add up a token's rows.
_COMBINING = (
    *(aten.sum, aten.index, aten.index_select, aten.gather, aten.index_put, aten.index_copy, aten.index_add),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce),
)


def _sources(node: fx.Node) -> list[fx.Node]:
    """The floats that a light operator reads, or a matmul's addend."""
    if node.target in (aten.addmm.default, aten.baddbmm.default):
        return operands(node)
    is_light = moves_elements(node) or node.target in CASTS or torch.Tag.pointwise in tags_of(node)
    if node.target is WAIT or not (is_light or getattr(node.target, "overloadpacket", None) in _COMBINING):
        return []
    values = ((each, each.meta.get("val")) for each in node.all_input_nodes)
    return [each for each, value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]


def _multiplies_by_experts(node: fx.Node) -> bool:
    """A grouped matmul, or a batch whose weights an index has picked."""
    if node.target is not aten.bmm.default:
        return node.target in GROUPED_MMS
    for factor in factors_of(node):
        while moves_elements(factor):
            factor = operands(factor)[0]
        if factor.target is aten.index.Tensor and operands(factor)[0].meta["val"].dim() == 3:
            return True
    return False


def experts_before(node: fx.Node) -> list[fx.Node]:
    return sorted(filter(_multiplies_by_experts, nearest(node, _sources, _FARTHEST)))
