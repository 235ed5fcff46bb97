"""Process groups and plain collectives."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # registers the operators' fake kernels
from torch._C._distributed_c10d import _resolve_process_group
from torch._ops import OpOverload

c10d: Any = torch.ops._c10d_functional
DTENSOR_ALL_TO_ALL: Any = torch.ops._dtensor.shard_dim_alltoall.default
_asked_for: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()  # names of Python's groups
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def functional_form(target: object) -> Any:
    """For a collective that writes to an argument, the one that returns a new tensor. None for any other target."""
    if not (isinstance(target, OpOverload) and target.namespace == "_c10d_functional" and target._schema.is_mutable):
        return None
    return getattr(c10d, target._opname.removesuffix("_out").removesuffix("_")).default


def resolve_group(name: str) -> dist.ProcessGroup:
    group = _resolve_process_group(name)  # type: ignore[arg-type]
    if type(group) is not dist.ProcessGroup:
        _asked_for[group] = name
    return group


def find_group(name: str | None) -> dist.ProcessGroup | None:
    """None if it is gone, or is made later."""
    try:
        return resolve_group(name) if name else None
    except (RuntimeError, ValueError):
        return None


def name_of(group: dist.ProcessGroup) -> str:
    """A subclass in Python need not know its own, and torch.distributed need not have made it."""
    return str(dist.distributed_c10d._world.pg_names.get(group) or _asked_for.get(group) or group.group_name)


def all_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map) if dist.is_initialized() else []


def why_custom(group: dist.ProcessGroup) -> str | None:
    """Why only the group itself can be trusted to reach its peers. None for one of torch.distributed's own."""
    if type(group) is not dist.ProcessGroup:
        return f"it is a {type(group).__name__}, whose collectives may do more than move data"
    if group not in dist.distributed_c10d._world.pg_map:
        return "torch.distributed did not make it, so it has no store through which its ranks could meet"
    return None


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


class Backend(NamedTuple):
    started: Callable[[], int]  # how many collectives. gloo counts sends and receives too.
    timeout_s: Callable[[], float]
    is_nccl: bool


def default_timeout_s() -> float:
    return dist.default_pg_timeout.total_seconds()


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Backend | None:
    """None for one that keeps no count."""
    try:
        backend: Any = group._get_backend(device)
        backend._get_sequence_number_for_group()
    except RuntimeError:
        return None

    def timeout_s() -> float:
        return backend.options._timeout.total_seconds() if hasattr(backend, "options") else default_timeout_s()

    return Backend(backend._get_sequence_number_for_group, timeout_s, backend.name() == "nccl")


class _RankMap(dict[int, int]):
    """Unlike a dict, it can be finalised."""


def when_destroyed(group: dist.ProcessGroup, callback: Callable[..., None], *arguments: object) -> None:
    """Compiled code may keep the group itself alive, but `destroy_process_group` drops its entries in c10d's tables."""
    maps = dist.distributed_c10d._world.pg_group_ranks
    if group in maps:
        maps[group] = _RankMap(maps[group])
        weakref.finalize(maps[group], callback, *arguments).atexit = False


_INTERCEPTED = {
    **dict.fromkeys(("all_gather_into_tensor", "all_gather_into_tensor_out"), "all_gather"),
    **dict.fromkeys(("reduce_scatter_tensor", "reduce_scatter_tensor_out"), "reduce_scatter"),
    **dict.fromkeys(("all_reduce", "all_reduce_"), "all_reduce"),
    "all_to_all_single": "all_to_all",
}
# From the kind of collective, its group, its input and its reduction, its result. None lets the collective itself run.
Interceptor = Callable[[str, Any, torch.Tensor, str], torch.Tensor | None]


def intercept_collectives(device_type: str, interceptor: Interceptor) -> object:
    """The functional gathers, scatters, all-reduces and all-to-alls, DTensor's too, as long as the result lives."""
    library, dtensors = (torch.library.Library(name, "IMPL") for name in ("_c10d_functional", "_dtensor"))
    for name, kind in _INTERCEPTED.items():
        library.impl(name, _intercepted(getattr(c10d, name).default, kind, interceptor), device_type.upper())
    dtensors.impl("shard_dim_alltoall", _intercepted_for_dtensor(interceptor), device_type.upper())
    return library, dtensors


def group_of(argument: Any) -> Any:
    """From a collective's argument at run time."""
    return resolve_group(argument) if isinstance(argument, str) else getattr(argument, "real_obj", argument)


