"""An expert layer in terms of `tpbackend.functional`, whichever framework holds its weights."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from ..compat import distributed
from ..functional import dispatch_matmul, matmul_combine, swiglu_experts
from ..functional.dense import Options
from ..functional.experts import Capacity
from ..functional.operands import FUSED_DTYPES
from ..functional.settings import frozen, name_of_group, target_of
from .styles import local_part

MaxTokens = int | Literal["exact"] | None

_BIAS_COLUMNS = 8  # one would do, but rows must stay whole 16-byte vectors


class Unsupported(Exception):
    """Why the functions would not compute what a layer does."""


class Arguments(NamedTuple):
    """Of `replace_experts`."""

    max_tokens: MaxTokens
    capacity: Capacity
    options: Options


class Projection(NamedTuple):
    weight: Tensor  # `[local, k, n]`
    bias: Tensor | None  # `[local, n]`


def check_weight(name: str, weight: Tensor) -> None:
    with torch.no_grad():
        local = local_part(weight)
    if hasattr(local, "__tensor_flatten__"):
        raise Unsupported(f"its {name} is a {type(local).__name__}, which has a matmul of its own")
    if weight.dtype not in FUSED_DTYPES:
        raise Unsupported(f"its {name} is {weight.dtype}, and must be bfloat16, float16 or float32")


@torch.compiler.disable
def _most_tokens(tokens: int, device: torch.device, group: str) -> int:
    return int(distributed.all_reduce_(torch.tensor([tokens], device=device), "max", group))


class ExpertLayer:
    def __init__(self, mesh: DeviceMesh, experts: int, arguments: Arguments) -> None:
        self.group, self.local_experts = name_of_group(mesh), experts // mesh.size()
        self.max_tokens, self.capacity, options = arguments
        target_of(self.group, frozen(options))  # raises for a bad option now, and not in the first step
        self.options = dict(frozen(options))

    def most_tokens(self, x: Tensor) -> int:
        """The same number on all ranks, which none of their `x` exceeds."""
        tokens = x.shape[0]
        if self.max_tokens is None:
            return tokens
        if isinstance(self.max_tokens, str):
            return _most_tokens(tokens, x.device, self.group)
        if tokens > self.max_tokens:
            raise ValueError(
                f"an expert layer got {tokens} tokens, and replace_experts had max_tokens={self.max_tokens}"
            )
        return self.max_tokens

    def run(
        self,
        x: Tensor,
        choices: Tensor,
        router_weights: Tensor,
        up: Projection,
        activation: Callable[[Tensor], Tensor] | None,
        down: Projection,
        max_tokens: int,
    ) -> Tensor:
        """With no `activation` it is a SwiGLU with no biases."""
        if up.weight.shape[0] != self.local_experts:  # which FSDP hides until the call
            raise ValueError(f"a rank has {up.weight.shape[0]} experts, and its group gives it {self.local_experts}")
        how: dict[str, Any] = {"max_tokens": max_tokens, "capacity": self.capacity, "options": self.options}
        routed = x.to(up.weight.dtype), choices, router_weights
        if activation is None:
            return swiglu_experts(*routed, up.weight, down.weight, self.group, **how).to(x.dtype)
        hidden, routing = dispatch_matmul(*routed, up.weight, self.group, **how)
        if up.bias is not None:
            hidden = hidden + _for_each_row(up.bias.to(hidden.dtype), routing.ends, hidden.shape[0])
        hidden, weight = activation(hidden).to(hidden.dtype), down.weight
        if down.bias is not None:  # as one more row of the weight, which meets a column of ones
            hidden = pad(hidden, (0, _BIAS_COLUMNS), value=1.0)
            weight = torch.cat([weight, pad(down.bias[:, None].to(weight.dtype), (0, 0, 0, _BIAS_COLUMNS - 1))], 1)
        return matmul_combine(hidden, weight, routing).to(x.dtype)


def _for_each_row(bias: Tensor, ends: Tensor, rows: int) -> Tensor:
    """By a matmul, since the gradient of an index would be summed in the bias's dtype, and in no fixed order."""
    row = torch.arange(rows, device=ends.device)[:, None]
    return ((pad(ends[:-1], (1, 0)) <= row) & (row < ends)).to(bias.dtype) @ bias
