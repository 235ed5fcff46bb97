"""Recognise the pads and slices with which uneven shards are made even and cut back."""

from typing import NamedTuple

import torch
from torch import fx

from ..compat.fx import argument
from .chains import as_piece, before_views, keeps_order, operands, reachable
from .sizes import Size, divide, normal, product, shape_of, size_of

aten = torch.ops.aten


class Padding(NamedTuple):
    """A matrix's rows, as `outer` stretches of `length` rows that are each padded to `full`."""

    outer: Size
    length: Size
    full: Size

    @property
    def missing(self) -> Size:
        return normal(self.full - self.length)


def _without_pad(node: fx.Node, dim: int) -> fx.Node | None:
    """What is left of a node without its copies, and without zeros that were added at the end of `dim`."""
    while node.target in (aten.clone.default, aten.constant_pad_nd.default):
        if node.target is aten.constant_pad_nd.default:
            amounts = [size_of(amount) for amount in argument(node, "pad")]
            end = 2 * (len(shape_of(node)) - 1 - dim) + 1
            others = [amount for index, amount in enumerate(amounts) if index != end]
            cuts = any(isinstance(amount, int) and amount < 0 for amount in amounts)
            if cuts or any(amount != 0 for amount in others) or argument(node, "value") != 0:
                return None
        node = operands(node)[0]
    return node


def as_padded(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The tensor and the dimension, if `node` is that tensor with zeros after its end. DTensor pads chunk by chunk."""
    if node.target is aten.constant_pad_nd.default:
        sizes = zip(shape_of(node), shape_of(operands(node)[0]), strict=True)
        dim = next((dim for dim, (after, before) in enumerate(sizes) if after != before), 0)
        return (whole, dim) if (whole := _without_pad(node, dim)) else None
    if node.target is not aten.cat.default:
        return None
    dim = argument(node, "dim") % len(shape_of(node))
    first = _without_pad(operands(node)[0], dim)
    whole = (piece.whole if (piece := as_piece(first)) else first) if first else None
    if whole is None or len(shape_of(whole)) != len(shape_of(node)):
        return None
    position: Size = 0  # in `node`
    taken: Size = 0  # of `whole`
    for part in operands(node):
        core = _without_pad(part, dim)
        if core is None or len(shape_of(core)) != len(shape_of(node)):
            return None
        if shape_of(core)[dim] != 0 and not (core.target is aten.full.default and argument(core, "fill_value") == 0):
            is_next = taken == 0 if core is whole else as_piece(core) == (whole, dim, taken, shape_of(core)[dim])
            if position != taken or not is_next:
                return None
            taken = normal(taken + shape_of(core)[dim])
        position = normal(position + shape_of(part)[dim])
    return (whole, dim) if taken == shape_of(whole)[dim] != position else None


def keeps_only_start(node: fx.Node) -> bool:
    """Whether it is a slice that drops the end of an axis."""
    is_cut = node.target is aten.slice.Tensor and not keeps_order(node)
    return is_cut and size_of(argument(node, "start") or 0) == 0


def readers_of_end(tensor: fx.Node) -> list[fx.Node]:
    """The nodes that may read what such slices drop, which is then no padding.

    The output is not among them, since a graph may save a padded tensor and cut it again in backward.
    """
    views = reachable(before_views(tensor), lambda view: filter(keeps_order, view.users))
    users = sorted({user for view in views for user in view.users if user.op != "output"} - {*views})
    return [user for user in users if not (keeps_only_start(user) or isinstance(user.meta.get("val"), torch.SymInt))]


def as_unpadded(node: fx.Node, columns: Size) -> tuple[fx.Node, Padding] | None:
    """The padded tensor, if `node` holds the first entries of one of its axes as rows of this many columns."""
    cut = before_views(node)
    piece = as_piece(cut) if cut.target is aten.slice.Tensor else None
    if piece is None or piece.start != 0:
        return None
    shape = shape_of(piece.whole)
    if (rows := divide(product(shape[piece.dim + 1 :]), columns)) is None:
        return None
    outer = product(shape[: piece.dim])
    return piece.whole, Padding(outer, product((piece.size, rows)), product((shape[piece.dim], rows)))
