"""What each functional collective computes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

_REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
KINDS = ("all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce", "broadcast", "all_to_all_single")


class Sent(NamedTuple):
    """One rank's part in a collective on one tensor."""

    kind: str
    tensor: torch.Tensor
    settings: Mapping[str, Any]  # the operator's arguments, by name

    @property
    def reduction(self) -> str:
        return str(self.settings.get("reduce_op", "")).lower()

    def __str__(self) -> str:
        """All that the ranks must agree on."""
        shape = ["any"] if self.kind == "all_to_all_single" else self.tensor.shape  # `received` compares the parts
        how = f" from rank {self.settings['src']}" if self.kind == "broadcast" else f" ({self.reduction})"
        return f"{self.kind}{how.removesuffix(' ()')} of [{', '.join(map(str, shape))}] {self.tensor.dtype}"

    def result_shape(self, ranks: int) -> list[int]:
        rows, *rest = self.tensor.shape or [1]
        if self.settings.get("group_size", ranks) != ranks:
            raise ValueError(f"{self} is for {self.settings['group_size']} ranks, but its group has {ranks}")
        match self.kind:
            case "all_gather_into_tensor":
                return [rows * ranks, *rest]
            case "reduce_scatter_tensor" if rows % ranks:
                raise ValueError(f"{self} does not divide among {ranks} ranks")
            case "reduce_scatter_tensor":
                return [rows // ranks, *rest]
            case "all_to_all_single":
                return [sum(self.settings["output_split_sizes"]), *rest]
        return list(self.tensor.shape)


def _reduced(tensors: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"unknown reduction {reduction!r}; the simulator has {', '.join(_REDUCTIONS)}")
    wide = [x.double() if x.is_floating_point() else x for x in tensors]
    total = functools.reduce(_REDUCTIONS[reduction], wide)
    return (total / len(tensors) if reduction == "avg" else total).to(tensors[0].dtype)


def received(everyone: Sequence[Sent], rank: int) -> torch.Tensor:
    """What the group's `rank` gets."""
    ours, tensors = everyone[rank], [sent.tensor for sent in everyone]
    match ours.kind:
        case "all_gather_into_tensor":
            return torch.stack(tensors)
        case "reduce_scatter_tensor":
            return _reduced([x.tensor_split(len(everyone))[rank] for x in tensors], ours.reduction)
        case "all_reduce":
            return _reduced(tensors, ours.reduction)
        case "broadcast":
            return tensors[ours.settings["src"]]
    parts = [sent.tensor.split(list(sent.settings["input_split_sizes"]))[rank] for sent in everyone]
    expected = [rows * ours.tensor.shape[1:].numel() for rows in ours.settings["output_split_sizes"]]
    if (sizes := [part.numel() for part in parts]) != expected:
        raise ValueError(f"{ours} expects {expected} elements from the ranks, but they send {sizes}")
    return torch.cat([part.flatten() for part in parts])
