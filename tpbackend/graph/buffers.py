"""Read a gather's result itself, where a program stores it in part of a buffer and loads it back."""

import torch
from torch import fx

from ..compat.fx import argument
from .aliases import mutates, viewed
from .chains import moves_after
from .collectives import Collective
from .editing import emit, erase_unused, is_dense, laid_out_like
from .matmuls import matmuls_after
from .refusals import mutation_between
from .sizes import shape_of, size_of

aten = torch.ops.aten

# Each functional store, the view that loads what it stored, and the arguments that say where.
_STORES = {
    aten.slice_scatter.default: (aten.slice.Tensor, ("dim", "start", "end", "step")),
    aten.select_scatter.default: (aten.select.int, ("dim", "index")),
}


def bypass_buffers(gather: Collective) -> None:
    """The buffer is still written, and those who return it or a view of it still get its memory."""
    for stored in moves_after(gather.node):
        for store in [user for user in stored.users if user.target in _STORES and argument(user, "src") is stored]:
            for load in [user for user in store.users if _loads(user, store) and matmuls_after(user)]:
                _read_directly(load, stored)


def _loads(node: fx.Node, store: fx.Node) -> bool:
    view, names = _STORES[store.target]  # type: ignore[index]
    if node.target is not view:
        return False
    ours, theirs = ([argument(each, name) for name in names] for each in (node, store))
    stored = argument(store, "src")
    alike = shape_of(node) == shape_of(stored) and node.meta["val"].dtype == stored.meta["val"].dtype
    return alike and is_dense(node) and fx.map_arg(ours, size_of) == fx.map_arg(theirs, size_of)


def _read_directly(load: fx.Node, stored: fx.Node) -> None:
    chain = moves_after(load)
    copies = {load: laid_out_like(load, stored, load)}
    for node in chain[1:]:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda value: copies.get(value, value))
        copies[node] = emit(node, node.target, *args, **kwargs)  # type: ignore[arg-type, misc]
    for node in chain:
        for user in [user for user in node.users if user not in copies and user.op != "output"]:
            if viewed(user) is None and not mutates(user) and not mutation_between(stored, user):
                user.replace_input_with(node, copies[node])
    erase_unused([*chain, *(copy for copy in copies.values() if copy is not stored)])
