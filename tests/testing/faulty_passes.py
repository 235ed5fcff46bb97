"""Passes with one planted fault each, and what the kit must say of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from tpbackend import Stage
from tpbackend.compat.distributed import c10d
from tpbackend.graph import Kind, collectives, emit, replace, run_in_place, why_not_overwritable

aten = torch.ops.aten
WAIT = c10d.wait_tensor.default
REDUCTIONS = (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER)

FAULTS = {}


@dataclass(frozen=True)
class Faulty:
    name: str
    stage: Stage
    rewrite: Callable
    complaint: str

    def apply(self, graph, context):
        self.rewrite(graph)


def planted(complaint, stage=Stage.NORMALIZE):
    def plant(rewrite):
        FAULTS[rewrite.__name__] = Faulty(rewrite.__name__, stage, rewrite, complaint)

    return plant


def calls(graph, *targets):
    return [node for node in graph.nodes if node.target in targets]


def once(node):
    """True the first time, so that a fault is not found merely because a second run repeats it."""
    first, node.meta["seen"] = "seen" not in node.meta, True
    return first


def after(node, make):
    """Give the readers of `node` what `make` emits from it."""
    users = list(node.users)
    new = make(node.next)
    for user in users:
        user.replace_input_with(node, new)


@planted("never waited for|before its wait")
def dropped_wait(graph):
    for wait in calls(graph, WAIT):
        if wait.args[0].target is c10d.reduce_scatter_tensor.default:
            replace(wait, wait.args[0])


@planted("before its wait", Stage.SCHEDULE)
def wait_after_its_reader(graph):
    for wait in calls(graph, WAIT):
        if wait.users and graph.output_node() not in wait.users:
            wait.replace_all_uses_with(wait.args[0])
            graph.output_node().prepend(wait)


@planted("still in flight", Stage.MUTATE)
def input_reused_in_flight(graph):
    for gather in collectives(graph, Kind.ALL_GATHER):
        (shard,) = gather.inputs
        if why_not_overwritable(shard) is None:
            emit(gather.node.next, aten.zero_.default, shard)


@planted(r"input \d+ is changed", Stage.MUTATE)
def in_place_on_an_input(graph):
    for reduce in collectives(graph, Kind.ALL_REDUCE):
        (source,), (wait,) = reduce.inputs, reduce.node.users
        if source.op == "placeholder" and len(source.users) == 1 and once(reduce.node):
            run_in_place(reduce)
            after(wait, lambda at, wait=wait: emit(at, aten.clone.default, wait))


@planted("is wrong|is changed|before its wait|shares its memory|still in flight", Stage.MUTATE)
def in_place_on_what_others_read(graph):
    for reduce in collectives(graph, Kind.ALL_REDUCE):
        if reduce.inputs[0].op != "placeholder" and len(reduce.inputs[0].users) > 1:
            run_in_place(reduce)


@planted("before the MUTATE stage")
def in_place_too_early(graph):
    for reduce in collectives(graph, Kind.ALL_REDUCE):
        if why_not_overwritable(reduce.inputs[0]) is None:
            run_in_place(reduce)


@planted("is wrong|is changed")
def swapped_shards(graph):
    for cat in calls(graph, aten.cat.default):
        parts = cat.args[0]
        if all(part.name.startswith("getitem") for part in parts):
            cat.update_arg(0, sorted(parts, reverse=True))


@planted("is wrong|is changed")
def sum_for_avg(graph):
    for collective in collectives(graph, *REDUCTIONS):
        if collective.reduction == "avg":
            collective.node.update_arg(1, "sum")


@planted("is wrong|is changed")
def reduction_in_bfloat16(graph):
    for reduce in collectives(graph, Kind.ALL_REDUCE):
        if reduce.node.meta["val"].dtype == torch.float32 and once(reduce.node):
            narrow = emit(reduce.node, aten._to_copy.default, reduce.inputs[0], dtype=torch.bfloat16)
            reduce.node.update_arg(0, emit(reduce.node, aten._to_copy.default, narrow, dtype=torch.float32))


@planted("is wrong|is changed")
def repeats_merged_whatever_their_reduction(graph):
    first = {}
    for reduce in collectives(graph, *REDUCTIONS):
        (wait,) = reduce.node.users
        if (earlier := first.setdefault((reduce.kind, reduce.inputs[0], reduce.group), wait)) < wait:
            replace(wait, emit(wait, aten.clone.default, earlier))
            graph.erase_node(reduce.node)


@planted("is wrong|is changed")
def bias_added_after_the_sum(graph):
    for reduce in collectives(graph, Kind.ALL_REDUCE):
        (product,), (wait,) = reduce.inputs, reduce.node.users
        if product.target is aten.addmm.default and not product.kwargs:
            reduce.node.update_arg(0, emit(product, aten.mm.default, *product.args[1:]))
            after(wait, lambda at, wait=wait, bias=product.args[0]: emit(at, aten.add.Tensor, wait, bias))


@planted("is wrong|is changed")
def alpha_and_beta_forgotten(graph):
    for product in calls(graph, aten.addmm.default, aten.baddbmm.default):
        product.kwargs = {}


@planted("is wrong|is changed")
def local_product_gathered(graph):
    """`gather(x) @ w` is `gather(x @ w)` only if all ranks have the same `w`."""
    for product in calls(graph, aten.mm.default):
        left, weight = product.args
        if left.target is WAIT and (gather := left.args[0]).target is c10d.all_gather_into_tensor.default:
            local = emit(product, aten.mm.default, gather.args[0], weight)
            if once(product) and once(local):
                replace(product, emit(product, WAIT, emit(product, gather.target, local, *gather.args[1:])))


@planted("is wrong|is changed")
def group_forgotten(graph):
    for reduce in collectives(graph, Kind.ALL_REDUCE):
        reduce.node.update_arg(2, dist.group.WORLD.group_name)


@planted("shares its memory|with strides|view size is not compatible|cannot run on its arguments")
def every_clone_dropped(graph):
    for clone in calls(graph, aten.clone.default):
        replace(clone, clone.args[0])


@planted("order of their collectives|is wrong|is changed", Stage.SCHEDULE)
def order_depends_on_the_rank(graph):
    found = [each.node for each in collectives(graph)]
    if (
        dist.get_rank() == 1
        and found[1:]
        and once(graph.find_nodes(op="placeholder")[0])
        and all(x < found[0] for x in found[1].all_input_nodes)
    ):
        found[0].prepend(found[1])


@planted("a second run")
def never_done(graph):
    for gather in collectives(graph, Kind.ALL_GATHER):
        gather.node.update_arg(0, emit(gather.node, aten.clone.default, gather.inputs[0]))
