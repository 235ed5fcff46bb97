"""The one dispatcher: a call takes the path of its plan if the peers agree, and else the program's own collectives."""

import functools
import typing
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import fx

from ..compat.distributed import intercept_collectives, resolve_group
from ..compat.lowering import lower_as_collective
from ..compat.tensors import as_kernel, block_scaled_mm, scaled_mm
from ..cost.rates import Path
from ..runtime import journal
from ..runtime.faults import UnavailableError
from ..runtime.groups import GroupState, existing_state, state_of
from ..runtime.kernel_workspace import KernelWorkspace
from ..runtime.messages import describe_collective
from ..triton_kernels.device.state import Need
from ..triton_kernels.launch import products
from . import replay
from .declaration import FusedOp, Results, Settings
from .plans import Plan, plan
from .transfer import ON_CPU, Transfer

products.scaled_mm, products.block_scaled_mm = scaled_mm, block_scaled_mm

_MOST_PLANS = 4096  # of a group
_SCALARS = {torch.Tensor: "Tensor", torch.dtype: "ScalarType", bool: "bool", int: "SymInt", float: "float", str: "str"}
_LISTS = {Sequence[torch.Tensor]: "Tensor[]", Sequence[torch.Tensor | None]: "Tensor?[]", Sequence[int]: "SymInt[]"}
_TYPES = _SCALARS | _LISTS | {torch.Tensor | None: "Tensor?"}
_CONSTANTS = {Settings, torch.dtype, bool, int, str, tuple, type(None)}  # quicker to rule out than with `isinstance`

Described = tuple[tuple[Any, ...], list[torch.Tensor]]  # all of a call but its tensors' memory, and those tensors

_library = torch.library.Library("tpbackend", "DEF")
_declared: dict[str, type[FusedOp]] = {}


def _schema(kind: type[FusedOp]) -> str:
    hints = typing.get_type_hints(kind)
    types = {each.name: hints[each.name] for each in fields(kind)[1:]}
    if odd := [name for name, each in types.items() if each not in _TYPES]:
        raise TypeError(f"operand {odd[0]!r} of {kind.__name__} must have one of the types {list(_TYPES)}")
    operands = "".join(f"{_TYPES[each]} {name}, " for name, each in types.items())
    return f"{kind.name}({operands}str settings, str group) -> Tensor[]"


def register(kind: type[FusedOp]) -> Any:
    """Define the PyTorch operator of a declaration. A module that is imported again replaces its own."""
    old = _declared.get(name := kind.name)
    if old and old is not kind and (old.__module__, _schema(old)) != (kind.__module__, _schema(kind)):
        raise ValueError(f"{old} and {kind} both declare the operator {name!r}; rename one")
    _declared[name] = kind
    if old:
        return getattr(torch.ops.tpbackend, name).default

    def run(*arguments: Any) -> Results:
        # An all-reduce does not state its group's size, so Inductor's cache may have this call from a group of another.
        group = resolve_group(arguments[-1])
        return dispatch(_declared[name](Settings.parse(*arguments[-2:], group.size()), *arguments[:-2]), group)

    _library.define(_schema(kind), tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, as_kernel(run), "CompositeExplicitAutograd")
    operator = getattr(torch.ops.tpbackend, name).default
    torch.library.register_fake(f"tpbackend::{name}", lambda *each: instance(operator, each).fake(), lib=_library)
    fx.node.has_side_effect(operator)  # peers wait for the call, whether or not this rank uses its result
    lower_as_collective(operator)
    return operator


def instance(operator: Any, arguments: Sequence[Any]) -> FusedOp:
    """The call that a PyTorch operator of ours makes with these arguments."""
    return _declared[operator.__name__.partition(".")[0]](Settings.parse(*arguments[-2:]), *arguments[:-2])


