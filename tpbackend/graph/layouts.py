"""Tell a fused operator how the tensor that it sends differs from the one that its collective would have sent."""

from torch import fx

from .editing import emit_size
from .index_map import Axis, dense_order


def state_layout(result: fx.Node, order: Axis) -> None:
    """`order` reads one of the two from the other. `result` is any result of the operator.

    Each rank undoes its own rearrangement on its peers' data too, which is right only if theirs is the same.
    """
    if len(order) > 1:
        call, stored = result.all_input_nodes[0], dense_order(order)
        assert stored is not None, "a proof checks that its maps cover their source"
        sizes = [emit_size(call, order[index].size) for index in stored]
        call.update_kwarg("layout", [*sizes, *map(stored.index, range(len(order)))])
