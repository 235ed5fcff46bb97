"""Give each fused reduce-scatter the matmuls that can run while it is in flight: in backward, the weight gradients.

Such a matmul joins the fused call, which then returns its product too. No peer can tell, so ranks may differ in this.
"""

import bisect
import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import ops

aten = torch.ops.aten

_HELD = "tpbackend_held"  # the key in a call's meta for the bytes that its independent matmuls keep alive
_FLOPS_PER_BYTE = 16_000  # of an H100, while PCIe carries the byte


class _Waiting(NamedTuple):
    matmul: fx.Node
    ready: float  # the place after which it may run
    passed: bool  # another call lies between that place and this one


def _scatter(node: fx.Node) -> Any:
    """The call, if it is a fused reduce-scatter in our kernels, with sizes that do not depend on data."""
    if isinstance(op := ops.operator_of(node), ops.MatmulReduceScatter):
        values = node.meta["val"]
        return op if op.settings.uses_triton(values[0].device) and tg.bytes_of(values) is not None else None
    return None


def _relabels(node: fx.Node) -> bool:
    """Whether it is a view or a cast."""
    return node.target in tg.CASTS or (tg.viewed(node) is not None and node.target is not tg.WAIT and tg.may_move(node))


def _is_light(node: fx.Node) -> bool:
    """Whether `node` is cheap enough to hoist, so that a matmul which needs it can overlap a reduce-scatter."""
    is_number = not isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
    light = _relabels(node) or torch.Tag.pointwise in tg.tags_of(node) or is_number or node.op == "get_attr"
    return tg.may_move(node) and (light or node.target is operator.getitem)


def _readiness(places: dict[fx.Node, int]) -> dict[fx.Node, float]:
    """For each node, the place after which light nodes alone lead to it, and all that they read may be read."""
    # A wait on any view of a collective's result guards all of them, though only by standing before their readers.
    waits = [node for node in places if node.target in (tg.WAIT, tg.WAIT_MANY)]
    settled = {tg.base_of(source): places[wait] for wait in waits for source in wait.all_input_nodes}
    ready: dict[fx.Node, float] = {}
    for node, place in places.items():
        sources = node.all_input_nodes
        if tg.as_collective(sources[0] if node.target is operator.getitem else node):
            ready[node] = settled.get(tg.base_of(node), math.inf)
        else:
            earliest = max([ready[source] for source in sources], default=-1) if _is_light(node) else place
            ready[node] = max(earliest, settled.get(node, -1))
    return ready


def _tail(matmul: fx.Node) -> list[fx.Node] | None:
    """The views and casts of a product that is only returned."""
    nodes = tg.reachable(matmul, lambda node: filter(_relabels, node.users))
    inside = set(nodes)
    return nodes[1:] if all(user in inside or user.op == "output" for node in nodes for user in node.users) else None


def _may_join(matmul: fx.Node) -> bool:
    values = [node.meta["val"] for node in (matmul, *matmul.all_input_nodes)]
    is_plain = values[0].is_floating_point() and values[0].itemsize > 1 and values[0].is_contiguous()
    return is_plain and tg.bytes_of(values) is not None and bool(matmul.users) and _tail(matmul) is not None


def _flops(left: fx.Node, right: fx.Node) -> int:
    sizes: list[Any] = [*left.meta["val"].shape, right.meta["val"].shape[1]]
    return 2 * math.prod(tg.hint_of(size) or 0 for size in sizes)


def _slack(call: fx.Node) -> int:
    """The arithmetic that fits between the end of the call's own matmul and the end of its transfer."""
    op = _scatter(call)
    sent = (tg.bytes_of(call.meta["val"][:1]) or 0) * (op.settings.ranks - 1)
    return sent * _FLOPS_PER_BYTE - sum(map(_flops, op.inputs, op.weights))


def _size(node: fx.Node) -> int:
    return tg.bytes_of([node.meta["val"]]) or 0


def _choose(call: fx.Node, waiting: list[_Waiting], budget: int, held_before: int) -> tuple[list[fx.Node], int, int]:
    """The first of these that fill the call's slack, and the bytes that they keep alive here and at the call before."""
    slack, chosen, held = _slack(call), [], 0
    alive = set(map(tg.base_of, call.all_input_nodes))
    for matmul, _, passed in waiting:
        flops, operands = _flops(*matmul.args), set(map(tg.base_of, matmul.all_input_nodes))  # type: ignore[arg-type]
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


def _join(call: fx.Node, matmul: fx.Node) -> None:
    for node in tg.reachable(matmul, lambda node: [source for source in node.all_input_nodes if source > call])[:-1]:
        call.prepend(node)
    after = call.next
    product = tg.emit_known(after, matmul.meta["val"], operator.getitem, call, len(call.meta["val"]))
    for node in _tail(matmul) or ():
        if node < call:
            after.prepend(node)
    op = _scatter(call)
    call.args = tuple(dataclasses.replace(op, independent=[*op.independent, *matmul.args]).arguments)
    call.meta["val"] = [*call.meta["val"], matmul.meta["val"]]
    tg.replace(matmul, product)


def _queues(graph: fx.Graph, calls: list[fx.Node], is_barrier: Callable[[fx.Node], bool]) -> list[list[_Waiting]]:
    """For each call, the matmuls that may join it. Those whose operands came last are the cheapest, and go first."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    barriers = [place for node, place in places.items() if node.op == "call_function" and is_barrier(node)]
    plain = [place for node, place in places.items() if tg.as_collective(node)]
    readiness, starts = _readiness(places), [places[call] for call in calls]
    queues: list[list[_Waiting]] = [[] for _ in calls]
    for matmul in filter(_may_join, graph.find_nodes(op="call_function", target=aten.mm.default)):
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


def join_scatters(graph: fx.Graph, budget: int, is_barrier: Callable[[fx.Node], bool]) -> int:
    """Move matmuls into the fused reduce-scatters, past no barrier. Returns the most bytes that this keeps alive."""
    calls = list(filter(_scatter, graph.nodes))
    budget_is_spent = any(_HELD in call.meta or _scatter(call).independent for call in calls)
    if calls and not budget_is_spent:
        taken: set[fx.Node] = set()
        held = 0
        for call, queue in zip(calls, _queues(graph, calls, is_barrier), strict=True):
            chosen, held, before = _choose(call, [each for each in queue if each.matmul not in taken], budget, held)
            for matmul in chosen:
                _join(call, matmul)
            taken.update(chosen)
            call.meta[_HELD] = max(held, before)
    return max((call.meta.get(_HELD, 0) for call in calls), default=0)
