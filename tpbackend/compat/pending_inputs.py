"""Keep the gradient of a compiled graph's input that is the pending result of an eager collective.

A vocabulary-parallel embedding returns such an `AsyncCollectiveTensor`. Only that wrapper has the autograd history.
aot_autograd of torch 2.13 and 2.16 traces the tensor inside it, and so computes no gradient; that of 2.11 expects the
gradients to be wrapped too, and fails in backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._guards import TracingContext
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from .inductor import stand_in_for


class _Wait(torch.autograd.Function):
    """The collective's result as a plain tensor, in the same memory and with the wrapper's history."""

    @staticmethod
    def forward(context: Any, pending: AsyncCollectiveTensor) -> torch.Tensor:
        return pending.trigger_wait().detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return gradient


def compile_for_plain_inputs(
    compile_graph: Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]],
    module: fx.GraphModule,
    inputs: Sequence[Any],
) -> Callable[..., Any]:
    """What `compile_graph` makes of Dynamo's graph. Neither it nor its result is ever given a pending tensor."""
    pending = [at for at, value in enumerate(inputs) if isinstance(value, AsyncCollectiveTensor)]
    if not pending:
        return compile_graph(module, inputs)
    examples, placeholders = list(inputs), module.graph.find_nodes(op="placeholder")
    for at in pending:
        examples[at] = _example(inputs[at], placeholders[at])
    return _calling_with_plain_tensors(compile_graph(module, examples), pending)


def _example(pending: AsyncCollectiveTensor, placeholder: fx.Node) -> torch.Tensor:
    with torch.enable_grad():
        plain = _Wait.apply(pending)
    if (tracing := TracingContext.try_get()) and pending in tracing.tensor_to_context:
        tracing.tensor_to_context[plain] = tracing.tensor_to_context[pending]  # its symbolic sizes
        # torch 2.16 guards only the tensor inside, and would reuse a graph that has no gradient for this input.
        source = AttrSource(placeholder._dynamo_source, "requires_grad")  # type: ignore[attr-defined]
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
    return plain


def _calling_with_plain_tensors(compiled: Callable[..., Any], positions: Sequence[int]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        # torch 2.16 also calls this graph with a tensor that has been waited for.
        plain = {at: _Wait.apply(arguments[at]) for at in positions if isinstance(arguments[at], AsyncCollectiveTensor)}
        histories = {at: tensor.grad_fn for at, tensor in plain.items()}
        results = compiled(*(plain.get(at, value) for at, value in enumerate(arguments)))
        for at, tensor in plain.items():
            if tensor.grad_fn is not histories[at]:  # the graph wrote to it, which the caller's tensor must record
                arguments[at].copy_(tensor)
        return results

    return stand_in_for(compiled, run)
