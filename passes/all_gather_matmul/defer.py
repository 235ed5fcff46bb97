"""Keep the program's own gather at hand where a fused one comes later, or sends converted or packed shards.

Peers may not have made the same change. So `DeferAllGather` takes the gather's place, and runs it unless they have.
"""

import json
from typing import Any, NamedTuple

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, ops, proofs


class Written(NamedTuple):
    """The gather as the program has it."""

    shard: fx.Node
    parts: tuple[fx.Node, ...] = ()  # gathers of the shard or of its scales, which come before the fused one
    scales: proofs.ScaleGather | None = None  # the gather whose scales travel with the rows: the program's, or a part


def defer(context: Context, written: Written, gather: tg.Collective, start: fx.Node) -> str:
    """`start` is the node after which `gather` stood at first. Returns the id that the fused call must give."""
    carried = [written.scales.gather.node] if written.scales else []
    parts = sorted(part for part in written.parts if part.users and part not in carried)
    first = min([*parts, start.next])
    passed = [node for node in tg.passed_by(gather, first.prev, gather.node) if node not in (*parts, *carried)]
    if not (passed or parts or carried) and gather.inputs[0] is written.shard:
        return ""
    shards = [written.shard]
    for node in carried if not written.parts else ():
        shards.insert(node > start, node.all_input_nodes[0])
    operands = dict(zip(("shard", "second"), shards, strict=False), **_packing(first, written.scales))
    steps = _steps(shards, written.parts, [node.all_input_nodes[0] for node in (*parts, *carried, gather.node)])
    plan = " ".join(_describe(node, gather) for node in passed)
    tg.erase_unused(context.emit(ops.DeferAllGather, gather, first, steps=steps, passed=plan, **operands))
    deferred = context.settings(gather, ops.DeferAllGather).call_id
    for part in parts:
        tg.replace(part, *context.emit(ops.DeferredAllGather, gather, part, part=part.args[0], deferred=deferred))
    return deferred


def _packing(at: fx.Node, scales: proofs.ScaleGather | None) -> dict[str, Any]:
    if scales is None:
        return {}
    sizes = [tg.emit_size(at, size) for size in (*scales.shard.shape, scales.rows.shape[2])]
    layouts = {"scale_layout": scales.shard, "layout": scales.rows}
    return {"packing": sizes, **{name: tg.emit_layout(at, each.flat) for name, each in layouts.items()}}


def _describe(node: fx.Node, gather: tg.Collective) -> str:
    """In terms that the gather's ranks share. Their other groups have names of their own."""
    if (other := tg.as_collective(node)) is None:
        return getattr(node.target, "__name__", "")
    return f"{len(tg.merged_terms(other))} {other.kind.name} {'here' if other.group == gather.group else 'elsewhere'}"


def _steps(shards: list[fx.Node], parts: tuple[fx.Node, ...], results: list[fx.Node]) -> str:
    """The calls from the shards to the results, as `ops.deferred` reads them. On all ranks' they need no gather."""
    values, calls = {shard: index for index, shard in enumerate(shards)}, []

    def encoded(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return {"value": values[argument]}
        return {"torch": "device" if isinstance(argument, torch.device) else str(argument).removeprefix("torch.")}

    def sources(node: fx.Node) -> list[fx.Node]:
        return [] if node in shards else node.all_input_nodes

    for node in sorted({node for result in results for node in tg.reachable(result, sources)} - {*shards}):
        if node in parts or node.target is tg.WAIT:
            values[node] = values[node.all_input_nodes[0]]
        else:
            calls.append([str(node.target), node.args, node.kwargs])
            values[node] = len(shards) + len(calls) - 1
    return json.dumps([calls, [values[result] for result in results]], default=encoded).replace('"', "'")
