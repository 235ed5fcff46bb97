"""Run an operator for a function: straight from the dispatcher, or as a PyTorch operator where something watches."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..compat.calls import dispatch_modes, never_compiled
from ..compat.tensors import as_kernel
from ..ops import AllGatherMatmul, DispatchMatmul, MatmulAllReduce, MatmulCombine, MatmulReduceScatter, Route
from ..ops.declaration import FusedOp, Results
from ..ops.dispatch import call, described, dispatch, register
from ..pipeline import direct_calls
from .settings import Target

F = TypeVar("F", bound=Callable[..., Any])

ORDINARY = (torch.Tensor, torch.nn.Parameter)

# Now, since a policy of selective checkpointing names them before their first call.
for kind in (AllGatherMatmul, MatmulAllReduce, MatmulReduceScatter, Route, DispatchMatmul, MatmulCombine):
    register(kind)


def opaque(function: F) -> F:
    """Dynamo puts a call of it in the graph as it is, and aot_autograd traces it and its backward.

    Its arguments are tensors and constants, also in lists and tuples.
    """
    return torch.compiler.allow_in_graph(never_compiled(function))


def as_backward(function: Callable[..., Any]) -> Any:
    """For an `autograd.Function` that runs operators: a backward from the context, its saved tensors and the gradients.

    It runs below autograd, and the caller's autocast adds no casts.
    """
    kernel = as_kernel(function)

    @never_compiled
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the functions of tpbackend.functional have no second derivative; drop create_graph=True"
            )
        return kernel(ctx, ctx.saved_tensors, *grads)  # unpacking may run a checkpoint again, which needs autograd

    return staticmethod(backward)


def run(op: FusedOp, target: Target, phase: str) -> Results:
    """Call this under `as_kernel`. `phase` is for the report, which leaves out a call that has none."""
    _, tensors = description = described(op)
    for tensor in tensors:
        # A subclass may be fake, or a collective's result that is still on its way.
        if type(tensor) not in ORDINARY or tensor.is_meta or tensor.is_neg():
            return call(op)
    if phase:
        direct_calls.note_eager(op, target.group, target.caller, phase, tensors[0])
    return call(op) if dispatch_modes() else dispatch(op, target.group, description)
