"""How much of the arithmetic beside a collective its fused operator has taken."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from ..compat.fx import CASTS
from ..graph.chains import moves_elements, reachable
from ..graph.collectives import Collective
from ..graph.experts import experts_before
from ..graph.matmuls import MATMULS, factors_of, matmuls_after, multiply_adds

aten = torch.ops.aten

_LINEAR = (aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.constant_pad_nd)


@dataclass(frozen=True)
class Overlap:
    """Matmuls with their multiply-adds, which are None if data decides them."""

    fused: dict[fx.Node, int | None]
    beside: dict[fx.Node, int | None]  # that read what the collective brings, or are terms of what it sends

    @classmethod
    def of(cls, collective: Collective, fused: Sequence[fx.Node]) -> "Overlap":
        """Call this before the rewrite."""
        if not fused or fused[0] < collective.node:
            sources = collective.node.all_input_nodes
            beside = [node for source in sources for node in reachable(source, _terms) if node.target in MATMULS]
            beside += [node for source in sources for node in experts_before(source)]
        else:
            beside = matmuls_after(collective.node)
        return cls({node: _work(node) for node in fused}, {node: _work(node) for node in beside})

    def share(self, remaining: Collection[fx.Node]) -> float | None:
        """A matmul that another collective has taken is not among the `remaining` nodes, and so does not count."""
        left = [work for node, work in self.beside.items() if node in remaining and node not in self.fused]
        if not left:
            return 1.0
        if not self.fused:
            return 0.0
        if None in (works := [*self.fused.values(), *left]) or not any(works):
            return None
        return float(f"{sum(filter(None, self.fused.values())) / sum(filter(None, works)):.4g}")


def _terms(node: fx.Node) -> list[fx.Node]:
    if node.target in MATMULS:
        return [each for each in node.all_input_nodes if each not in factors_of(node)]
    is_linear = moves_elements(node) or node.target in CASTS or getattr(node.target, "overloadpacket", None) in _LINEAR
    return node.all_input_nodes if is_linear else []


def _work(matmul: fx.Node) -> int | None:
    if matmul.target not in MATMULS or not matmul.all_input_nodes:  # a plugin's own kind, or erased already
        return None
    return multiply_adds(matmul)
