"""What must hold for a graph between passes."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ..compat.fx import depends_on_data, schema_of, tags_of, varies
from ..graph.aliases import mutates, views_of
from ..graph.collectives import WAIT, WAIT_MANY, Collective, Kind, collectives
from ..graph.editing import fake_value
from ..graph.sizes import size_of
from ..graph.waits import readers
from ..ops.dispatch import operator_of
from ..ops.gather import AllGatherMatmul
from ..runtime.messages import describe_collective

_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_REPLACES = "tpbackend_replaces"  # a key in the meta of a fused operator's node


def _summary(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_summary(part) for part in value]
    if isinstance(value, torch.Tensor):
        return (value.dtype, "data-dependent" if depends_on_data(value) else [size_of(size) for size in value.shape])
    return None


def _outputs(graph: fx.Graph) -> Any:
    """Their fake values. A guard can change how a size is written, so these are summarised only to compare them."""
    return fx.map_arg(graph.output_node().args, lambda node: node.meta.get("val"))


def _results_are_waited(graph: fx.Graph) -> Iterator[str]:
    for collective in collectives(graph):
        node = collective.node
        parts = [node] if isinstance(node.meta.get("val"), torch.Tensor) else list(node.users)
        for part in parts:
            waits = [view for view in views_of(part) if view.target is WAIT]
            uses = readers(part)
            waits += [use for use in uses if use.target is WAIT_MANY]
            if not waits:
                yield f"{node.name} is never waited for"
            elif uses and uses[0] < min(waits):
                yield f"{node.name} is read before its wait"


def note_replaced(call: fx.Node, collective: Collective) -> None:
    """Say which collective a fused operator's message must describe."""
    sent = collective.inputs[0].meta["val"]
    if not varies(sent):
        kind, reduction = collective.kind.name.lower(), collective.reduction or ""
        if collective.kind is Kind.ALL_TO_ALL and not collective.is_even:
            kind, reduction = "uneven all_to_all", f"splits {collective.splits}"  # which no peer could join
        call.meta[_REPLACES] = describe_collective(kind, int(sent.numel()), sent.dtype, reduction)


def _messages_are_the_programs(graph: fx.Graph) -> Iterator[str]:
    """Ranks compare messages, and a peer with the plain collective joins a call by its message."""
    for node in graph.nodes:
        op = operator_of(node, fake=True) if _REPLACES in node.meta else None
        # Rows that carry their scales stand for two gathers, which their `DeferAllGather` describes.
        is_packed = isinstance(op, AllGatherMatmul) and op.deferred and op.scales
        if op and op.paths and not is_packed and (sent := op.message().collective) != node.meta[_REPLACES]:
            yield f"the message of {node.name} describes an {sent}, and it replaces an {node.meta[_REPLACES]}"


def _call(node: fx.Node) -> tuple[object, ...]:
    return node.target, node.args, node.kwargs, id(node.meta.get("val"))


class Verifier:
    """Finds what one pass has broken. Faults that the graph came with are not the pass's.

    Unless `thorough`, it objects only to what must end badly, and mends missing or stale fake values as Inductor does.
    """

    def __init__(self, graph: fx.Graph, thorough: bool) -> None:
        self.graph, self.thorough = graph, thorough
        self.calls = {node: _call(node) for node in graph.nodes}
        self.outputs, self.known = _outputs(graph), set(_results_are_waited(graph))

    def _value_faults(self) -> Iterator[str]:
        changed: set[fx.Node] = set()
        for node in self.graph.nodes:
            if not ((schema := schema_of(node)) or node.target is operator.getitem) or (schema and not schema.returns):
                continue
            if self.calls.get(node) == _call(node) and changed.isdisjoint(node.all_input_nodes):
                continue
            if self.thorough and schema and "val" not in node.meta:
                yield f"{node.name} has no fake value; add nodes with tpbackend.graph.emit"
            if not _DATA_DEPENDENT.isdisjoint(tags_of(node)) or any("val" not in x.meta for x in node.all_input_nodes):
                continue
            try:
                value = fake_value(node.target, node.args, node.kwargs, self.graph)
            except Exception as error:
                # A plugin's own operator need not have a fake kernel.
                if self.thorough or not schema or schema.name.startswith(("aten::", "_c10d_functional::")):
                    yield f"{node.name} cannot run on its arguments: {error}"
                continue
            if "val" not in node.meta or _summary(value) != _summary(node.meta["val"]):
                if self.thorough and "val" in node.meta:
                    yield f"{node.name} computes {_summary(value)}, but is recorded as {_summary(node.meta['val'])}"
                node.meta["val"] = value
            if node in self.calls and self.calls[node][-1] != id(node.meta["val"]):
                changed.add(node)

    def faults(self, *, functional: bool) -> list[str]:
        try:
            self.graph.lint()
        except RuntimeError as error:
            return [str(error).splitlines()[0]]
        if faults := list(self._value_faults()):
            return faults
        faults = [fault for fault in _results_are_waited(self.graph) if fault not in self.known]
        known = all("val" in node.meta for node in self.graph.output_node().all_input_nodes)
        if known and (now := _summary(_outputs(self.graph))) != _summary(self.outputs):
            faults.append(f"the graph returns {now} in place of {_summary(self.outputs)}")
        if self.thorough and functional:
            new = (node for node in self.graph.nodes if self.calls.get(node, ())[:1] != (node.target,))
            faults += [f"{node.name} writes to memory before the MUTATE stage" for node in new if mutates(node)]
        return [*faults, *_messages_are_the_programs(self.graph)]