def operator_of(node: fx.Node, *, fake: bool = False) -> FusedOp | None:
    """The call that a node makes, if it is of a fused operator. Its operands are nodes, or their `fake` values."""
    if getattr(node.target, "namespace", None) != "tpbackend":
        return None
    arguments = fx.map_arg(node.args, lambda each: each.meta["val"]) if fake else node.args
    return instance(node.target, arguments)


def call(op: FusedOp) -> Results:
    """Run an operator outside any graph."""
    return register(type(op))(*op.arguments)


def _describe(values: Any, key: list[Any], tensors: list[torch.Tensor]) -> None:
    for value in values:
        if (kind := type(value)) is list:
            key.append(len(value))
            _describe(value, key, tensors)
        elif kind not in _CONSTANTS and isinstance(value, torch.Tensor):
            key += (value.shape, value.stride(), value.dtype)
            tensors.append(value)
        else:
            key.append(value)


def described(op: FusedOp) -> Described:
    key: list[Any] = [type(op)]
    tensors: list[torch.Tensor] = []
    _describe(vars(op).values(), key, tensors)
    return tuple(key), tensors


def _plan_for(op: FusedOp, state: GroupState, sizes: tuple[Any, ...]) -> Plan:
    if (found := state.plans.get(key := (sizes, state.refusal, state.fast_link))) is None:
        if len(state.plans) >= _MOST_PLANS:
            state.plans.clear()
        found = state.plans[key] = plan(op, state)
    if found.event:
        journal.note(found.event)
    return found


def dispatch(op: FusedOp, group: Any = None, description: Described | None = None) -> Results:
    settings, (sizes, tensors) = op.settings, description or described(op)
    state = state_of(group or resolve_group(settings.group), tensors[0].device) if settings.ranks > 1 else None
    if state is None or op.stays_plain():
        return op.plain()
    planned = _plan_for(op, state, sizes)
    if planned.message is None or planned.proposal is None:
        return op.plain()
    timeout_s, message = settings.timeout_s or state.default_timeout_s(), planned.message

    def fused() -> Results | None:
        try:
            if (taken := planned).path is None:  # making a small workspace shows which link the ranks have
                Transfer(state, message, Path.SERIAL, timeout_s).workspace(KernelWorkspace, Need(0))
                taken = _plan_for(op, state, sizes)
            if taken.message and state.agreement:
                state.agreement.history.note_fused(taken.message, taken.signature)
                _intercept(state.device.type)
            if taken.path is Path.PLAIN or not (taken.message and taken.path):
                return None
            run = functools.partial(op.fused, Transfer(state, taken.message, taken.path, timeout_s))
            if op.replayable and state.device.type == "cuda":
                return replay.run(run, state.recordings, (sizes, timeout_s), tensors)
            return run()
        except UnavailableError as reason:
            state.fall_back(message, "workspace", str(reason))
            return None

    results = state.run((message, planned.proposal, settings.call_id, timeout_s), op.plain, fused)
    return op.rewritten() if results is None else results


def _join(kind: str, group: Any, source: torch.Tensor, reduction: str) -> torch.Tensor | None:
    """A GPU rank launches a fused call without waiting for its peers' hosts, and cannot take it back.

    So a peer that has a plain collective there, having changed its graph or left compiled code, makes the same call.
    """
    state = existing_state(group, source.device.type)
    if state is None or state.agreement is None or not state.agreement.connected or not source.numel():
        return None
    message = state.agreement.fused_by_peers(describe_collective(kind, source.numel(), source.dtype, reduction))
    if message is None:
        return None
    kernels, path = ("aten", "serial") if message.path == ON_CPU else ("triton", message.path)
    settings = Settings(state.name, group.size(), kernels, None, path, None, message.workspace_mib, message.transport)
    sent = source.contiguous().view(-1).view(message.dtype).view(-1, *message.shape[-1:])
    return _declared[message.operator].join(settings, message, sent)


@functools.cache
def _intercept(device_type: str) -> object:
    """From now on, in this process. Until a group has fused a call, its collectives run untouched."""
    return intercept_collectives(device_type, _join)
