"""Run a `Case` on this rank, compiled and not, and say how the two differ."""

import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import tpbackend
from tests.support.programs import compile_program, observed, pending_work, reduce
from tests.support.random_programs import arguments, small_numbers


class _Rounding(TorchDispatchMode):
    """The precision of the coarsest dtype that may have rounded. It is zero while all values are small halves."""

    error = 0.0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        x = operator(*args, **(kwargs or {}))
        starts = operator.namespace != "aten" and "wait" not in operator.name()
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() and not starts:
            step = torch.finfo(x.dtype).eps * x.abs().max().item()
            if step > 0.5 or (x * 2 != (x * 2).round()).any():
                self.error = max(self.error, torch.finfo(x.dtype).eps)
        return x


def _call(function, program, scale, seed):
    """All that a caller can see of one call."""
    torch.manual_seed(seed * program.ranks + dist.get_rank())
    inputs = arguments(program, scale)
    outputs = function(*inputs)
    seen = {f"output {index}": x for index, x in enumerate(outputs)} | dict(
        zip(program.parameters, inputs, strict=True)
    )
    memory = {name: x.untyped_storage().data_ptr() for name, x in seen.items()}
    aliases = [(a, b) for a, b in itertools.combinations(memory, 2) if memory[a] == memory[b]]
    seen = {name: x.detach().clone() for name, x in seen.items()}
    if learning := [x for x in outputs if x.requires_grad]:
        torch.autograd.backward(learning, [small_numbers(x.shape, x.dtype) for x in learning])
    for name, x in zip(program.parameters, inputs, strict=True):
        if x.is_leaf:
            seen[f"gradient of {name}"] = torch.zeros_like(x) if x.grad is None else x.grad
    return seen, aliases


def _differences(actual, expected, rounding):
    (ours, our_aliases), (theirs, their_aliases) = actual, expected
    if our_aliases != their_aliases:
        yield f"{our_aliases} share memory, and in eager {their_aliases}"
    for name, wanted in theirs.items():
        got = ours[name]
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            yield f"{name} is {got.dtype} {got.shape}, and in eager {wanted.dtype} {wanted.shape}"
        elif not (got.double() - wanted.double()).abs().max() <= 8 * rounding * max(wanted.abs().max().item(), 4):
            yield f"{name} is {got.flatten()[:12].tolist()}, and in eager {wanted.flatten()[:12].tolist()}"


class Run(NamedTuple):
    differences: list[str]
    decisions: list[tpbackend.Decision]
    exact: bool  # whether it was compared bit for bit


def run(case, backend="tpbackend"):
    program, options, scales = case
    function, dynamic = program.function, len(set(scales)) > 1
    with _Rounding() as rounding:
        expected = [_call(function, program, scale, seed) for seed, scale in enumerate(scales)]
    error = reduce(torch.tensor(rounding.error), "max").item()
    if backend == "tpbackend":
        compiled = compile_program(function, dynamic, timeout_s=60, **options)
    else:
        compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    pending, differences = pending_work(), []
    with observed() as observation:
        for seed, scale in enumerate(scales):
            differences += _differences(_call(compiled, program, scale, seed), expected[seed], error)
    if pending_work() > pending:
        differences.append("a collective is never waited for")
    return Run(differences, observation.decisions, error == 0)
