"""Have Dynamo trace a compiled module's own hooks together with its `forward`.

`torch.compile(module)` makes a graph of each hook, which parts a hook's collective from the matmul in `forward`.
Dynamo's `wrap_top_frame` joins them, but it holds for every backend, makes all modules share one recompile limit, and
turns FSDP's hooks into graph breaks.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule, innermost_backend


def trace_hooks_with_forward(backend: type) -> None:
    """From now on, for the modules that are compiled with a backend of this class. Others are compiled as before."""
    initialize = OptimizedModule._initialize

    @functools.wraps(initialize)
    def initialize_and_join(compiled: OptimizedModule) -> None:
        initialize(compiled)
        callback: Any = compiled.dynamo_ctx.callback
        if isinstance(getattr(innermost_backend(callback), "compiler_fn", None), backend):
            _join(compiled)

    OptimizedModule._initialize = initialize_and_join  # type: ignore[method-assign, assignment]


def _join(compiled: OptimizedModule) -> None:
    module, apart = compiled._orig_mod, compiled.forward
    hooks = hooks_of(module)
    if not any(hooks) or module._backward_hooks or module._backward_pre_hooks:  # Dynamo cannot trace those two
        return
    if not all(map(_is_traceable, (*module._forward_pre_hooks.values(), *module._forward_hooks.values()))):
        return
    kind: type = type(module)
    together = compiled.dynamo_ctx(MethodType(_caller(kind), module))

    @functools.wraps(apart)
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Dynamo has no guard that would notice a hook that is added later."""
        return (together if hooks_of(module) == hooks else apart)(*args, **kwargs)

    compiled.forward = forward


def hooks_of(module: nn.Module) -> list[list[int]]:
    kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [list(hooks) for hooks in kinds]


def _is_traceable(hook: Callable[..., Any]) -> bool:
    """Of PyTorch's own hooks only the parallel styles' are. Those of FSDP and of lazy modules must run in eager."""
    home = getattr(hook, "__module__", None) or ""
    is_for_eager = home.startswith("torch.") and not home.startswith("torch.distributed.tensor.")
    return not (is_for_eager or getattr(hook, "_torchdynamo_disable", False))


@functools.cache
def _caller(kind: type) -> Callable[..., Any]:
    """Dynamo counts recompilations for each code object, and remembers the sizes that it has seen for each name."""

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"call_{kind.__name__}")
    return call
