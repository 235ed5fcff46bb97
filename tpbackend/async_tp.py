"""Run the operators of PyTorch's async-TP on ours.

The shards travel as `passes/replace_async_tp.py` sends them, so a rank in eager pairs with one in a compiled graph.
"""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .compat import async_tp
from .compat.calls import current_phase
from .compat.tensors import as_kernel
from .functional.running import run
from .functional.settings import Frozen, Target, check_option_names, frozen, target_of
from .ops import AllGatherMatmul, DeferAllGather, MatmulReduceScatter, pack_scales
from .ops.async_tp import AsyncTPCall, read_call
from .pipeline import strictness
from .pipeline.runner import Pipeline

_lock, _kernels = threading.Lock(), contextlib.ExitStack()


class Replacement(contextlib.AbstractContextManager["Replacement"]):
    """The handle of `replace_async_tp`. Dropping it undoes nothing."""

    def __init__(self, options: Frozen, strict: bool) -> None:
        self.options, self.strict = options, strict
        self.calls = 0  # that have run on our operators

    def remove(self) -> None:
        """Give the operators back to the handle before this one, or to PyTorch. A second call does nothing."""
        with _lock:
            if self not in _active:
                return
            _active.remove(self)
            if not _active:
                _kernels.close()
        if self.strict and not self.calls:
            strictness.warn()

    def __exit__(self, *error: object) -> None:
        self.remove()


_active: list[Replacement] = []  # the last one's options apply


def replace_async_tp(options: Mapping[str, Any] | None = None) -> Replacement:
    """Run the four operators `torch.ops.symm_mem.fused_*` on tpbackend's from now on, in all threads.

    Every rank of a group must do so. The options are `fuse`, `kernels`, `timeout_s`, `profile`, `workspace_mib` and
    `strict`. The handle's `remove()` undoes it, as does the end of a `with` block.
    """
    strict = Pipeline.configure(options)[0].options.strict
    handle = Replacement(tuple(each for each in frozen(options) if each[0] != "strict"), strict)
    check_option_names(handle.options)
    with _lock:
        if not _active:
            _kernels.enter_context(async_tp.overridden(_kernel))
        _active.append(handle)
    return handle


def _kernel(operator: Any, named: dict[str, Any], pytorchs: Callable[[], Any]) -> Any:
    handle = next(reversed(_active), None)
    if handle is None or (call := read_call(operator, named)) is None:
        return pytorchs()
    target = target_of(call.group, handle.options)
    handle.calls += 1
    if handle.calls == 1:
        strictness.note_collective()
    return _scatter(call, target) if call.reduction else _gather(call, target, named.get("return_A", True))


def _epilogue(call: AsyncTPCall, row_scale: torch.Tensor | None) -> list[torch.Tensor | None]:
    rows = None if row_scale is None else row_scale.reshape(row_scale.numel(), 1)
    epilogue: list[torch.Tensor | None] = []
    for scale, bias in zip(call.right_scales, call.biases, strict=True):
        epilogue += [rows, scale.reshape(1, scale.numel()), bias if bias is None else bias.reshape(1, bias.numel())]
    return epilogue


@as_kernel
def _gather(call: AsyncTPCall, target: Target, keep: bool) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
    """As in PyTorch, the gathered dimension is outermost in memory, unless it is the last."""
    dim, scale, settings = call.dim, call.left_scale, target.settings(AllGatherMatmul)
    moved = call.left.movedim(dim, 0)
    if dim == moved.ndim - 1:
        shard, rows = moved.flatten(1)[None], moved.shape[1:]
        op = AllGatherMatmul(settings, shard, call.rights, call.dtype, form="G.T @ W", keep=keep)
        results = run(op, target, current_phase())
        results += [results.pop().T.contiguous()] if keep else []
        results = [each.unflatten(0, rows) for each in results]
    else:
        if scale is not None and scale.ndim == moved.ndim:
            scale = scale.movedim(dim, 0)
        shard, rows = moved.flatten(0, -2)[None], (call.ranks * len(moved), *moved.shape[1:-1])
        epilogue = [] if scale is None else _epilogue(call, None if call.gathers_scale else scale)
        op = AllGatherMatmul(settings, shard, call.rights, call.dtype, epilogue, call.fast_accumulation, keep=keep)
        results = _with_scales(op, scale, target) if call.gathers_scale else run(op, target, current_phase())
        results = [each.unflatten(0, rows).movedim(0, dim) for each in results]
    return results.pop() if keep else None, results


def _with_scales(op: AllGatherMatmul, scale: torch.Tensor, target: Target) -> list[torch.Tensor]:
    """One transfer for the rows and their scales, once all ranks agree. Until then the scales are gathered first."""
    (outer, inner, k), settings = op.shard.shape, target.settings(DeferAllGather)
    run(DeferAllGather(settings, scale, "[[], [0, 1]]", "", op.shard, [outer, inner, 1, k]), target, "")
    packed = pack_scales(op.shard, scale.reshape(outer, inner, 1))
    results = run(dataclasses.replace(op, shard=packed, scales=1, deferred=settings.call_id), target, current_phase())
    if op.keep:
        results[-1] = results[-1][:, op.head_bytes(1) :].clone(memory_format=torch.contiguous_format)
    return results


@as_kernel
def _scatter(call: AsyncTPCall, target: Target) -> torch.Tensor:
    """As in PyTorch, the result is contiguous."""
    left, (right,), dim, shape = call.left.flatten(0, -2), call.rights, call.dim, list(call.shape)
    shape[dim] //= call.ranks
    if by_column := dim == len(shape) - 1:
        left, right, outer, inner = right.T, left.T, 1, shape[dim]
    else:
        outer, inner = math.prod(shape[:dim]), math.prod(shape[dim:-1])
    epilogue = [] if call.left_scale is None else _epilogue(call, call.left_scale)
    operands = ([left], [right], call.dtype, epilogue, call.fast_accumulation)
    settings = target.settings(MatmulReduceScatter)
    op = MatmulReduceScatter(settings, *operands, reduction=call.reduction, outer=outer, inner=inner)
    (rows,) = run(op, target, current_phase())
    return (rows[0].T if by_column else rows).contiguous().view(shape)
