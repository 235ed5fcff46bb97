"""Find the functional collectives of a graph."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import fx

from ..compat.distributed import c10d, find_group, group_name, why_custom
from ..compat.fx import argument
from .sizes import Size, size_of

WAIT = c10d.wait_tensor.default
WAIT_MANY = c10d.wait_tensors.default if hasattr(c10d, "wait_tensors") else None
TAKES_PLACE_OF = "tpbackend_takes_place_of"  # a key in a node's meta


class Kind(Enum):
    ALL_GATHER = "all_gather_into_tensor"
    ALL_GATHER_COALESCED = "all_gather_into_tensor_coalesced"
    REDUCE_SCATTER = "reduce_scatter_tensor"
    REDUCE_SCATTER_COALESCED = "reduce_scatter_tensor_coalesced"
    ALL_REDUCE = "all_reduce"
    ALL_REDUCE_COALESCED = "all_reduce_coalesced"
    ALL_TO_ALL = "all_to_all_single"
    BROADCAST = "broadcast"
    GATHER = "gather"
    REDUCE = "reduce"
    SCATTER = "scatter"

    @property
    def operator(self) -> Any:
        """The functional collective of this kind."""
        return getattr(c10d, self.value).default


# Each kind's functional operator, and its forms that write to an argument, where this PyTorch has them.
_KINDS: dict[Any, Kind] = {
    getattr(c10d, kind.value + suffix).default: kind
    for kind in Kind
    for suffix in ("", "_", "_out")
    if hasattr(c10d, kind.value + suffix)
}


@dataclass(frozen=True)
class Collective:
    node: fx.Node
    kind: Kind

    @property
    def name(self) -> str:
        """The node's name or, if a pass added the node, the name of the collective that it replaces."""
        return self.node.meta.get(TAKES_PLACE_OF, self.node.name)

    @property
    def inputs(self) -> list[fx.Node]:
        return argument(self.node, "inputs") or [argument(self.node, "input")]

    @property
    def group(self) -> str | None:
        """The process group's name, unless it is known only at run time."""
        return group_name(argument(self.node, "group_name"))

    @property
    def has_custom_group(self) -> bool:
        """Whether the group is known to be custom, such as a `ProcessGroup` subclass written in Python."""
        group = find_group(self.group)
        return group is not None and not getattr(group, "simulated", False) and why_custom(group) is not None

    @property
    def ranks(self) -> int | None:
        """The group's size, for the kinds that state it."""
        return len(self.splits[0]) if self.kind is Kind.ALL_TO_ALL else argument(self.node, "group_size")

    @property
    def splits(self) -> tuple[list[Size], list[Size]]:
        """How many rows an all-to-all receives from each rank, and how many it sends to each."""
        received, sent = (argument(self.node, f"{side}_split_sizes") or () for side in ("output", "input"))
        return [*map(size_of, received)], [*map(size_of, sent)]

    @property
    def is_even(self) -> bool:
        """Whether it is an all-to-all whose splits are all equal."""
        received, sent = self.splits
        return received == sent and len(set(sent)) == 1

    @property
    def reduction(self) -> str | None:
        reduction = argument(self.node, "reduce_op")
        return reduction.lower() if isinstance(reduction, str) else None

    @property
    def configured(self) -> bool:
        """Whether it carries settings for its backend, which a rewrite would lose."""
        return argument(self.node, "config") is not None


def as_collective(node: fx.Node) -> Collective | None:
    return Collective(node, _KINDS[node.target]) if node.op == "call_function" and node.target in _KINDS else None


def collectives(graph: fx.Graph, *kinds: Kind) -> list[Collective]:
    """The collectives of these kinds, or of all kinds, in graph order."""
    found = (as_collective(node) for node in graph.nodes)
    return [collective for collective in found if collective and (not kinds or collective.kind in kinds)]
