"""The pipeline without `torch.compile(backend="tpbackend")`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import fx

from .compat import inductor
from .pipeline import standalone
from .pipeline.runner import Pipeline


def inductor_configs(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The settings under which Inductor runs tpbackend's passes, for callers that drive Inductor themselves.

    `options` are the backend's, Inductor's own included. Custom passes that are among them, or in Inductor's
    configuration at the time of this call, run before tpbackend's.
    """
    pipeline, rest = Pipeline.configure(options, codegen="inductor")
    if pipeline.options.codegen != "inductor":
        raise ValueError("inductor_configs cannot take codegen='eager', since Inductor generates the code")
    return pipeline.added_to(inductor.settings_of(rest))


def optimize(graph_module: fx.GraphModule, options: Mapping[str, Any] | None = None) -> fx.GraphModule:
    """Run the passes on a graph from `make_fx` or `torch.export`, or on one half of a partitioned joint graph.

    Returns a new module, which is called like `graph_module` and shares its parameters and buffers. Autograd cannot
    differentiate it. With `codegen="inductor"` it stays functional, so that Inductor can compile it afterwards.
    """
    pipeline, rest = Pipeline.configure(options, codegen="eager")
    if rest:
        name = next(iter(rest))
        raise ValueError(f"option {name!r} is Inductor's, which optimize does not run; see inductor_configs")
    module = standalone.prepared(graph_module)
    inductor.rewrite_graphs(module, dataclasses.replace(pipeline, phase=standalone.phase_of(module.graph)))
    return module
