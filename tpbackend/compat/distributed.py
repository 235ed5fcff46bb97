"""Process groups, streams, plain collectives and symmetric memory."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # registers the operators' fake kernels
from torch._C._distributed_c10d import _resolve_process_group
from torch._ops import OpOverload

c10d: Any = torch.ops._c10d_functional
_rendezvous_so_far = 0


def functional_form(target: object) -> Any:
    """For a collective that writes to an argument, the one that returns a new tensor. None for any other target."""
    if not (isinstance(target, OpOverload) and target.namespace == "_c10d_functional" and target._schema.is_mutable):
        return None
    return getattr(c10d, target._opname.removesuffix("_out").removesuffix("_")).default


def resolve_group(name: str) -> dist.ProcessGroup:
    return _resolve_process_group(name)  # type: ignore[arg-type]


def why_custom(group: dist.ProcessGroup) -> str | None:
    """Why only the group itself can be trusted to reach its peers. None for one of torch.distributed's own."""
    if type(group) is not dist.ProcessGroup:
        return f"it is a {type(group).__name__}, whose collectives may do more than move data"
    if group not in dist.distributed_c10d._world.pg_map:
        return "torch.distributed did not make it, so it has no store through which its ranks could meet"
    return None


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def collectives_started(group: dist.ProcessGroup) -> int:
    """By c10d's count, or -1 for a backend that keeps none."""
    try:
        return group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    except RuntimeError:
        return -1


def current_stream_handle(device: torch.device) -> int:
    """Many times quicker than `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def all_gather(shard: torch.Tensor, ranks: int, group: str) -> torch.Tensor:
    return c10d.wait_tensor(c10d.all_gather_into_tensor(shard.contiguous(), ranks, group))


def reduce_scatter(
    whole: torch.Tensor, reduction: str, ranks: int, group: str, meanwhile: Callable[[], None] = lambda: None
) -> torch.Tensor:
    sent = whole.contiguous()  # which must outlive what `meanwhile` allocates
    result = c10d.reduce_scatter_tensor(sent, reduction, ranks, group)
    try:
        meanwhile()
    finally:
        result = c10d.wait_tensor(result)
    return result


def symmetric_empty(size: int, device: torch.device) -> torch.Tensor:
    """Bytes that peers can map. The public `empty` draws on a pool, which would keep every outgrown workspace."""
    from torch._C._distributed_c10d import _SymmetricMemory

    return _SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device)


def rendezvous_turn() -> int:
    """Ranks whose turns differ would never meet: before 2.16, torch counts for a process, not for a group."""
    return _rendezvous_so_far if torch.__version__ < "2.16" else 0


def symmetric_rendezvous(memory: torch.Tensor, group: dist.ProcessGroup) -> tuple[list[torch.Tensor], object]:
    """Each rank's `symmetric_empty` as this rank addresses it, and an object that keeps them mapped."""
    from torch.distributed import _symmetric_memory

    global _rendezvous_so_far
    _rendezvous_so_far += 1
    handle = _symmetric_memory.rendezvous(memory, group)
    return [handle.get_buffer(rank, memory.shape, torch.uint8) for rank in range(group.size())], (memory, handle)


def group_name(argument: object) -> str | None:
    """In newer torch, a collective's group may be a node that yields the group itself."""
    if isinstance(argument, str):
        return argument
    # A placeholder may bring another group on the next call. Only a constant of the graph has a fixed name.
    if isinstance(argument, torch.fx.Node) and argument.op == "get_attr":
        constant = operator.attrgetter(str(argument.target))(argument.graph.owning_module)
        return getattr(getattr(constant, "real_obj", constant), "group_name", None)
    return None
