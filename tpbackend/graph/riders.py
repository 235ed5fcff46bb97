"""Give each fused reduce-scatter the matmuls that can run while it is in flight: in backward, the weight gradients.

Such a *rider* joins the fused call, which then returns its product too. No peer can tell, so ranks may differ in this.
"""

import bisect
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from ..compat.fx import CASTS, argument, bytes_of, hint_of, schema_of, tags_of
from .aliases import base_of, viewed
from .chains import reachable
from .collectives import WAIT, WAIT_MANY, as_collective
from .editing import emit_known, replace
from .placement import may_move

aten = torch.ops.aten

_SCATTER = "tpbackend::matmul_reduce_scatter"
_HELD = "tpbackend_held"  # the key in a call's meta for the bytes that riders hold there
_FLOPS_PER_BYTE = 16_000  # of an H100, while PCIe carries the byte. A faster link leaves no room for a rider.


class _Waiting(NamedTuple):
    matmul: fx.Node
    ready: float  # the place after which it may run
    passed: bool  # another call lies between that place and this one


def riders_of(node: fx.Node) -> int:
    return argument(node, "riders") if _is_scatter(node) else 0


def _is_scatter(node: fx.Node) -> bool:
    return (schema := schema_of(node)) is not None and schema.name == _SCATTER


def _may_carry(call: fx.Node) -> bool:
    kernels, results = argument(call, "kernels"), call.meta["val"]
    return (kernels == "triton" or (kernels == "auto" and results[0].is_cuda)) and bytes_of(results) is not None


def _relabels(node: fx.Node) -> bool:
    """Whether it is a view or a cast."""
    return node.target in CASTS or (viewed(node) is not None and node.target is not WAIT and may_move(node))


def _is_light(node: fx.Node) -> bool:
    """Whether it may be computed earlier for a rider's sake."""
    is_number = not isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
    light = _relabels(node) or torch.Tag.pointwise in tags_of(node) or is_number or node.op == "get_attr"
    return may_move(node) and (light or node.target is operator.getitem)


def _readiness(places: dict[fx.Node, int]) -> dict[fx.Node, float]:
    """For each node, the place after which light nodes alone lead to it, and all that they read may be read."""
    # A wait on any view of a collective's result guards all of them, though only by standing before their readers.
    waits = [node for node in places if node.target in (WAIT, WAIT_MANY)]
    settled = {base_of(source): places[wait] for wait in waits for source in wait.all_input_nodes}
    ready: dict[fx.Node, float] = {}
    for node, place in places.items():
        sources = node.all_input_nodes
        if as_collective(sources[0] if node.target is operator.getitem else node):
            ready[node] = settled.get(base_of(node), math.inf)
        else:
            earliest = max([ready[source] for source in sources], default=-1) if _is_light(node) else place
            ready[node] = max(earliest, settled.get(node, -1))
    return ready


def _tail(matmul: fx.Node) -> list[fx.Node] | None:
    """The views and casts of a product that is only returned."""
    nodes = reachable(matmul, lambda node: filter(_relabels, node.users))
    inside = set(nodes)
    return nodes[1:] if all(user in inside or user.op == "output" for node in nodes for user in node.users) else None


def _may_ride(matmul: fx.Node) -> bool:
    values = [node.meta["val"] for node in (matmul, *matmul.all_input_nodes)]
    is_plain = values[0].is_floating_point() and values[0].itemsize > 1 and values[0].is_contiguous()
    return is_plain and bytes_of(values) is not None and bool(matmul.users) and _tail(matmul) is not None


def _flops(left: fx.Node, right: fx.Node) -> int:
    sizes: list[Any] = [*left.meta["val"].shape, right.meta["val"].shape[1]]
    return 2 * math.prod(hint_of(size) or 0 for size in sizes)


def _slack(call: fx.Node) -> int:
    """The arithmetic that fits between the end of the call's own matmul and the end of its transfer."""
    sent = (bytes_of(call.meta["val"][:1]) or 0) * (argument(call, "ranks") - 1)
    return sent * _FLOPS_PER_BYTE - sum(map(_flops, argument(call, "inputs"), argument(call, "weights")))


