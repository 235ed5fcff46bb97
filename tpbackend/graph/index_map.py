"""Index maps: where in a source tensor each element of a rearranged tensor comes from.

An axis is a list of factors, slowest first. Write an index along it in the mixed radix of their sizes; each digit times
its factor's stride, summed over all axes and added to the offset, is a position in the flattened source. An operation
whose result has no such form returns None.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from torch import fx

from .sizes import Size, count_of, divide, is_negative, normal, product, shape_of, strides_of


class Factor(NamedTuple):
    size: Size
    stride: Size


Axis = tuple[Factor, ...]


def merged(factors: Iterable[Factor]) -> Axis:
    """The shortest list of factors that counts the same way. It is unique, so equal maps compare equal."""
    result: list[Factor] = []
    for factor in factors:
        if factor.size == 1:
            continue
        if result and result[-1].stride == product(factor):
            factor = Factor(product((result.pop().size, factor.size)), factor.stride)
        result.append(factor)
    return tuple(result)


def length(axis: Iterable[Factor]) -> Size:
    return product(factor.size for factor in axis)


def dense_order(factors: Sequence[Factor]) -> list[int] | None:
    """The factors' indices from slowest to fastest, if they count each position from zero up exactly once."""
    order = [index for index, factor in enumerate(factors) if factor.size == 1]
    by_stride = {factor.stride: index for index, factor in enumerate(factors) if factor.size != 1}
    stride = 1
    while (index := by_stride.pop(stride, None)) is not None:
        order.append(index)
        stride = product(factors[index])
    return order[::-1] if len(order) == len(factors) else None


def _regrouped(factors: Axis, shape: Sequence[Size]) -> tuple[Axis, ...] | None:
    left = list(reversed(factors))
    axes = []
    for needed in shape:
        axis = []
        while needed != 1:
            if not left:
                return None
            factor = left.pop()
            if (rest := divide(needed, factor.size)) is not None:
                axis.append(factor)
                needed = rest
            elif (rest := divide(factor.size, needed)) is not None:
                axis.append(Factor(needed, product((rest, factor.stride))))
                left.append(Factor(rest, factor.stride))
                needed = 1
            else:
                return None
        axes.append(tuple(axis))
    return None if left else tuple(axes)


@dataclass(frozen=True)
class IndexMap:
    axes: tuple[Axis, ...]
    offset: Size = 0

    @classmethod
    def identity(cls, shape: Sequence[Size]) -> "IndexMap":
        return cls(tuple(merged([Factor(size, product(shape[dim + 1 :]))]) for dim, size in enumerate(shape)))

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(length(axis) for axis in self.axes)

    @property
    def flat(self) -> Axis:
        return merged(chain.from_iterable(self.axes))

    def covers(self, count: Size) -> bool:
        """Whether it holds each of a source's `count` elements exactly once."""
        return self.offset == 0 and length(self.flat) == count and dense_order(self.flat) is not None

    def reshape(self, shape: Sequence[Size]) -> "IndexMap | None":
        axes = _regrouped(self.flat, shape)
        return None if axes is None else IndexMap(axes, self.offset)

    def permute(self, dims: Sequence[int]) -> "IndexMap":
        return IndexMap(tuple(self.axes[dim] for dim in dims), self.offset)

    def _with_axis(self, dim: int, axis: Iterable[Factor], shift: Size = 0) -> "IndexMap":
        axes = list(self.axes)
        axes[dim] = merged(axis)
        return IndexMap(tuple(axes), normal(self.offset + shift))

    def narrow(self, dim: int, start: Size, count: Size) -> "IndexMap | None":
        """`count` entries of an axis from `start` on, which must lie within it."""
        axis = self.axes[dim]
        if count == 0:
            return None
        if count == length(axis):
            return self
        # A run of the slowest factor's digits.
        unit = length(axis[1:])
        first, digits = divide(start, unit), divide(count, unit)
        if first is not None and digits is not None:
            return self._with_axis(dim, (Factor(digits, axis[0].stride), *axis[1:]), first * axis[0].stride)
        # One of several equal parts.
        part, parts = divide(start, count), divide(length(axis), count)
        if not isinstance(part, int) or not isinstance(parts, int) or not (both := _regrouped(axis, (parts, count))):
            return None
        shift = 0
        for factor in reversed(both[0]):
            part, digit = divmod(part, factor.size)
            shift += digit * factor.stride
        return self._with_axis(dim, both[1], shift)

    def stretch(self, dim: int, size: Size, unit: Size) -> "tuple[IndexMap, Size] | None":
        """The map into a source in which this axis is `size` long, and the axis's stride.

        An axis of one entry has no stride of its own, and is given `unit`.
        """
        if len(self.axes[dim]) > 1:
            return None
        old = self.axes[dim][0] if self.axes[dim] else Factor(1, unit)

        def moved(factor: Factor) -> Factor:
            above = divide(factor.stride, product(old))
            return factor if above is None else Factor(factor.size, product((above, size, old.stride)))

        longer = IndexMap(tuple(merged(map(moved, axis)) for axis in self.axes), self.offset)
        longer = longer._with_axis(dim, [Factor(size, old.stride)])
        return (longer, old.stride) if longer.covers(length(longer.flat)) else None

    def resized(self, old: int, new: int) -> "IndexMap | None":
        """The map once both the tensor and its source are viewed with elements of `new` bytes in place of `old`."""
        if new <= old:
            parts = old // new
            axes = tuple(tuple(Factor(size, product((stride, parts))) for size, stride in axis) for axis in self.axes)
            return IndexMap(axes, product((self.offset, parts)))._with_axis(-1, (*axes[-1], Factor(parts, 1)))
        parts = new // old
        count = divide(self.shape[-1], parts)
        split = None if count is None else self.reshape((*self.shape[:-1], count, parts))
        if split is None or split.axes[-1] != (Factor(parts, 1),):
            return None
        axes = tuple(tuple(Factor(size, divide(stride, parts)) for size, stride in axis) for axis in split.axes[:-1])
        offset = divide(self.offset, parts)
        aligned = offset is not None and all(factor.stride is not None for axis in axes for factor in axis)
        return IndexMap(axes, offset) if aligned else None

    @staticmethod
    def cat(parts: Sequence["IndexMap"], dim: int) -> "IndexMap | None":
        """Equal parts of one source, evenly spaced and ascending, make a new factor."""
        first = parts[0]
        if len(parts) == 1:
            return first
        stride = normal(parts[1].offset - first.offset)
        if stride == 0 or is_negative(stride) is not False:
            return None
        if any(part != IndexMap(first.axes, normal(first.offset + index * stride)) for index, part in enumerate(parts)):
            return None
        return first._with_axis(dim, (Factor(len(parts), stride), *first.axes[dim]))


def layout_of(node: fx.Node) -> list[Factor]:
    return [Factor(size, stride) for size, stride in zip(shape_of(node), strides_of(node), strict=True)]


def is_contiguous(node: fx.Node) -> bool:
    return merged(layout_of(node)) == merged([Factor(count_of(node), 1)])


def is_dense(node: fx.Node) -> bool:
    return dense_order(layout_of(node)) is not None
