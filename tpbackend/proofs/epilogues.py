"""The scales and addends that join a product, and along which of its axes each varies."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import fx

from ..graph.index_map import Axis, Factor, IndexMap, merged
from ..graph.matmuls import Matmul
from ..graph.sizes import Size, shape_of


class Varies(Enum):
    NEVER = auto()
    BY_ROW = auto()
    BY_COLUMN = auto()
    BY_BOTH = auto()


@dataclass(frozen=True)
class Extra:
    """`factor * tensor`, broadcast onto a rearranged product. Without a tensor it is the number alone."""

    tensor: fx.Node | None
    factor: float = 1
    varies: Varies = Varies.NEVER
    onto: IndexMap | None = None  # the rearranged product's map
    matmul: Matmul | None = None  # if `tensor` is an `addmm`, of which only `alpha` times the product is meant

    @property
    def inputs(self) -> list[fx.Node]:
        return [self.matmul.left, self.matmul.right] if self.matmul else [*filter(None, [self.tensor])]

    @property
    def only_shrinks(self) -> bool:
        """Whether, as a scale, it can join any other or come earlier without an overflow."""
        return self.tensor is None and 2**-24 <= abs(self.factor) <= 1


def as_extra(value: object, factor: float, onto: IndexMap, shape: Sequence[Size], device: torch.device) -> Extra | None:
    """Describe a number or a tensor that meets a tensor with the map `onto` into a product of this shape."""
    if isinstance(value, int | float):
        return Extra(None, factor * value)
    tensor = value.meta.get("val") if isinstance(value, fx.Node) else None
    if not isinstance(value, fx.Node) or not isinstance(tensor, torch.Tensor) or tensor.device != device:
        return None
    sizes = shape_of(value)
    axes = zip(sizes[::-1], onto.axes[::-1], strict=False)
    along: Axis = merged(factor for size, axis in reversed(list(axes)) if size != 1 for factor in axis)
    rows, columns = shape
    by_row, by_column = merged([Factor(rows, columns)]), merged([Factor(columns, 1)])
    kinds = {by_row: Varies.BY_ROW, by_column: Varies.BY_COLUMN, (): Varies.NEVER}
    return Extra(value, factor, kinds.get(along, Varies.BY_BOTH), onto)


def applies_in_order(scales: Sequence[Extra]) -> bool:
    """Whether an operator, which scales once by row and then once by column, keeps to the order of these."""
    match [scale.varies for scale in scales if not scale.only_shrinks]:
        case [first, second]:
            return first is not Varies.BY_COLUMN and second is not Varies.BY_ROW
        case kinds:
            return len(kinds) < 2
