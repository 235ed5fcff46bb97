"""Bring a graph that aot_autograd has not prepared into the form that the passes expect."""

import copy
import operator
from typing import Any

import torch
from torch import fx

from ..compat import tracing
from ..compat.inductor import graph_modules
from ..compat.tensors import map_tensors, tensors_in
from ..graph.aliases import mutates


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError(
            "autograd cannot differentiate a graph from tpbackend.optimize; optimize both halves of a partitioned"
            " joint graph, or train under torch.compile"
        )


class Optimized(fx.GraphModule):
    """Fused and in-place collectives have no derivative, and autograd would only warn as it dropped their gradients."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().__call__(*args, **kwargs)
        with torch.no_grad():
            outputs = super().__call__(*args, **kwargs)
        sources = [each for each in (*tensors_in((args, kwargs)), *self.parameters()) if each.requires_grad]
        return map_tensors(lambda output: _NoBackward.apply(output, *sources), outputs) if sources else outputs


def phase_of(graph: fx.Graph) -> str:
    """The partitioner names the inputs of its two halves."""
    names = {node.name.partition("_")[0] for node in graph.find_nodes(op="placeholder")}
    return "backward" if "tangents" in names else "forward" if "primals" in names else "inference"


def prepared(module: fx.GraphModule) -> Optimized:
    """A copy in functional ATen operators with fake values, and without dead code. It shares `module`'s tensors."""
    if not isinstance(module, fx.GraphModule):
        hint = "; pass its module()" if isinstance(module, torch.export.ExportedProgram) else ""
        raise TypeError(f"optimize takes a torch.fx.GraphModule, not {type(module).__name__}{hint}")
    _check(module)
    graphs = [each.graph for each in graph_modules(module)]
    ready = tracing.is_lowered(graphs) and not any(mutates(node) for graph in graphs for node in graph.nodes)
    lowered = copied(module) if ready else tracing.retraced(module)
    result = Optimized(lowered, lowered.graph)
    result.meta.update(module.meta)
    for each in graph_modules(result):
        each.graph.eliminate_dead_code(_has_effect)
    # FX makes a buffer of every constant.
    saved = module.state_dict(keep_vars=True)
    for name, buffer in list(result.named_buffers(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        result.get_submodule(owner).register_buffer(leaf, buffer, persistent=name in saved)
    return result


def _has_effect(node: fx.Node) -> bool:
    """Peers take part in a collective even if this rank drops its result, and any library's operator may be one."""
    is_local = node.target is operator.getitem or getattr(node.target, "namespace", None) in ("aten", "prims")
    return node.is_impure() or not is_local


def _check(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op == "placeholder" and node.users and "val" not in node.meta:
            raise ValueError(f"input {node.name} has no example value in meta['val']; use make_fx or torch.export")
        if node.op == "call_module" and not tracing.checks_inputs(node):
            raise ValueError(f"{node.name} calls a submodule; optimize takes flat graphs, from make_fx or torch.export")
        if getattr(node.target, "namespace", None) == "c10d":
            raise ValueError(
                f"{node.name} is a torch.distributed call, whose writes the graph does not show; use the functional"
                " collectives, or torch.export with strict=True, which rewrites it into one"
            )
        if node.op in ("placeholder", "get_attr") and tracing.wraps_tensors(value := tracing.example_of(node)):
            raise ValueError(
                f"{node.name} is a {type(value).__name__}, whose collectives are not in the graph; trace a function of"
                " local tensors, or export the joint graph and pass each half of it"
            )


def copied(module: fx.GraphModule) -> fx.GraphModule:
    result = fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in result.graph.find_nodes(op="get_attr"):
        if isinstance(inner := operator.attrgetter(node.target)(module), fx.GraphModule):
            result.add_submodule(node.target, copied(inner))
    return result