def _run_unseen(target: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    # The public `get_kernel` would keep the interpreter's lock, for which gloo's threads may be waiting.
    return target._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def _intercepted(target: Any, kind: str, interceptor: Interceptor) -> Callable[..., torch.Tensor]:
    names = [each.name for each in target._schema.arguments]
    group_at, in_place = names.index("group_name") - 1, target._opname.endswith("_")

    def kernel(source: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        group, called, how = group_of(args[group_at]), kind, args[0].lower() if isinstance(args[0], str) else ""
        if kind == "all_to_all" and not _is_even(source, *args[:2], ranks=group.size()):
            # It may send as many bytes as a fused call does, and must not be taken for one.
            called, how = "uneven all_to_all", f"sending {args[1]} rows and receiving {args[0]}"
        if (result := interceptor(called, group, source, how)) is None:
            return _run_unseen(target, source, *args, **kwargs)
        result, out = result.reshape(-1).view(source.dtype), source if in_place else kwargs.get("out")
        if out is not None:
            return out.copy_(result.view(out.shape))
        return result.view(source.shape if kind == "all_reduce" else (-1, *source.shape[1:])).detach()

    return kernel


def _is_even(source: torch.Tensor, *splits: list[int], ranks: int) -> bool:
    rows = source.shape[:1].numel()
    return rows % ranks == 0 and all(list(each) == [rows // ranks] * ranks for each in splits)


def _intercepted_for_dtensor(interceptor: Interceptor) -> Callable[..., torch.Tensor]:
    def kernel(source: torch.Tensor, gather_dim: int, shard_dim: int, name: Any) -> torch.Tensor:
        group, result = group_of(name), None
        if source.shape[shard_dim] % group.size() == 0:
            sent = chunks_along(source, shard_dim, group.size())
            result = interceptor("all_to_all", group, sent, "")
        if result is None:
            return _run_unseen(DTENSOR_ALL_TO_ALL, source, gather_dim, shard_dim, name)
        return joined_along(result.reshape(-1).view(source.dtype).view(sent.shape), gather_dim).detach()

    return kernel


def chunks_along(tensor: torch.Tensor, dim: int, ranks: int) -> torch.Tensor:
    """What DTensor's all-to-all sends when it shards `dim`: a view, with the rank as its first axis."""
    return tensor.unflatten(dim, (ranks, tensor.shape[dim] // ranks)).movedim(dim, 0)


def joined_along(chunks: torch.Tensor, dim: int) -> torch.Tensor:
    """What it returns when it gathers `dim`, from the chunks that have arrived."""
    return chunks.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def all_gather(shard: torch.Tensor, ranks: int, group: str) -> torch.Tensor:
    if shard.dtype in _FLOAT8:  # which gloo gathers only as bytes
        return all_gather(shard.view(torch.uint8), ranks, group).view(shard.dtype)
    return c10d.wait_tensor.default(c10d.all_gather_into_tensor.default(shard.contiguous(), ranks, group))


def all_to_all(
    sent: torch.Tensor, ranks: int, group: str, splits: tuple[list[int], list[int]] | None = None
) -> torch.Tensor:
    """`splits` are how many rows come from each rank, and how many go to each. By default all are equal."""
    if sent.dtype in _FLOAT8:
        return all_to_all(sent.view(torch.uint8), ranks, group, splits).view(sent.dtype)
    received, given = splits or ([len(sent) // ranks] * ranks,) * 2
    return c10d.wait_tensor.default(c10d.all_to_all_single.default(sent.contiguous(), received, given, group))


def all_reduce_(total: torch.Tensor, reduction: str, group: str) -> torch.Tensor:
    return c10d.wait_tensor.default(c10d.all_reduce_.default(total, reduction, group))


def reduce_scatter(
    whole: torch.Tensor, reduction: str, ranks: int, group: str, meanwhile: Callable[[], None] = lambda: None
) -> torch.Tensor:
    sent = whole.contiguous()  # which must outlive what `meanwhile` allocates
    result = c10d.reduce_scatter_tensor.default(sent, reduction, ranks, group)
    try:
        meanwhile()
    finally:
        result = c10d.wait_tensor.default(result)
    return result


def group_name(argument: object) -> str | None:
    """In newer torch, a collective's group may be a node that yields the group itself."""
    if isinstance(argument, str):
        return argument
    # A placeholder may bring another group on the next call. Only a constant of the graph has a fixed name.
    if isinstance(argument, torch.fx.Node) and argument.op == "get_attr":
        constant = operator.attrgetter(str(argument.target))(argument.graph.owning_module)
        return getattr(getattr(constant, "real_obj", constant), "group_name", None)
    return None


def is_dtensors_all_to_all(node: torch.fx.Node) -> bool:
    return node.target is DTENSOR_ALL_TO_ALL
