"""The forms of `all_gather_matmul` that contract over the gathered rows, on the Triton kernels."""

import torch


def in_triton(
    shard: torch.Tensor, weights: list[torch.Tensor], form: str, ranks: int, group: str, call: str, timeout_s: float
) -> tuple[torch.Tensor, list[torch.Tensor]] | None:
    """The gathered matrix and the first products, or None if the group has no workspace."""
    raise NotImplementedError("no kernel contracts over the gathered rows")
