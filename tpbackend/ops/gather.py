"""`all_gather_matmul`: gather shards into the rows of a matrix, and multiply it by several weights.

A shard is `[outer, inner, k]`, and the matrix is the shards joined on `inner` and flattened. The results are the
products, then the matrix itself if `keep` is set.
"""

import torch

from ..compat import distributed
from ..runtime.faults import sign
from ..runtime.groups import workspace_for
from ..runtime.host import HostWorkspace
from ..runtime.workspace import KernelWorkspace
from ..triton_kernels import gather
from .library import COMMON_ARGUMENTS, Algorithm, choose, define

Result = tuple[torch.Tensor, list[torch.Tensor]]


def reference(shard: torch.Tensor, weights: list[torch.Tensor], ranks: int, group: str) -> Result:
    outer, inner, k = shard.shape
    shards = shard.clone() if ranks == 1 else distributed.all_gather(shard, ranks, group)
    gathered = shards.view(ranks, outer, inner, k).transpose(0, 1).reshape(outer * ranks * inner, k)
    return gathered, [gathered @ weight for weight in weights]


def _on_host(
    shard: torch.Tensor, weights: list[torch.Tensor], group: str, call: str, timeout_s: float
) -> Result | None:
    workspace = workspace_for(HostWorkspace, group, shard.device, shard.nbytes, 0, call, timeout_s)
    if workspace is None:
        return None
    with workspace.call(sign(call), timeout_s) as turn:
        slots = turn.slots(shard.shape, shard.dtype)
        slots[workspace.rank].copy_(shard)
        turn.exchange()
        gathered = torch.cat(slots, dim=1).flatten(0, 1)
    return gathered, [gathered @ weight for weight in weights]


def _in_triton(
    shard: torch.Tensor, weights: list[torch.Tensor], ranks: int, group: str, call: str, timeout_s: float
) -> Result | None:
    workspace = workspace_for(KernelWorkspace, group, shard.device, *gather.requirements(shard, ranks), call, timeout_s)
    if workspace is None:
        return None
    if all(weight.shape[1] for weight in weights):
        return workspace.run(gather.all_gather_matmul, sign(call), timeout_s, shard, weights)
    # An uneven split can leave this rank a weight with no columns, but its peers still need its rows.
    filler = [shard.new_zeros(shard.shape[2], 1)]
    gathered, _ = workspace.run(gather.all_gather_matmul, sign(call), timeout_s, shard, filler)
    return gathered, [gathered @ weight for weight in weights]


def _run(
    shard: torch.Tensor, weights: list[torch.Tensor], keep: bool, kernels: str, timeout_s: float, ranks: int, group: str
) -> list[torch.Tensor]:
    if shard.numel() == 0:
        return [empty.zero_() for empty in _fake(shard, weights, keep, kernels, timeout_s, ranks, group)]
    call = f"all_gather_matmul of {list(shard.shape)} {shard.dtype} in group {group!r}"
    result = None
    match choose(kernels, shard.device, ranks):
        case Algorithm.TRITON:
            result = _in_triton(shard, weights, ranks, group, call, timeout_s)
        case Algorithm.HOST:
            result = _on_host(shard, weights, group, call, timeout_s)
    gathered, products = result or reference(shard, weights, ranks, group)
    return [*products, gathered.contiguous()] if keep else products


def _fake(
    shard: torch.Tensor, weights: list[torch.Tensor], keep: bool, kernels: str, timeout_s: float, ranks: int, group: str
) -> list[torch.Tensor]:
    outer, inner, k = shard.shape
    widths = [weight.shape[1] for weight in weights] + [k] * keep
    return [shard.new_empty(outer * ranks * inner, width) for width in widths]


ALL_GATHER_MATMUL = define(
    f"all_gather_matmul(Tensor shard, Tensor[] weights, bool keep, {COMMON_ARGUMENTS}) -> Tensor[]", _run, _fake
)
