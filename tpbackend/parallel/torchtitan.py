"""torchtitan's `RoutedExperts`. Its router keeps the load-balancing counts, and is left as it is."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..compat.module_hooks import hooks_of
from .expert_layer import Arguments, ExpertLayer, Projection, Unsupported, check_weight
from .styles import local_part

_REGION = "fused"  # of activation rematerialisation


def _loaded(module: str, name: str) -> Any:
    """A class of torchtitan's models, or None if nothing has imported it, and so no layer can be one."""
    return getattr(sys.modules.get(f"torchtitan.models.{module}"), name, None)


def is_expert_layer(module: nn.Module) -> bool:
    kind: Any = _loaded("common.moe.moe", "RoutedExperts")
    return kind is not None and isinstance(module, kind)


def _check_forward(subject: str, module: Any, forward: Any, kinds: list[Any]) -> None:
    """torchtitan wraps the forward of a sharded module, but only checks types unless the config has destinations."""
    is_wrapped = getattr(forward, "__qualname__", "").endswith("_parallelize.<locals>.forward_with_redistribution")
    is_the_class_own = getattr(forward, "__func__", None) is type(module).forward
    if not (is_wrapped or is_the_class_own) or type(module).forward not in [kind.forward for kind in kinds if kind]:
        raise Unsupported(f"{subject} has a forward of its own")
    if (sharding := module._sharding_config) and (sharding.in_dst_shardings or sharding.out_dst_shardings):
        raise Unsupported(f"{subject} redistributes its inputs or its output")


def _check(module: Any, original: Any) -> None:
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe.moe import RoutedExperts
    from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

    kind = type(dispatcher := module.token_dispatcher)
    if kind is LocalTokenDispatcher or dispatcher.ep_mesh is None:
        raise Unsupported("it is not expert-parallel; set expert_parallel_degree, and build the trainer first")
    if kind is not AllToAllTokenDispatcher:
        raise Unsupported(f"its dispatcher is a {kind.__name__}, and must be the AllToAllTokenDispatcher")
    if module.output_postprocess is not None:
        raise Unsupported("it has an output_postprocess, between the matmul and the combine")
    _check_forward("it", module, original, [RoutedExperts])
    for name in ("w13", "w2"):
        linear = getattr(module, name)
        if type(linear)._grouped_mm is not GroupedLinear._grouped_mm:
            raise Unsupported(f"its {name} is a {type(linear).__name__}, which has a matmul of its own")
        kinds = [GroupedLinear, _loaded("gpt_oss.moe", "GptOssGroupedLinear")]
        _check_forward(f"its {name}", linear, linear.forward, kinds)
        if any(hooks_of(linear)):
            raise Unsupported(f"its {name} has hooks, which would no longer run")
        # Reading the attribute would start the graph trainer's gather.
        check_weight(f"{name}.weight", dict(linear.named_parameters())["weight"])


def _projection(linear: Any) -> Projection:
    """torchtitan's experts multiply in bfloat16, whatever their parameters are."""
    bias = getattr(linear, "bias", None)
    weight = local_part(linear.weight).flatten(1, -2).bfloat16().mT
    return Projection(weight, None if bias is None else local_part(bias).flatten(1))


def fused_forward(module: Any, original: Callable[..., Tensor], arguments: Arguments) -> Callable[..., Tensor]:
    import torch_remat
    from torchtitan.models.common.activation import SwiGLU

    _check(module, original)
    layer = ExpertLayer(module.token_dispatcher.ep_mesh, module.token_dispatcher.num_experts, arguments)
    has_bias = any(name.endswith(".bias") for name, _ in module.named_parameters())
    is_swiglu = type(module.activation_fn) is SwiGLU and not has_bias

    def forward(
        self: Any,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """Like the original, it sends padding to the experts too."""

        def activation(hidden: Tensor) -> Tensor:
            return self.activation_fn(hidden.unflatten(1, (2, -1)))

        def run(x: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
            experts = _projection(self.w13), None if is_swiglu else activation, _projection(self.w2)
            return layer.run(x, choices, scores, *experts, layer.most_tokens(x))

        region = torch_remat.region(
            run, self.remat_region_name(_REGION), recompute=self.remat_should_recompute(_REGION)
        )
        return region(x_TD, topk_expert_ids_TK, topk_scores_TK)

    return forward
