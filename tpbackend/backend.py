"""The callable behind `torch.compile(backend="tpbackend")`."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .compat import inductor, module_hooks, pending_inputs
from .pipeline import store
from .pipeline.runner import Pipeline
from .report import history

if not inductor.OLDEST <= tuple(map(int, torch.__version__.split(".")[:2])) <= inductor.NEWEST:
    warnings.warn(f"tpbackend is tested with torch 2.11 to 2.16, not {torch.__version__}", stacklevel=1)


class Backend:
    __name__ = "tpbackend"
    _used_cuda_graphs = False

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        compile_graph = functools.partial(self._compile, mode=mode, options=options)
        return pending_inputs.compile_for_plain_inputs(compile_graph, module, inputs)

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any] | None
    ) -> Callable[..., Any]:
        pipeline, rest = Pipeline.configure(options)
        settings = inductor.settings_of(rest, mode)
        compilation = history.Compilation.of(module)
        # A cache hit skips the pipeline, which would have told the peers of its options.
        collecting = store.collecting(compilation.program, compilation.records.append, pipeline.announce)
        if pipeline.options.codegen == "eager":
            compiled = inductor.compile_eagerly(module, inputs, collecting(pipeline))
        else:
            self._used_cuda_graphs |= inductor.uses_cuda_graphs(settings)
            compiled = inductor.compile_with(module, inputs, pipeline.added_to(settings), collecting)
        history.compilations().append(compilation)
        return compilation.counting_layers(compiled, inputs)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        history.compilations().clear()
        if self._used_cuda_graphs:
            inductor.reset_cuda_graphs()


backend = Backend()
module_hooks.trace_hooks_with_forward(Backend)
