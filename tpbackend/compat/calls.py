"""Calls of fused operators from a user's own code, which a compiler may be tracing."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh

F = TypeVar("F", bound=Callable[..., Any])

# How many dispatch modes are active, as under tracing, fake tensors and selective checkpointing.
dispatch_modes = torch._C._len_torch_dispatch_stack
any_autocast = torch._C._is_any_autocast_enabled  # on any kind of device


def only_group_name(mesh: DeviceMesh) -> str:
    """Dynamo takes this for a constant, and it is several times quicker than `get_group`."""
    return mesh._dim_group_names[0]


def never_compiled(function: F) -> F:
    """Keep Dynamo from starting a graph in it or below it, as it would in a backward that compiled code runs.

    Unlike `torch.compiler.disable`, this costs a call nothing.
    """
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def needs_derivative(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether a call must go through its `autograd.Function`. It raises where that would be lost or ignored."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise RuntimeError("tpbackend.functional does not run under torch.func or forward-mode differentiation")
    for tensor in tensors if torch.is_grad_enabled() else ():
        if tensor is not None and tensor.requires_grad:
            if torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch):
                raise RuntimeError("torch.export drops the backward of tpbackend.functional; export under no_grad")
            return True
    return False


def current_phase() -> str:
    """Of a call from another's `autograd.Function`, in which gradients are always off."""
    return "forward" if torch._C._current_graph_task_id() == -1 else "backward"
