"""Process groups whose ranks all live in this process, and take turns at being the current one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group


class SimulatedGroup(dist.ProcessGroup):
    """Each run of `size` neighbouring ranks is a group, and all go by one name, as in the ranks' own processes."""

    simulated = True

    def __init__(self, world: "World", size: int, name: str) -> None:
        super().__init__(0, size)  # type: ignore[call-arg, arg-type]
        self.world, self._name = world, name

    def rank(self) -> int:
        self.world.rank_was_read = True
        return self.world.rank % self.size()

    def members(self, rank: int) -> range:
        first = rank - rank % self.size()
        return range(first, first + self.size())

    @property
    def group_name(self) -> Any:
        return self._name

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("simulated ranks cannot make torch.distributed's own calls; use the functional collectives")

    allgather = allreduce = alltoall_base = barrier = broadcast = reduce_scatter = send = recv = _refuse
    _allgather_base = _reduce_scatter_base = all_gather_single = reduce_scatter_single = all_to_all_single = _refuse

    def getBackendName(self) -> str:
        return "simulated"


class World:
    def __init__(self, size: int) -> None:
        self.size, self.rank, self.rank_was_read = size, 0, False
        self.everyone = SimulatedGroup(self, size, "simulated")
        self.pairs = SimulatedGroup(self, 2, "simulated_pairs")
        self.groups = {group.group_name: group for group in (self.everyone, self.pairs)}

    def become(self, rank: int) -> None:
        self.rank = rank
        for group in self.groups.values():
            members = group.members(rank)
            dist.distributed_c10d._world.pg_group_ranks[group] = {member: i for i, member in enumerate(members)}


@contextlib.contextmanager
def simulated_world(size: int) -> Iterator[World]:
    """Meanwhile, it is torch.distributed's default group. Any other comes back afterwards."""
    state: Any = dist.distributed_c10d._world
    world, previous = World(size), state.default_pg
    state.default_pg = world.everyone
    for name, group in world.groups.items():
        _register_process_group(name, group)
        state.pg_map[group], state.pg_names[group], state.pg_to_tag[group] = ("simulated", dist.HashStore()), name, name
    world.become(0)
    try:
        yield world
    finally:
        state.default_pg = previous
        for name, group in world.groups.items():
            _unregister_process_group(name)
            for table in (state.pg_map, state.pg_names, state.pg_to_tag, state.pg_group_ranks):
                del table[group]
