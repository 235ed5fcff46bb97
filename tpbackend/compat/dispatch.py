"""Watch the operators that run, and the autograd nodes that they belong to."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from .distributed import resolve_group
from .tensors import tensors_in

# How the names of both families of collectives begin, but for their underscores. The first match counts.
_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast", "gather", "reduce", "scatter")
MODULE_ATTRIBUTES = tuple(vars(torch.nn.Module()))
_NAMESPACES = ("c10d", "_c10d_functional", "_dtensor")


class Watcher(TorchDispatchMode):
    """Hands each operator on plain tensors to `run`. Dynamo still compiles under it."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload) or func.namespace == "prim":
            return func(*args, **(kwargs or {}))
        if any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # a DTensor, say, will call operators on its parts
        return self._run(func, args, kwargs or {})


def _named(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((declared.name for declared in operator._schema.arguments), args, strict=False)) | kwargs


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The schemas of c10d's operators and of batch norm do not say what they write."""
    if operator.namespace == "c10d":
        return tensors_in(args)
    if not operator._schema.is_mutable and "norm" not in operator._opname:
        return []
    written = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
    values = _named(operator, args, kwargs)
    return tensors_in([values.get(name) for name in (*written, "running_mean", "running_var")])


class Communication(NamedTuple):
    kind: str
    group: dist.ProcessGroup
    tensors: list[torch.Tensor]  # the whole, as opposed to a shard


def as_communication(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Communication | None:
    if operator.namespace not in _NAMESPACES:
        return None
    name = operator._opname.removeprefix("shard_dim").replace("_", "")  # DTensor has a shard_dim_alltoall
    if (kind := next((kind for kind in _KINDS if name.startswith(kind.replace("_", ""))), None)) is None:
        return None
    values = _named(operator, args, kwargs)
    if operator.namespace == "c10d":
        group, whole = dist.ProcessGroup.unbox(values["process_group"]), args[int(kind.endswith("scatter"))]
    else:
        group, whole = values["group_name"], args[0] if kind.endswith("scatter") else result
    return Communication(kind, resolve_group(group) if isinstance(group, str) else group, tensors_in(whole))


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [plain for part in parts if isinstance(part, torch.Tensor) for plain in plain_parts(part)]


def memory_of(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share their memory. None for one that has no values."""
    real = not isinstance(tensor, FakeTensor) and not tensor.is_meta and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if real and tensor.layout is torch.strided else None


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it has values of its own, and is not a view that FSDP moves about."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and memory_of(tensor) is not None
    return plain and not getattr(tensor, "_fsdp_flattened", False)


def registries_of(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """Its dictionaries of buffers, hooks and children, and of parameters unless FSDP swaps those."""
    names = [name for name in MODULE_ATTRIBUTES if isinstance(vars(module).get(name), dict)]
    managed = vars(module).get("_is_fsdp_managed_module")
    return [vars(module)[name] for name in names if not (managed and name == "_parameters")]


def fake_mode_of(tensors: Sequence[torch.Tensor]) -> Any:
    parts = (part for tensor in tensors for part in plain_parts(tensor))
    return next((part.fake_mode for part in parts if isinstance(part, FakeTensor)), None)


def newest_autograd_node() -> int:
    """Its number. Autograd makes an operator's node before it runs the operator."""
    return torch._C._autograd._get_sequence_nr() - 1  # type: ignore[attr-defined]


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else number_of(node)


def number_of(node: Any) -> int:
    return node._sequence_nr()


@contextlib.contextmanager
def without_step_hooks(leaf: torch.Tensor) -> Iterator[None]:
    """Those that run once a gradient is complete, as an optimizer inside the backward does."""
    hooks = leaf._post_accumulate_grad_hooks or {}
    held = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(held)
