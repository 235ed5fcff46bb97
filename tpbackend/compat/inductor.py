"""Inductor and aot_autograd."""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.logging_utils import get_aot_compilation_context
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V
from torch._logging._internal import trace_log, trace_structured
from torch.utils._python_dispatch import _disable_current_modes

from .tensors import without_autocast

OLDEST, NEWEST = (2, 11), (2, 16)

Rewrite = Callable[[fx.Graph], None]
Settings = Mapping[str, Any]  # Inductor's, by name
# From a forward or backward graph, and a function that runs the passes on it, to what is called in the graph's place.
HalfCompiler = Callable[[fx.GraphModule, Callable[[], None]], Callable[..., Any]]


def option_names() -> list[str]:
    return list(config._config)  # type: ignore[attr-defined]


def needs_functional_graph() -> str | None:
    """The Inductor option, if one is on, whose pass runs after ours and cannot see through mutation."""
    for name in ("bucket_all_gathers_fx", "bucket_reduce_scatters_fx", "bucket_all_reduces_fx"):
        if getattr(config, name) != "none":
            return name
    if getattr(config, "dedup_reduce_scatters", False):
        return "dedup_reduce_scatters"
    for name in ("enable_overlap_scheduling", "enable_low_contention_collectives", "allow_comms_decompositions"):
        if getattr(config.aten_distributed_optimizations, name, False):
            return f"aten_distributed_optimizations.{name}"
    return None


def replayed_counter() -> Counter[str]:
    """A counter whose growth during a compilation Inductor stores in its cache, and adds again on each hit."""
    return counters["inductor"]


def is_tracing() -> bool:
    """Whether a structured trace, which tlparse reads, is being written."""
    return any(getattr(handler, "root_dir", True) for handler in trace_log.handlers)


def trace_artifact(name: str, text: Callable[[], str]) -> None:
    if is_tracing():
        trace_structured("artifact", metadata_fn=lambda: {"name": name, "encoding": "string"}, payload_fn=text)


def current_phase() -> str:
    """Whether aot_autograd is compiling a forward, a backward or an inference graph."""
    name = "_".join(get_aot_compilation_context()[0])
    return next((phase for phase in ("backward", "forward") if phase in name), "inference")


def compiling_ahead_of_time() -> bool:
    """Whether AOTInductor is at work, whose products run without Python."""
    return bool(V.aot_compilation)


def dtypes_are_unsure() -> bool:
    """Inductor compiles a backward when it first runs, and computes its fake values under the caller's autocast."""
    return torch._C._is_any_autocast_enabled()


@dataclasses.dataclass(eq=False)
class _Chained(CustomGraphPass):
    """The user's own passes for one of Inductor's hooks, then ours."""

    theirs: Sequence[Any]
    ours: Rewrite
    key: str | None

    def __call__(self, graph: fx.Graph) -> None:
        for their in self.theirs:
            if any(base.__name__ == "CustomInferenceAwareGraphPass" for base in type(their).__mro__):
                their(graph, is_inference=current_phase() == "inference")
            else:
                their(graph)
        self.ours(graph)

    def __eq__(self, other: object) -> bool:
        """`torch.compile` shares compiled code between layers only if their options are equal."""
        if not isinstance(other, _Chained) or self.key is None:
            return self is other
        return (self.theirs, self.key) == (other.theirs, other.key)

    def uuid(self) -> Any:
        keys = [self.key, *(their.uuid() if hasattr(their, "uuid") else None for their in self.theirs)]
        return tuple(keys) if all(keys) else None  # None turns the cache off

    def __deepcopy__(self, memo: object) -> "_Chained":
        return self  # Inductor copies its configuration to log it, and plugins need not be copyable


def _users_passes(setting: Any) -> list[Any]:
    """Without ours, which are among Inductor's settings already if the user has put `inductor_configs` there."""
    if isinstance(setting, _Chained):
        return list(setting.theirs)
    if isinstance(setting, list | tuple):
        return [each for entry in setting for each in _users_passes(entry)]
    return [setting] if setting else []


def settings_of(options: Mapping[str, Any], mode: str | None = None) -> dict[str, Any]:
    """Inductor's settings for these options, checked as `torch.compile` does. The option "mode" overrides `mode`."""
    rest = {name: value for name, value in options.items() if name != "mode"}
    return torch._TorchCompileInductorWrapper(options.get("mode", mode), rest, None).config


