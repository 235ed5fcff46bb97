"""Put back what a dry run of a model changes."""

import contextlib
import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import nn

from ..compat import dispatch
from ..compat.other_backend import is_compiled
from ..compat.tensors import tensors_in


def _is_pytorchs(value: object) -> bool:
    package = type(value).__module__.partition(".")[0]
    return package == "torch" or (package in sys.stdlib_module_names and package != "types")


def _is_plain(value: object) -> bool:
    """An object of the user's or of a library's, with attributes."""
    special = isinstance(value, torch.Tensor | type) or inspect.ismodule(value) or _is_pytorchs(value)
    return not special and hasattr(value, "__dict__")


def _is_wrapper(module: nn.Module) -> bool:
    """Such as DDP, whose attributes must stay in step with state that cannot be put back."""
    return _is_pytorchs(module) and not type(module).__module__.startswith("torch.nn.modules")


def _called_on(function: Any) -> Iterator[Any]:
    """The modules, tensors and functions that a function names."""
    if isinstance(function, functools.partial):
        values = [function.func, *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        values = [function.__self__, function.__func__]
    else:
        values = [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                values.append(cell.cell_contents)
    for value in values:
        for each in value if isinstance(value, list | tuple) else [value]:
            near = inspect.isfunction(each) and each.__module__ == getattr(function, "__module__", each.__module__)
            if near or inspect.ismethod(each) or isinstance(each, nn.Module | torch.Tensor) or is_compiled(each):
                yield each
            elif _is_plain(each):  # such as a trainer
                yield from (held for held in vars(each).values() if isinstance(held, nn.Module) or is_compiled(held))


def _members(value: Any, *, objects: bool) -> Iterable[Any]:
    if isinstance(value, nn.Module):
        own = [each for name, each in vars(value).items() if name not in dispatch.MODULE_ATTRIBUTES]
        held = [] if _is_wrapper(value) else [each for each in own if not callable(each) or isinstance(each, nn.Module)]
        return [*value.children(), *value.parameters(recurse=False), *dispatch.registries_of(value), *held]
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | deque):
        return value
    if inspect.isfunction(value) or inspect.ismethod(value) or isinstance(value, functools.partial):
        return _called_on(value)
    return [vars(value)] if objects and _is_plain(value) else []


def reached(root: Any, *, objects: bool) -> list[Any]:
    """What `root` holds, through modules, containers and functions, and with `objects` through attributes."""
    found, pending = {id(root): root}, deque([root])
    while pending:
        for member in _members(pending.popleft(), objects=objects):
            if id(member) not in found:
                found[id(member)] = member
                pending.append(member)
    return list(found.values())


def _refill(container: Any, contents: list[Any]) -> None:
    """Only if it has changed, since Dynamo's guards notice a write to a dictionary."""
    now = _contents(container)
    if len(now) != len(contents) or any(ours is not theirs for ours, theirs in zip(now, contents, strict=True)):
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(contents[::2], contents[1::2], strict=True):
                container[key] = value
        else:
            container.extend(contents)


def _contents(container: Any) -> list[Any]:
    return [each for pair in container.items() for each in pair] if isinstance(container, dict) else list(container)


class Undo(contextlib.ExitStack):
    """Memory is copied to the host just before its first write, so weights that are only read cost nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._safe: set[int | None] = {None}  # memory that is new, or has been copied
        self._leaves: set[int] = set()

    def keep_values(self, values: Sequence[Any]) -> None:
        for value in values:
            if isinstance(value, torch.Tensor):
                self.keep_gradient(value)
                if dispatch.is_ordinary(value):
                    self.callback(_point_back, value, value.data)
            elif isinstance(value, nn.Module) and not _is_wrapper(value):
                self.callback(_refill, vars(value), _contents(vars(value)))
            elif isinstance(value, dict | list | deque):
                self.callback(_refill, value, _contents(value))

    def keep_random_state(self, tensors: Sequence[torch.Tensor]) -> None:
        devices = {tensor.device.index for tensor in tensors if tensor.is_cuda}
        gpus = sorted({*devices, torch.cuda.current_device()}) if torch.cuda.is_initialized() else []
        self.enter_context(torch.random.fork_rng(gpus))
        self.callback(random.setstate, random.getstate())
        self.callback(numpy.random.set_state, numpy.random.get_state())

    def keep_memory(self, tensor: torch.Tensor) -> None:
        for part in dispatch.plain_parts(tensor):
            if (memory := dispatch.memory_of(part)) not in self._safe:
                self._safe.add(memory)
                storage = part.untyped_storage()
                self.callback(_restore, storage, torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage))

    def keep_gradient(self, tensor: torch.Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._leaves:
            self._leaves.add(id(tensor))
            self.callback(setattr, tensor, "grad", tensor.grad)
            self.enter_context(dispatch.without_step_hooks(tensor))
            tensor.grad = None

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = tensors_in((args, kwargs))
        for tensor in given:
            self.keep_gradient(tensor)
        for tensor in dispatch.written_by(operator, args, kwargs):
            self.keep_memory(tensor)
        for generator in (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)):
            self.callback(generator.set_state, generator.get_state())
        result = operator(*args, **kwargs)
        self._safe |= set(map(dispatch.memory_of, tensors_in(result))) - set(map(dispatch.memory_of, given))
        return result


def _point_back(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """After an assignment to `.data`, or a change of shape in place."""
    now, before = ((dispatch.memory_of(each), each.shape, each.stride()) for each in (tensor, data))
    if now != before:
        tensor.data = data


def _restore(storage: torch.UntypedStorage, copy: torch.UntypedStorage) -> None:
    if storage.nbytes() == copy.nbytes():  # FSDP frees its gathered weights by resizing them
        storage.copy_(copy)
