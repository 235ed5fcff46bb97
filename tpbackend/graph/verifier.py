"""What must hold for a graph between passes."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from ..compat.fx import depends_on_data, schema_of, tags_of
from .aliases import mutates, views_of
from .collectives import WAIT, WAIT_MANY, collectives
from .editing import fake_value
from .sizes import size_of
from .waits import readers

_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _summary(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_summary(part) for part in value]
    if isinstance(value, torch.Tensor):
        return (value.dtype, "data-dependent" if depends_on_data(value) else [size_of(size) for size in value.shape])
    return None


def _values_follow_from_arguments(graph: fx.Graph) -> Iterator[str]:
    for node in graph.nodes:
        schema = schema_of(node)
        if schema is None or not schema.returns:
            continue
        if "val" not in node.meta:
            yield f"{node.name} has no fake value; add nodes with tpbackend.graph.emit"
        elif _DATA_DEPENDENT.isdisjoint(tags_of(node)):
            try:
                actual = _summary(fake_value(node.target, node.args, node.kwargs, graph))
            except Exception as error:
                yield f"{node.name} cannot run on its arguments: {error}"
                continue
            if actual != _summary(node.meta["val"]):
                yield f"{node.name} computes {actual}, but is recorded as {_summary(node.meta['val'])}"


def _outputs(graph: fx.Graph) -> Any:
    return _summary(fx.map_arg(graph.output_node().args, lambda node: node.meta.get("val")))


def _lint(graph: fx.Graph) -> list[str]:
    try:
        graph.lint()
    except RuntimeError as error:
        return [str(error).splitlines()[0]]
    return []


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


_INVARIANTS: tuple[Callable[[fx.Graph], Iterator[str]], ...] = (_values_follow_from_arguments, _results_are_waited)


class Verifier:
    """Finds what has gone wrong with a graph since the last look. Faults that it came with are not a pass's."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.outputs = _outputs(graph)
        self.writers = set(filter(mutates, graph.nodes))
        self.known = self._faults()

    def _faults(self) -> list[str]:
        return [fault for invariant in _INVARIANTS for fault in invariant(self.graph)]

    def new_faults(self, *, functional: bool) -> list[str]:
        if faults := _lint(self.graph):
            return faults
        before, self.known = set(self.known), self._faults()
        faults = [fault for fault in self.known if fault not in before]
        if _outputs(self.graph) != self.outputs:
            faults.append(f"the graph returns {_outputs(self.graph)} in place of {self.outputs}")
        if functional:
            writers = (node for node in self.graph.nodes if mutates(node) and node not in self.writers)
            faults += [f"{node.name} writes to memory before the MUTATE stage" for node in writers]
        return faults


class QuickVerifier:
    """For one pass of a plugin, when `verify` is off. It looks at what the pass changed, for what must end badly.

    Like Inductor, it makes up for fake values that the pass left out or left stale.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.calls = {node: (node.target, node.args, node.kwargs) for node in graph.nodes}
        self.outputs = _outputs(graph)
        self.known = set(_results_are_waited(graph))

    def _refresh_values(self) -> list[str]:
        changed: set[fx.Node] = set()
        for node in self.graph.nodes:
            if node.op != "call_function" or not (schema_of(node) or node.target is operator.getitem):
                continue
            same = "val" in node.meta and self.calls.get(node) == (node.target, node.args, node.kwargs)
            if (same and changed.isdisjoint(node.all_input_nodes)) or not _DATA_DEPENDENT.isdisjoint(tags_of(node)):
                continue
            if all("val" in source.meta for source in node.all_input_nodes):
                try:
                    value = fake_value(node.target, node.args, node.kwargs, self.graph)
                except Exception as error:
                    if (schema := schema_of(node)) and not schema.name.startswith(("aten::", "_c10d_functional::")):
                        continue  # the plugin's own operator need not have a fake kernel
                    return [f"{node.name} cannot run on its arguments: {error}"]
                if "val" not in node.meta or _summary(value) != _summary(node.meta["val"]):
                    node.meta["val"] = value
                    changed.add(node)
        return []

    def new_faults(self, *, functional: bool) -> list[str]:
        if faults := _lint(self.graph) or self._refresh_values():
            return faults
        faults = [fault for fault in _results_are_waited(self.graph) if fault not in self.known]
        known = all("val" in node.meta for node in self.graph.output_node().all_input_nodes)
        if known and _outputs(self.graph) != self.outputs:
            faults.append(f"the graph returns {_outputs(self.graph)} in place of {self.outputs}")
        return faults
