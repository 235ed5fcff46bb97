"""The experts that transformers shards with its `ep_dispatch_experts` rule."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.settings import name_of_group
from ..runtime.obstacles import why_never_fused
from .expert_layer import Arguments, ExpertLayer, Projection, Unsupported, check_weight
from .shared_batch import SharedBatch
from .styles import local_part

# transformers' own, which differ only in their kernels. A user may register others.
_KERNELS = (None, "eager", "auto", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe")


def is_expert_layer(module: nn.Module) -> bool:
    return vars(module).get("_is_expert_parallel") is True


def _closure(function: Any) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}


def _exchange_of(module: Any, original: Any) -> tuple[Any, bool]:
    """The layer's `AllToAllEP`, and whether it has an all-reduce for calls that need no gradient."""
    from transformers.distributed.expert_parallel import AllToAllEP, AutoEP
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    exchange = _closure(original).get("implementation")  # transformers keeps it nowhere else
    if exchange is None:
        raise Unsupported('its forward is not the one that the plan\'s "ep_dispatch_experts" rule installs')
    if type(exchange) not in (AutoEP, AllToAllEP):
        raise Unsupported(f'it runs {type(exchange).__name__}; load it with ep_implementation="auto" or "all_to_all"')
    is_standard = _closure(type(module).forward).get("experts_interface") is ALL_EXPERTS_FUNCTIONS
    if not is_standard or getattr(exchange.experts_forward, "__func__", None) is not type(module).forward:
        raise Unsupported("its experts have a forward of their own, as quantised ones do")
    if module.config._experts_implementation not in _KERNELS:
        raise Unsupported(f"it was loaded with experts_implementation={module.config._experts_implementation!r}")
    if module.has_post_expert_norm:
        raise Unsupported("it normalises each expert's output, between the matmul and the combine")
    return exchange, getattr(exchange, "all_reduce", None) is not None


def _is_swiglu(module: Any) -> bool:
    from transformers.activations import SiLUActivation
    from transformers.integrations.moe import _default_apply_gate

    has_usual_gate = module.has_gate and getattr(module._apply_gate, "__func__", None) is _default_apply_gate
    return has_usual_gate and not module.has_bias and type(module.act_fn) in (SiLUActivation, nn.SiLU)


def _projection(module: Any, name: str) -> Projection:
    weight = local_part(getattr(module, name))
    bias = local_part(getattr(module, name + "_bias")) if module.has_bias else None
    return Projection(weight if module.is_transposed else weight.mT, bias)


def fused_forward(module: Any, original: Callable[..., Tensor], arguments: Arguments) -> Callable[..., Tensor]:
    exchange, has_all_reduce = _exchange_of(module, original)
    up, is_swiglu, tp = "gate_up_proj" if module.has_gate else "up_proj", _is_swiglu(module), exchange.tp_mesh
    for name in (up, "down_proj"):
        check_weight(name, getattr(module, name))
    if exchange.shares_batch:  # so each rank knows how many tokens the others have
        arguments = arguments._replace(max_tokens=None)
    elif arguments.max_tokens is None and (reason := why_never_fused(exchange.ep_mesh.get_group())):
        raise Unsupported(
            f"its group runs plain collectives ({reason}), which would hang on batches of different sizes; "
            "pass max_tokens"
        )
    layer = ExpertLayer(exchange.ep_mesh, exchange.num_local_experts * exchange.ep_mesh.size(), arguments)
    batch = SharedBatch(name_of_group(tp), tp.size(), tp.get_local_rank())

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if has_all_reduce and not (torch.is_grad_enabled() and hidden_states.requires_grad):
            return original(hidden_states, top_k_index, top_k_weights)  # which sends no token anywhere
        x = local_part(hidden_states)
        activation = None if is_swiglu else self._apply_gate if self.has_gate else self.act_fn
        routed = batch.split(x), batch.split(top_k_index), batch.split(local_part(top_k_weights))
        experts = _projection(self, up), activation, _projection(self, "down_proj")
        return batch.join(layer.run(*routed, *experts, batch.share_of(layer.most_tokens(x))), x.shape[0])

    return forward
