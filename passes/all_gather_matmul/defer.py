"""Keep the program's own gather at hand where a fused one comes later, or sends converted shards.

Peers may not have made the same change. So `DeferAllGather` takes the gather's place, and runs it unless they have.
"""

import json
from typing import Any, NamedTuple

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, ops


class Written(NamedTuple):
    """The gather as the program has it."""

    shard: fx.Node
    parts: tuple[fx.Node, ...] = ()  # gathers of the shard or of its scales, which come before the fused one


def defer(context: Context, written: Written, gather: tg.Collective, start: fx.Node) -> str:
    """`start` is the node after which `gather` stood at first. Returns the id that the fused call must give."""
    parts = sorted(part for part in written.parts if part.users)
    first = min([*parts, start.next])
    passed = [node for node in tg.passed_by(gather, first.prev, gather.node) if node not in parts]
    if not passed and not parts and gather.inputs[0] is written.shard:
        return ""
    steps = _steps(written, [node.all_input_nodes[0] for node in (*parts, gather.node)])
    plan = " ".join(_describe(node, gather) for node in passed)
    tg.erase_unused(context.emit(ops.DeferAllGather, gather, first, shard=written.shard, steps=steps, passed=plan))
    deferred = context.settings(gather, ops.DeferAllGather).call_id
    for part in parts:
        tg.replace(part, *context.emit(ops.DeferredAllGather, gather, part, part=part.args[0], deferred=deferred))
    return deferred


def _describe(node: fx.Node, gather: tg.Collective) -> str:
    """In terms that the gather's ranks share. Their other groups have names of their own."""
    if (other := tg.as_collective(node)) is None:
        return getattr(node.target, "__name__", "")
    return f"{len(tg.merged_terms(other))} {other.kind.name} {'here' if other.group == gather.group else 'elsewhere'}"


def _steps(written: Written, results: list[fx.Node]) -> str:
    """The calls from the shard to these nodes, as `ops.deferred` reads them. Run on all shards, they need no gather."""
    values, calls = {written.shard: 0}, []

    def encoded(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return {"value": values[argument]}
        return {"torch": "device" if isinstance(argument, torch.device) else str(argument).removeprefix("torch.")}

    def sources(node: fx.Node) -> list[fx.Node]:
        return [] if node is written.shard else node.all_input_nodes

    for node in sorted({node for result in results for node in tg.reachable(result, sources)} - {written.shard}):
        if node in written.parts or node.target is tg.WAIT:
            values[node] = values[node.all_input_nodes[0]]
        else:
            calls.append([str(node.target), node.args, node.kwargs])
            values[node] = len(calls)
    return json.dumps([calls, [values[result] for result in results]], default=encoded).replace('"', "'")
