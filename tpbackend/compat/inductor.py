"""Inductor and aot_autograd."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

OLDEST, NEWEST = (2, 11), (2, 16)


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


def current_phase() -> str:
    """Whether aot_autograd is compiling a forward, a backward or an inference graph."""
    from torch._functorch._aot_autograd.logging_utils import get_aot_compilation_context

    name = "_".join(get_aot_compilation_context()[0])
    return next((phase for phase in ("backward", "forward") if phase in name), "inference")


@dataclasses.dataclass
class _Chained(CustomGraphPass):
    """The user's own passes for one of Inductor's hooks, then ours."""

    theirs: Sequence[Any]
    ours: Callable[[fx.Graph], None]
    key: str | None

    def __call__(self, graph: fx.Graph) -> None:
        for their in self.theirs:
            if any(base.__name__ == "CustomInferenceAwareGraphPass" for base in type(their).__mro__):
                their(graph, is_inference=current_phase() == "inference")
            else:
                their(graph)
        self.ours(graph)

    def uuid(self) -> Any:
        keys = [self.key, *(their.uuid() if hasattr(their, "uuid") else None for their in self.theirs)]
        return tuple(keys) if all(keys) else None  # None turns the cache off

    def __deepcopy__(self, memo: object) -> "_Chained":
        return self  # Inductor copies its configuration to log it, and plugins need not be copyable


class Inductor:
    """Inductor with a mode and options, which it checks as `torch.compile` does."""

    def __init__(self, mode: str | None, options: Mapping[str, Any]) -> None:
        self._wrapper = torch._TorchCompileInductorWrapper(mode, dict(options), None)

    def _chain(self, hook: str, ours: Callable[[fx.Graph], None], key: str | None) -> _Chained:
        theirs = self._setting(hook)
        return _Chained(theirs if isinstance(theirs, list | tuple) else [theirs] if theirs else [], ours, key)

    def _setting(self, name: str) -> Any:
        return self._wrapper.config.get(name, getattr(config, name))

    def compile(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        rewrite: Callable[[fx.Graph], None],
        key: str | None,
        communicates: Callable[[fx.Graph], bool],
    ) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        def stop_padding(joint: fx.Graph) -> None:
            # Each rank pads by its own timings, so ranks would differ in what they can fuse. Only the joint graph
            # shows DTensor's collectives. The setting is among the patches, whose end restores it.
            if communicates(joint):
                config.shape_padding = False

        patches = {
            **self._wrapper.config,
            "joint_custom_pre_pass": self._chain("joint_custom_pre_pass", stop_padding, key),
            "post_grad_custom_post_pass": self._chain("post_grad_custom_post_pass", rewrite, key),
            "shape_padding": self._setting("shape_padding"),
            "_micro_pipeline_tp": False,
        }
        return compile_fx(module, inputs, config_patches=patches)  # type: ignore[return-value]

    @property
    def uses_cuda_graphs(self) -> bool:
        return bool(self._wrapper.config.get("triton.cudagraphs", config.triton.cudagraphs))


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def compile_eagerly(
    module: fx.GraphModule, inputs: Sequence[Any], rewrite: Callable[[fx.Graph], None]
) -> Callable[..., Any]:
    """Split into forward and backward as Inductor would, then run each rewritten graph node by node."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def compiler(half: fx.GraphModule, half_inputs: list[torch.Tensor]) -> Callable[..., Any]:
        for each in list(half.modules()):  # the branches of a cond, and the like, are modules of their own
            if isinstance(each, fx.GraphModule):
                rewrite(each.graph)
                each.recompile()
        return boxed_nop(half, half_inputs)

    return aot_autograd(
        fw_compiler=compiler,
        bw_compiler=compiler,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(module, inputs)
