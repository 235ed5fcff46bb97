"""Describe matmuls, and tell whether a collective has one beside it."""

from dataclasses import dataclass

import torch
from torch import fx

from ..compat.fx import CASTS, SCALED_MM, argument
from .chains import moves_elements, reachable
from .collectives import Collective, Kind

aten = torch.ops.aten

MATMULS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, SCALED_MM}


@dataclass(frozen=True)
class Matmul:
    """`left @ right + addend`, on matrices."""

    node: fx.Node
    left: fx.Node
    right: fx.Node
    addend: fx.Node | None = None


def as_matmul(node: fx.Node) -> Matmul | None:
    if node.target is aten.mm.default:
        return Matmul(node, argument(node, "self"), argument(node, "mat2"))
    if node.target is aten.addmm.default and argument(node, "alpha") == 1 and argument(node, "beta") == 1:
        return Matmul(node, argument(node, "mat1"), argument(node, "mat2"), argument(node, "self"))
    return None


def _passes_through(node: fx.Node) -> bool:
    return (
        moves_elements(node) or node.target in CASTS or node.target in (aten.constant_pad_nd.default, aten.view.dtype)
    )


def matmuls_after(node: fx.Node) -> list[fx.Node]:
    """The matmuls of any kind that read `node`'s elements, however they are rearranged or cast."""
    chain = reachable(node, lambda parent: filter(_passes_through, parent.users))
    return sorted({user for parent in chain for user in parent.users if user.target in MATMULS})


def matmuls_before(node: fx.Node, *, summed: bool) -> list[fx.Node]:
    """The matmuls of any kind whose elements, or with `summed` whose sums, `node` holds."""

    def sources(child: fx.Node) -> list[fx.Node]:
        return child.all_input_nodes if _passes_through(child) or (summed and child.target is aten.add.Tensor) else []

    return [source for source in reachable(node, sources) if source.target in MATMULS]


def beside_matmul(collective: Collective) -> bool:
    source = collective.inputs[0]
    if collective.kind is Kind.ALL_GATHER:
        return bool(matmuls_after(collective.node) or matmuls_before(source, summed=False))
    return collective.kind in (Kind.REDUCE_SCATTER, Kind.ALL_REDUCE) and bool(matmuls_before(source, summed=True))