def with_passes(
    settings: Settings, rewrite: Rewrite, key: str | None, communicates: Callable[[fx.Graph], bool], on_joint: Rewrite
) -> dict[str, Any]:
    """`settings`, and those under which Inductor calls `rewrite` on each graph.

    A joint graph that communicates goes to `on_joint` just before it is partitioned, and its matmuls are not
    padded: each rank pads by its own timings, so ranks would differ in what they can fuse. Inductor pads between its
    two hooks on the joint graph, the first graph to show DTensor's collectives.
    """
    padding = threading.local()

    def setting(name: str) -> Any:
        return settings.get(name, getattr(config, name))

    def begin_joint(joint: fx.Graph) -> None:
        if config.shape_padding and communicates(joint):
            padding.paused, config.shape_padding = True, False

    def finish_joint(joint: fx.Graph) -> None:
        if getattr(padding, "paused", False):
            padding.paused, config.shape_padding = False, True
        if communicates(joint):
            on_joint(joint)

    if not setting("use_post_grad_passes"):
        warnings.warn("tpbackend's passes cannot run while Inductor's use_post_grad_passes is off", stacklevel=1)
    hooks = {
        "joint_custom_pre_pass": begin_joint,
        "joint_custom_post_pass": finish_joint,
        "post_grad_custom_post_pass": rewrite,
    }
    return {
        **settings,
        **{hook: _Chained(_users_passes(setting(hook)), ours, key) for hook, ours in hooks.items()},
        "shape_padding": setting("shape_padding"),  # so that it is restored even if a compilation fails
        "_micro_pipeline_tp": False,
    }


def uses_cuda_graphs(settings: Settings) -> bool:
    return bool(settings.get("triton.cudagraphs", config.triton.cudagraphs))


def compile_with(
    module: fx.GraphModule, inputs: Sequence[Any], settings: dict[str, Any], around: contextlib.ContextDecorator
) -> Callable[..., Any]:
    """`around` encloses each place where a graph is compiled or loaded, as a backward may be when it first runs."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    inner = around(without_autocast(compile_fx_inner))  # see `dtypes_are_unsure`
    return around(compile_fx)(module, inputs, inner, settings)  # type: ignore[return-value]


def _boxed(half: fx.GraphModule, compile_half: HalfCompiler, rewrite: Callable[[], None]) -> Callable[..., Any]:
    with _disable_current_modes():  # a backward is compiled under the modes that it first runs under
        return make_boxed_func(compile_half(half, rewrite))


def compile_without_codegen(
    module: fx.GraphModule, inputs: Sequence[Any], settings: dict[str, Any], compile_half: HalfCompiler
) -> Callable[..., Any]:
    """Take Inductor's steps as far as its post-grad passes, so that ours see the very graphs that they always do."""
    from torch._inductor import compile_fx as steps
    from torch._inductor.debug import DebugContext

    @without_autocast
    def passes(half: fx.GraphModule, half_inputs: Sequence[Any], is_inference: bool) -> None:
        with DebugContext(), enable_python_dispatcher():
            with torch.no_grad():
                fake_mode = steps.fake_tensor_prop(half, half_inputs)
            with V.set_fake_mode(fake_mode):
                steps._recursive_post_grad_passes(half, is_inference=is_inference)

    def inner(half: fx.GraphModule, half_inputs: Sequence[Any], is_inference: bool = False, **_: Any) -> Any:
        steps.view_to_reshape(half)
        return _boxed(half, compile_half, functools.partial(passes, half, half_inputs, is_inference))

    return steps.compile_fx(module, inputs, inner, {**settings, "triton.cudagraphs": False})  # type: ignore[return-value]


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def graph_modules(module: torch.nn.Module) -> list[fx.GraphModule]:
    """The branches of a cond, and the like, are modules of their own."""
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def rewrite_graphs(module: fx.GraphModule, rewrite: Rewrite) -> None:
    for each in graph_modules(module):
        rewrite(each.graph)
        each.recompile()


def compile_eagerly(
    module: fx.GraphModule, inputs: Sequence[Any], rewrite: Rewrite, compile_half: HalfCompiler | None = None
) -> Callable[..., Any]:
    """Split into forward and backward as Inductor would, then run each rewritten graph node by node."""

    def compiler(half: fx.GraphModule, half_inputs: list[torch.Tensor]) -> Callable[..., Any]:
        if compile_half:
            return _boxed(half, compile_half, functools.partial(rewrite_graphs, half, rewrite))
        rewrite_graphs(half, rewrite)
        return without_autocast(boxed_nop(half, half_inputs))

    as_inductor = {"partition_fn": min_cut_rematerialization_partition, "keep_inference_input_mutations": True}
    return aot_autograd(fw_compiler=compiler, bw_compiler=compiler, **as_inductor)(module, inputs)


def stand_in_for(compiled: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Give `wrapper` what PyTorch looks for on a backend's result, but no mark by which Dynamo would unwrap it."""
    attributes = getattr(compiled, "__dict__", {})
    wrapper.__dict__.update({key: value for key, value in attributes.items() if not key.startswith("_torchdynamo")})
    return wrapper
