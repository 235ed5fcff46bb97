"""Inductor's scheduler, which fuses nodes into kernels and then orders those anew, for the least memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

from torch import fx
from torch._inductor import config, ir, memory
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from .inductor import needs_functional_graph
from .patches import Patch

# The key in the meta of a graph's output node that asks for its kernels to be ordered.
_REQUEST = "tpbackend_kernel_order"


def inductors_own_scheduling() -> str | None:
    """The option, if one is on, under which Inductor buckets or moves collectives as the user has asked."""
    return "reorder_for_compute_comm_overlap" if config.reorder_for_compute_comm_overlap else needs_functional_graph()


class Kernel(NamedTuple):
    call: fx.Node | None  # what it calls, unless Inductor generates its code
    origins: list[fx.Node]  # nodes that went into it
    is_template: bool
    after: list[int]
    makes: list[str]
    uses: list[str]


class Kernels:
    """The kernels of the graph being compiled, numbered in Inductor's order, with its estimates of memory."""

    def __init__(self, scheduler: Any) -> None:
        self._nodes = list(scheduler.nodes)
        self.returned = OrderedSet(V.graph.get_output_names())
        names = scheduler.name_to_buf, scheduler.name_to_fused_node, OrderedSet(V.graph.graph_inputs)
        self._freeable = memory.prepare_planning_info(self._nodes, *names, self.returned)[1]
        buffers = {name: each.mpi_buffer for name, each in {**self._freeable, **scheduler.name_to_buf}.items()}
        self.sizes = {name: max(each.size_alloc, each.size_free) for name, each in buffers.items()}
        self.all = [_describe(node) for node in self._nodes]

    def peak(self, order: Sequence[int]) -> int:
        return memory.estimate_peak_memory([self._nodes[index] for index in order], self._freeable, self.returned)[0]


def _describe(node: Any) -> Kernel:
    calls = isinstance(node.node, ir.ExternKernel) and not isinstance(node.node, ir.MultiOutput)
    return Kernel(
        node.node.fx_node if calls else None,
        [origin for part in node.get_nodes() if part.node is not None for origin in part.node.origins],
        node.is_template(),
        [earlier.mpi_node.index for earlier in node.mpi_node.pred_nodes],
        [buffer.get_name() for buffer in node.get_outputs() if buffer.mpi_buffer.size_alloc],
        [buffer.get_name() for buffer in node.mpi_node.pred_buffers],
    )


def order_kernels_later(graph: fx.Graph, choose: Callable[[Kernels], Sequence[int]]) -> None:
    """If Inductor is compiling this graph, `choose` has the last word on the order of its kernels."""
    _ordering.apply_for_this_graph()
    graph.output_node().meta[_REQUEST] = choose


def _order_kernels() -> Any:
    """Inductor's hooks for plugins all come before `reorder_for_peak_memory`, or else change every graph."""
    ungroup = Scheduler.process_grouped_nodes

    def order_and_ungroup(scheduler: Scheduler) -> None:
        choose = V.graph.graph.output_node().meta.get(_REQUEST)
        if choose and not getattr(scheduler, "_multi_stream_nodes", False):
            scheduler.nodes = [scheduler.nodes[index] for index in choose(Kernels(scheduler))]
        ungroup(scheduler)

    return mock.patch.object(Scheduler, "process_grouped_nodes", order_and_ungroup)


_ordering = Patch(_order_kernels)
