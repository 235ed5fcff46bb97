"""The collectives of drawn programs. They run on simulated and real ranks, eagerly and under `torch.compile`.

`group` is the default group unless it is given. With `wait=False`, a result has no gradient and must go to `wait`.
"""

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..compat.distributed import c10d, chunks_along, joined_along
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

_BACKWARD = {"gather": "scatter", "scatter": "gather", "reduce": "reduce", "shared": "reduce"}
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


def _check_even(x: torch.Tensor, dim: int, ranks: int) -> None:
    if x.shape[dim] % ranks:
        raise ValueError(f"dimension {dim} of {list(x.shape)} does not divide among {ranks} ranks")


class _Collective(NamedTuple):
    kind: str  # a key of `_BACKWARD`
    dim: int
    reduction: str
    ranks: int
    group: str

    def start(self, x: torch.Tensor) -> torch.Tensor:
        if self.kind == "gather":
            return c10d.all_gather_into_tensor(x.contiguous(), self.ranks, self.group)
        if self.kind == "reduce":
            return c10d.all_reduce(x.contiguous(), self.reduction, self.group)
        _check_even(x, self.dim, self.ranks)
        dealt = x if self.dim == 0 else torch.cat(x.chunk(self.ranks, self.dim))
        return c10d.reduce_scatter_tensor(dealt.contiguous(), self.reduction, self.ranks, self.group)

    def run(self, x: torch.Tensor) -> torch.Tensor:
        result = x.clone() if self.kind == "shared" else wait(self.start(x))
        return torch.cat(result.chunk(self.ranks), self.dim) if self.kind == "gather" and self.dim != 0 else result

    def backward(self, gradient: torch.Tensor) -> torch.Tensor:
        if self.reduction not in ("sum", "avg"):
            raise ValueError(f"a reduction with {self.reduction!r} has no gradient")
        share = gradient / self.ranks if (self.kind, self.reduction) == ("scatter", "avg") else gradient
        return self._replace(kind=_BACKWARD[self.kind]).run(share)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, collective: "_Collective | _AllToAll") -> torch.Tensor:
        context.collective = collective
        return collective.run(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return context.collective.backward(gradient), None


def _call(kind: str, x: torch.Tensor, dim: int, reduction: str, group: Group, wait: bool) -> torch.Tensor:
    collective = _Collective(kind, dim, reduction, dist.get_world_size(group), _resolved(group).group_name)
    return _Differentiable.apply(x, collective) if wait else collective.start(x.detach())


def gather(x: torch.Tensor, dim: int = 0, *, group: Group = None, wait: bool = True) -> torch.Tensor:
    """Join the ranks' tensors along `dim`."""
    if dim != 0 and not wait:
        raise ValueError(f"a gather on dimension {dim} moves its result, and so must wait for it")
    return _call("gather", x, dim, "sum", group, wait)


def scatter(
    x: torch.Tensor, dim: int = 0, reduction: str = "sum", *, group: Group = None, wait: bool = True
) -> torch.Tensor:
    """Reduce over the ranks, and keep this rank's part of `dim`."""
    return _call("scatter", x, dim, reduction, group, wait)


def reduce(x: torch.Tensor, reduction: str = "sum", *, group: Group = None, wait: bool = True) -> torch.Tensor:
    """An all-reduce."""
    return _call("reduce", x, 0, reduction, group, wait)


def shared(x: torch.Tensor, *, group: Group = None) -> torch.Tensor:
    """A copy whose gradient is summed over the ranks, as at the input of a column-parallel layer."""
    return _call("shared", x, 0, "sum", group, wait=True)


def reduce_together(xs: list[torch.Tensor], reduction: str = "sum", *, group: Group = None) -> list[torch.Tensor]:
    """A coalesced all-reduce. It has no gradient."""
    started = c10d.all_reduce_coalesced([x.detach().contiguous() for x in xs], reduction, _resolved(group).group_name)
    return [wait(x) for x in started]


def broadcast(x: torch.Tensor, source: int = 0, *, group: Group = None) -> torch.Tensor:
    """The tensor of the group's rank `source`. It has no gradient."""
    return wait(c10d.broadcast(x.detach().contiguous(), source, _resolved(group).group_name))


class _AllToAll(NamedTuple):
    split_dim: int
    join_dim: int
    ranks: int
    group: str

    def run(self, x: torch.Tensor) -> torch.Tensor:
        _check_even(x, self.split_dim, self.ranks)
        sent, ones = chunks_along(x, self.split_dim, self.ranks).contiguous(), [1] * self.ranks
        return joined_along(wait(c10d.all_to_all_single(sent, ones, ones, self.group)), self.join_dim)

    def backward(self, gradient: torch.Tensor) -> torch.Tensor:
        return self._replace(split_dim=self.join_dim, join_dim=self.split_dim).run(gradient)


def all_to_all(x: torch.Tensor, split_dim: int = 0, join_dim: int = 0, *, group: Group = None) -> torch.Tensor:
    """Send each rank an equal part of `split_dim`, and join the parts that arrive along `join_dim`."""
    dims = range(x.ndim)
    collective = _AllToAll(dims[split_dim], dims[join_dim], dist.get_world_size(group), _resolved(group).group_name)
    # What an autograd function returns must not be a view, if the program is to write to it.
    return _Differentiable.apply(x, collective).clone()


def own(x: torch.Tensor, dim: int = 0, *, group: Group = None) -> torch.Tensor:
    """This rank's part of `dim`, as a view. The ranks' graphs then differ."""
    return x.chunk(dist.get_world_size(group), dim)[dist.get_rank(group)]
