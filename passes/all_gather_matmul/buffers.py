"""Read a gather's result itself, where a program stores it in part of a buffer and loads it back."""

import torch
from torch import fx

import tpbackend.graph as tg

aten = torch.ops.aten

# Each functional store, the view that loads what it stored, and the arguments that say where.
_STORES = {
    aten.slice_scatter.default: (aten.slice.Tensor, ("dim", "start", "end", "step")),
    aten.select_scatter.default: (aten.select.int, ("dim", "index")),
}


def bypass_buffers(gather: tg.Collective) -> None:
    """The buffer is still written, and those who return it or a view of it still get its memory."""
    for stored in tg.moves_after(gather.node):
        for store in [user for user in stored.users if user.target in _STORES and tg.argument(user, "src") is stored]:
            for load in [user for user in store.users if _loads(user, store) and tg.matmuls_after(user)]:
                _read_directly(load, stored)


def _loads(node: fx.Node, store: fx.Node) -> bool:
    view, names = _STORES[store.target]  # type: ignore[index]
    if node.target is not view:
        return False
    ours, theirs = ([tg.argument(each, name) for name in names] for each in (node, store))
    stored = tg.argument(store, "src")
    alike = tg.shape_of(node) == tg.shape_of(stored) and node.meta["val"].dtype == stored.meta["val"].dtype
    return alike and tg.is_dense(node) and fx.map_arg(ours, tg.size_of) == fx.map_arg(theirs, tg.size_of)


def _read_directly(load: fx.Node, stored: fx.Node) -> None:
    chain = tg.moves_after(load)
    copies = {load: tg.laid_out_like(load, stored, load)}
    for node in chain[1:]:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda value: copies.get(value, value))
        copies[node] = tg.emit(node, node.target, *args, **kwargs)  # type: ignore[arg-type, misc]
    for node in chain:
        for user in [user for user in node.users if user not in copies and user.op != "output"]:
            if tg.viewed(user) is None and not tg.mutates(user) and not tg.mutation_between(stored, user):
                user.replace_input_with(node, copies[node])
    tg.erase_unused([*chain, *(copy for copy in copies.values() if copy is not stored)])
