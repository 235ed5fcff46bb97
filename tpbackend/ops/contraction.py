"""The forms of `all_gather_matmul` that contract over the gathered rows, on the Triton kernels."""

from itertools import takewhile

import torch

from ..runtime.faults import sign
from ..runtime.groups import workspace_for
from ..runtime.workspace import KernelWorkspace
from ..triton_kernels import gather
from ..triton_kernels.contraction import all_gather_contract
from ..triton_kernels.operands import MAX_OPERANDS


def in_triton(
    shard: torch.Tensor, weights: list[torch.Tensor], form: str, ranks: int, group: str, call: str, timeout_s: float
) -> tuple[torch.Tensor, list[torch.Tensor]] | None:
    """The gathered matrix and the first products, or None if the group has no workspace."""
    workspace = workspace_for(KernelWorkspace, group, shard.device, *gather.requirements(shard, ranks), call, timeout_s)
    if workspace is None:
        return None
    weight_first = form == "W @ G"
    taken = [weight.T if weight_first else weight for weight in takewhile(torch.numel, weights[:MAX_OPERANDS])]
    # An uneven split can leave this rank an empty weight, but its peers still need its rows.
    operands = taken or [shard.new_zeros(shard.shape[0] * ranks * shard.shape[1], 1)]
    gathered, products = workspace.run(all_gather_contract, sign(call), timeout_s, shard, operands, weight_first)
    return gathered, products[: len(taken)]
