"""Tell a fused operator which collective it replaces, and how the tensor that it sends differs from that one's."""

from torch import fx

from .collectives import Collective
from .editing import emit_size
from .index_map import Axis, dense_order

_REPLACES = "tpbackend_replaces"


def state_origin(call: fx.Node, collective: fx.Node) -> None:
    call.meta[_REPLACES] = (collective.name, *replaced_by(collective))


def replaced_by(call: fx.Node) -> tuple[str, ...]:
    """The name of the collective, then that of any which that one replaced."""
    return call.meta.get(_REPLACES, ())


def state_layout(result: fx.Node, collective: Collective, order: Axis) -> None:
    """`order` reads one of the two from the other. `result` is any result of the operator.

    Each rank undoes its own rearrangement on its peers' data too, which is right only if theirs is the same.
    """
    state_origin(call := result.all_input_nodes[0], collective.node)
    if len(order) > 1:
        stored = dense_order(order)
        assert stored is not None, "a proof checks that its maps cover their source"
        sizes = [emit_size(call, order[index].size) for index in stored]
        call.update_kwarg("layout", [*sizes, *map(stored.index, range(len(order)))])
