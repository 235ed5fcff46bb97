"""Find the expert-parallel layers of transformers and torchtitan, and give each a fused `forward`."""

import types
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..functional.dense import Options
from ..functional.experts import Capacity
from . import hugging_face, torchtitan
from .expert_layer import Arguments, MaxTokens, Unsupported


def replace_experts(
    model: nn.Module | Sequence[nn.Module],
    *,
    max_tokens: MaxTokens = None,
    capacity: Capacity = None,
    options: Options = None,
) -> list[str]:
    """Fuse the all-to-alls of the model's expert layers with their matmuls. Returns the layers' names.

    Call it on every rank, after the model is sharded. `model` may be a list of a pipeline's stages. Only each layer's
    `forward` changes, and nothing does if one layer cannot be replaced. A later call replaces the arguments.

    `max_tokens` bounds the tokens that a layer gets on one rank, and is needed if ranks differ in that. With "exact"
    they tell one another in each call, which breaks a graph. `capacity` and `options` are `dispatch_matmul`'s.
    """
    parts: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not all(isinstance(part, nn.Module) for part in parts):
        raise TypeError(f"model must be an nn.Module or a list of them, not {type(model).__name__}")
    _check_bound("max_tokens", max_tokens)
    _check_bound("capacity", capacity)
    arguments, replacements = Arguments(max_tokens, capacity, options), {}
    for name, module in (model if isinstance(model, nn.Module) else nn.ModuleList(parts)).named_modules():
        for framework in (hugging_face, torchtitan):
            if framework.is_expert_layer(module):
                original = getattr(module.forward, "_tpbackend_original", module.forward)
                try:
                    forward = framework.fused_forward(module, original, arguments)
                except Unsupported as cause:
                    layer = f"{name or 'the model'} ({type(module).__name__})"
                    raise ValueError(f"cannot replace {layer}: {cause}. No layer was changed.") from None
                forward._tpbackend_original = original
                replacements[name] = module, forward
    if not replacements:
        raise ValueError(
            "the model has no expert-parallel layer of transformers or torchtitan; shard it first, with "
            "DistributedConfig(ep_size=...) or expert_parallel_degree. For a layer of your own, call "
            "tpbackend.functional.swiglu_experts"
        )
    for module, forward in replacements.values():
        module.forward = types.MethodType(forward, module)
    return list(replacements)


def _check_bound(name: str, value: Any) -> None:
    if value is None or (isinstance(value, str) and value == "exact"):
        return
    if type(value) is not int:
        raise TypeError(f'{name} must be an integer, "exact" or None, not {value!r}')
    if value < 1:
        raise ValueError(f"{name} is {value}, and must be at least 1")
