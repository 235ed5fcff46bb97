"""The collectives of drawn programs. They run on simulated and real ranks, eagerly and under `torch.compile`.

`group` is the default group unless it is given. With `wait=False`, a result has no gradient and must go to `wait`.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from ..compat.distributed import c10d
from ..compat.simulated_groups import SimulatedGroup

__all__ = [
    "all_to_all",
    "broadcast",
    "gather",
    "own",
    "pairs",
    "reduce",
    "reduce_together",
    "scatter",
    "shared",
    "wait",
]

Group = dist.ProcessGroup | None

_pairs: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def _resolved(group: Group) -> Any:
    return dist.group.WORLD if group is None else group


def pairs() -> dist.ProcessGroup:
    """The group of this rank and its neighbour: 0 and 1, 2 and 3. On real ranks, all must make the first call."""
    world = _resolved(None)
    if world.size() % 2:
        raise ValueError(f"{world.size()} ranks cannot form pairs")
    if isinstance(world, SimulatedGroup):
        return world.world.pairs
    if world not in _pairs:
        _pairs[world] = dist.new_subgroups(2)[0]
    return _pairs[world]


def wait(x: torch.Tensor) -> torch.Tensor:
    return c10d.wait_tensor(x)


def _gather(x: torch.Tensor, dim: int, ranks: int, name: str) -> torch.Tensor:
    whole = wait(c10d.all_gather_into_tensor(x.contiguous(), ranks, name))
    return whole if dim == 0 else torch.cat(whole.chunk(ranks), dim)


def _start_scatter(x: torch.Tensor, dim: int, reduction: str, ranks: int, name: str) -> torch.Tensor:
    if x.shape[dim] % ranks:
        raise ValueError(f"dimension {dim} of {list(x.shape)} does not divide among {ranks} ranks")
    dealt = x if dim == 0 else torch.cat(x.chunk(ranks, dim))
    return c10d.reduce_scatter_tensor(dealt.contiguous(), reduction, ranks, name)


def _reduce(x: torch.Tensor, reduction: str, name: str) -> torch.Tensor:
    return wait(c10d.all_reduce(x.contiguous(), reduction, name))


def _linear(reduction: str) -> str:
    if reduction not in ("sum", "avg"):
        raise ValueError(f"a reduction with {reduction!r} has no gradient")
    return reduction


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, dim: int, ranks: int, name: str) -> torch.Tensor:
        context.settings = (dim, "sum", ranks, name)
        return _gather(x, dim, ranks, name)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return wait(_start_scatter(gradient, *context.settings)), None, None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, dim: int, reduction: str, ranks: int, name: str) -> torch.Tensor:
        context.settings = (dim, reduction, ranks, name)
        return wait(_start_scatter(x, dim, reduction, ranks, name))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        dim, reduction, ranks, name = context.settings
        share = gradient / ranks if _linear(reduction) == "avg" else gradient
        return _gather(share, dim, ranks, name), None, None, None, None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, reduction: str, name: str) -> torch.Tensor:
        context.settings = (reduction, name)
        return _reduce(x, reduction, name)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        reduction, name = context.settings
        return _reduce(gradient, _linear(reduction), name), None, None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, name: str) -> torch.Tensor:
        context.group = name
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return _reduce(gradient, "sum", context.group), None


def gather(x: torch.Tensor, dim: int = 0, *, group: Group = None, wait: bool = True) -> torch.Tensor:
    """Join the ranks' tensors along `dim`."""
    ranks, name = dist.get_world_size(group), _resolved(group).group_name
    if wait:
        return _Gather.apply(x, dim, ranks, name)
    if dim != 0:
        raise ValueError(f"a gather on dimension {dim} moves its result, and so must wait for it")
    return c10d.all_gather_into_tensor(x.detach().contiguous(), ranks, name)


def scatter(
    x: torch.Tensor, dim: int = 0, reduction: str = "sum", *, group: Group = None, wait: bool = True
) -> torch.Tensor:
    """Reduce over the ranks, and keep this rank's part of `dim`."""
    settings = (dim, reduction, dist.get_world_size(group), _resolved(group).group_name)
    return _Scatter.apply(x, *settings) if wait else _start_scatter(x.detach(), *settings)


def reduce(x: torch.Tensor, reduction: str = "sum", *, group: Group = None, wait: bool = True) -> torch.Tensor:
    """An all-reduce."""
    name = _resolved(group).group_name
    return _Reduce.apply(x, reduction, name) if wait else c10d.all_reduce(x.detach().contiguous(), reduction, name)


def shared(x: torch.Tensor, *, group: Group = None) -> torch.Tensor:
    """A copy whose gradient is summed over the ranks, as at the input of a column-parallel layer."""
    return _Shared.apply(x, _resolved(group).group_name)


def reduce_together(xs: list[torch.Tensor], reduction: str = "sum", *, group: Group = None) -> list[torch.Tensor]:
    """A coalesced all-reduce. It has no gradient."""
    started = c10d.all_reduce_coalesced([x.detach().contiguous() for x in xs], reduction, _resolved(group).group_name)
    return [wait(x) for x in started]


def broadcast(x: torch.Tensor, source: int = 0, *, group: Group = None) -> torch.Tensor:
    """The tensor of the group's rank `source`. It has no gradient."""
    return wait(c10d.broadcast(x.detach().contiguous(), source, _resolved(group).group_name))


def all_to_all(x: torch.Tensor, *, group: Group = None) -> torch.Tensor:
    """Send each rank an equal part of the first dimension. It has no gradient."""
    ranks = dist.get_world_size(group)
    parts = [x.shape[0] // ranks] * ranks
    return wait(c10d.all_to_all_single(x.detach().contiguous(), parts, parts, _resolved(group).group_name))


def own(x: torch.Tensor, dim: int = 0, *, group: Group = None) -> torch.Tensor:
    """This rank's part of `dim`, as a view. The ranks' graphs then differ."""
    return x.chunk(dist.get_world_size(group), dim)[dist.get_rank(group)]
