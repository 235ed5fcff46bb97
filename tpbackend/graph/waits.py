"""Find where a collective's result is first needed, and wait for it there."""

import operator

import torch
from torch import fx

from ..compat.fx import may_write_inputs_later
from .aliases import base_of, mutates, views_of
from .collectives import WAIT, WAIT_MANY, Collective
from .editing import drop_waits, emit, emit_known, erase_unused, replace

aten = torch.ops.aten

_READS_SHAPE = {aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default}


def results(collective: Collective) -> list[fx.Node]:
    """One node for each tensor that a collective returns. Adds those that are missing, and merges repeated ones."""
    node = collective.node
    if isinstance(node.meta["val"], torch.Tensor):
        return [node]
    old = [user for user in node.users if user.target is operator.getitem]
    after = node.next
    parts = [emit(after, operator.getitem, node, index) for index in range(len(node.meta["val"]))]
    for user in old:
        replace(user, parts[user.args[1]])  # type: ignore[index]
    return parts


def readers(result: fx.Node) -> list[fx.Node]:
    """The nodes that touch the memory of `result`, or return it."""
    views = set(views_of(result))
    return sorted(
        {user for view in views for user in view.users if user not in views and user.target not in _READS_SHAPE}
    )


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


def split_joint_waits(graph: fx.Graph) -> None:
    """Turn each `wait_tensors` into a wait for each tensor."""
    for joint in graph.find_nodes(op="call_function", target=WAIT_MANY) if WAIT_MANY else ():
        waits = [emit(joint, WAIT, tensor) for tensor in joint.args[0]]
        for part in list(joint.users):
            replace(part, waits[part.args[1]])
        graph.erase_node(joint)


def awaited_inputs(graph: fx.Graph) -> list[fx.Node]:
    """The inputs that may still be in flight when the graph starts, since it waits for them."""
    waits = graph.find_nodes(op="call_function", target=WAIT)
    return sorted({base for base in map(base_of, waits) if base.op == "placeholder"})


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
