"""Find where a collective's result is first needed, and wait for it there."""

import torch
from torch import fx

from ..compat.fx import may_write_inputs_later
from .aliases import base_of, mutates, views_of
from .collectives import WAIT, Collective
from .editing import emit, emit_known, erase_unused, replace

aten = torch.ops.aten

_READS_SHAPE = {aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default}


def readers(result: fx.Node) -> list[fx.Node]:
    """The nodes that touch the memory of `result`, or return it."""
    views = set(views_of(result))
    users = {user for view in views for user in view.users} - views
    return sorted(user for user in users if user.target not in _READS_SHAPE)


def end_of_flight(result: fx.Node) -> fx.Node:
    """The first node that waits for a collective's result or reads it."""
    waits = [view for view in views_of(result) if view.target is WAIT]
    return min([*waits, *readers(result), result.graph.output_node()])


def first_overwrite(collective: Collective) -> fx.Node | None:
    """The first later node that may write to what the collective is still sending."""
    writers: list[fx.Node] = []
    for base in map(base_of, collective.inputs):
        later = [user for view in views_of(base) for user in view.users if user > collective.node]
        writers += filter(mutates, later)
        # Inductor overwrites an input of the graph only if the program does.
        if base.op != "placeholder" or any(map(mutates, later)):
            writers += filter(may_write_inputs_later, later)
    return min(writers, default=None)


def drop_waits(node: fx.Node) -> None:
    """Remove the waits on `node` and on its views."""
    for view in views_of(node):
        if view.target is WAIT and view is not node:
            replace(view, view.all_input_nodes[0])


def _stand_in_for_sizes(deadline: fx.Node, views: list[fx.Node]) -> set[fx.Node]:
    """Give those that ask for a view's size before `deadline` a copy of the view, so that the view itself can move."""
    askers = [user for view in views for user in view.users if user.target in _READS_SHAPE and user < deadline]
    needed = {asker.args[0] for asker in askers}
    for view in reversed(views):
        if view in needed:
            needed.add(view.args[0])
    copies: dict[fx.Node, fx.Node] = {}
    for view in filter(needed.__contains__, views):
        with view.graph.inserting_before(view):
            copies[view] = view.graph.node_copy(view, lambda argument: copies.get(argument, argument))
    for asker in askers:
        asker.update_arg(0, copies[asker.all_input_nodes[0]])
    erase_unused(copies)  # those that were only asked for their sizes
    return set(copies.values())


def wait_before(deadline: fx.Node, result: fx.Node) -> None:
    """Make the only wait for `result` stand just before `deadline`, with all its views and readers behind it."""
    known = next((user.meta.get("val") for user in result.users if user.target is WAIT), None)
    drop_waits(result)
    stand_ins = _stand_in_for_sizes(deadline, views_of(result)[1:])
    views = [view for view in views_of(result)[1:] if view not in stand_ins]
    wait = emit(deadline, WAIT, result) if known is None else emit_known(deadline, known, WAIT, result)

    def follows_wait(user: fx.Node) -> bool:
        # An input that is returned or written to must stay itself, for aot_autograd and Inductor to recognise it.
        keeps_identity = result.op == "placeholder" and (user.op == "output" or mutates(user))
        return not (user is wait or user in stand_ins or user.target in _READS_SHAPE or keeps_identity)

    result.replace_all_uses_with(wait, delete_user_cb=follows_wait)
    for view in views:
        if view < wait:
            deadline.prepend(view)
