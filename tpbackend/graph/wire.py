"""The order in which a graph communicates, which no rewrite may change unless its ranks agree as they run.

A fused operator blocks where its collective only started. A peer may start two groups' collectives in the other order,
so it also matters where the program, as it was written, waits.
"""

from collections.abc import Iterator

import torch
from torch import fx

from ..compat.distributed import group_name, is_dtensors_all_to_all
from ..compat.fx import argument, is_higher_order, schema_of
from .aliases import base_of
from .chains import reachable
from .collectives import TAKES_PLACE_OF, WAIT, WAIT_MANY, Collective, as_collective, collectives
from .editing import emit
from .waits import end_of_flight

# Keys in a collective's meta: the places of its start and its end as written, and a node that it was in flight beside.
_FLIGHT, _BESIDE = "tpbackend_flight", "tpbackend_beside"
_MERGES = "tpbackend_merges"  # in the meta of an add that sums the inputs of merged reductions


def may_communicate(node: fx.Node) -> bool:
    """True of collectives, and of any other library's operator, since we cannot see inside it."""
    if (schema := schema_of(node)) is None:
        return is_higher_order(node)
    return not schema.name.startswith(("aten::", "prims::")) and node.target not in (WAIT, WAIT_MANY)


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while first < last and (first := first.next) is not last:
        yield first


def note_in_flight(graph: fx.Graph) -> None:
    """Record where the program starts each collective and waits for it. Call this before any pass moves a wait."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    for collective in collectives(graph):
        start = collective.node
        parts = list(start.users) if isinstance(start.meta.get("val"), list | tuple) else [start]
        end = max(map(end_of_flight, parts), default=graph.output_node())
        others = (node for node in between(start, end) if may_communicate(node) and not _in_group(node, collective))
        start.meta[_FLIGHT], start.meta[_BESIDE] = (places[start], places[end]), next(others, None)
    for blocking in filter(is_dtensors_all_to_all, places):
        blocking.meta[_FLIGHT] = (places[blocking], places[blocking])


def _in_group(node: fx.Node, collective: Collective) -> bool:
    named = as_collective(node) or is_dtensors_all_to_all(node)
    return bool(named) and collective.group is not None and group_name(argument(node, "group_name")) == collective.group


def started_beside(collective: Collective) -> fx.Node | None:
    """The first node that may communicate in another group while the program has `collective` in flight."""
    return collective.node.meta.get(_BESIDE)


def take_place_on_wire(new: fx.Node, old: Collective) -> None:
    """Let a new collective count as the old one: in its decision, and in where the program has it in flight."""
    new.meta.update({key: old.node.meta[key] for key in (_FLIGHT, _BESIDE) if key in old.node.meta})
    new.meta[TAKES_PLACE_OF] = old.name


def must_follow(node: fx.Node, collective: Collective) -> bool:
    """Whether `node` is a wait, in another group, that the program has only after the start of `collective`."""
    if node.target is not WAIT or _FLIGHT not in collective.node.meta:
        return False
    awaited = base_of(node)
    awaited = awaited if _FLIGHT in awaited.meta else next(iter(awaited.all_input_nodes), awaited)  # of a tuple
    later = _FLIGHT in awaited.meta and awaited.meta[_FLIGHT][1] > collective.node.meta[_FLIGHT][0]
    return later and not _in_group(awaited, collective)


def passed_by(collective: Collective, first: fx.Node, last: fx.Node) -> list[fx.Node]:
    """What would change the order on the wire if the collective moved from one of these places to the other."""
    return [node for node in between(first, last) if may_communicate(node) or must_follow(node, collective)]


def add_merged(before: fx.Node, first: fx.Node, second: fx.Node) -> fx.Node:
    """Add the inputs of two of the program's reductions, so that `merged_terms` can tell them apart again."""
    total = emit(before, torch.ops.aten.add.Tensor, first, second)
    total.meta[_MERGES] = True
    return total


def merged_sum(collective: Collective) -> list[fx.Node]:
    """The adds that join the inputs of the program's reductions."""
    nodes = reachable(collective.inputs[0], lambda node: node.all_input_nodes if _MERGES in node.meta else [])
    return [node for node in nodes if _MERGES in node.meta]


def merged_terms(collective: Collective) -> list[fx.Node]:
    """The inputs of the program's reductions that a collective does the work of, in their order."""
    terms, pending = [], [collective.inputs[0]]
    while pending:
        if _MERGES in (node := pending.pop()).meta:
            pending += node.args[::-1]  # type: ignore[arg-type]
        else:
            terms.append(node)
    return terms