def _size(node: fx.Node) -> int:
    return bytes_of([node.meta["val"]]) or 0


def _choose(call: fx.Node, waiting: list[_Waiting], budget: int, held_before: int) -> tuple[list[fx.Node], int, int]:
    """The first of these that fill the call's slack, and the bytes that riders hold here and at the call before."""
    slack, chosen, held = _slack(call), [], 0
    alive = set(map(base_of, call.all_input_nodes))
    for matmul, _, passed in waiting:
        flops, operands = _flops(*matmul.args), set(map(base_of, matmul.all_input_nodes))  # type: ignore[arg-type]
        # Wherever else it stood, either its operands or its product would be alive.
        here, before = (max(sum(map(_size, each)), _size(matmul)) for each in (operands - alive, operands))
        beside = matmul.meta["val"].device == call.meta["val"][0].device and _stream(matmul) == _stream(call)
        if beside and flops < 2 * slack and max(held + here, held_before + before * passed) <= budget:
            chosen.append(matmul)
            slack, held, held_before = slack - flops, held + here, held_before + before * passed
            alive |= operands
    return chosen, held, held_before


def _stream(node: fx.Node) -> object:
    return node.meta.get("custom", {}).get("stream") or None


def _board(call: fx.Node, matmul: fx.Node) -> None:
    for node in reachable(matmul, lambda node: [source for source in node.all_input_nodes if source > call])[:-1]:
        call.prepend(node)
    after = call.next
    product = emit_known(after, matmul.meta["val"], operator.getitem, call, len(call.meta["val"]))
    for node in _tail(matmul) or ():
        if node < call:
            after.prepend(node)
    inputs, weights, *rest = call.args
    call.args = ([*inputs, matmul.args[0]], [*weights, matmul.args[1]], *rest)  # type: ignore[misc]
    call.meta["val"] = [*call.meta["val"], matmul.meta["val"]]
    call.update_kwarg("riders", riders_of(call) + 1)
    replace(matmul, product)


def _queues(graph: fx.Graph, calls: list[fx.Node], is_barrier: Callable[[fx.Node], bool]) -> list[list[_Waiting]]:
    """For each call, the matmuls that may join it. Those whose operands came last are the cheapest, and go first."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    barriers = [place for node, place in places.items() if node.op == "call_function" and is_barrier(node)]
    plain = [place for node, place in places.items() if as_collective(node)]
    readiness, starts = _readiness(places), [places[call] for call in calls]
    queues: list[list[_Waiting]] = [[] for _ in calls]
    for matmul in filter(_may_ride, graph.find_nodes(op="call_function", target=aten.mm.default)):
        ready = max(readiness[operand] for operand in matmul.all_input_nodes)
        first = bisect.bisect(starts, ready)
        # It takes one of the next two calls, since it keeps its operands alive until then.
        for index, start in enumerate(starts[first : first + 2], first):
            # An unfused collective that comes first needs the work more: it has no matmul of its own beside it.
            if _none_between(barriers, places[matmul], start) and _none_between(plain, ready, start):
                queues[index].append(_Waiting(matmul, ready, index > first))
    return [sorted(queue, key=lambda waiting: -waiting.ready) for queue in queues]


def _none_between(places: list[int], one: float, other: float) -> bool:
    return bisect.bisect(places, one) == bisect.bisect(places, other)


def carry_matmuls(graph: fx.Graph, budget: int, is_barrier: Callable[[fx.Node], bool]) -> int:
    """Move matmuls into the fused reduce-scatters, past no barrier. Returns the most bytes that this keeps alive."""
    calls = list(filter(_may_carry, filter(_is_scatter, graph.nodes)))
    if calls and not any(_HELD in call.meta or riders_of(call) for call in calls):  # the budget is spent only once
        taken: set[fx.Node] = set()
        held = 0
        for call, queue in zip(calls, _queues(graph, calls, is_barrier), strict=True):
            chosen, held, before = _choose(call, [each for each in queue if each.matmul not in taken], budget, held)
            for matmul in chosen:
                _board(call, matmul)
            taken.update(chosen)
            call.meta[_HELD] = max(held, before)
    return max((call.meta.get(_HELD, 0) for call in calls), default=0)
