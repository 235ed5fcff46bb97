"""The kit's programs, with what `torch.compile` on real ranks adds: options, and sizes that change between calls."""

import random
import types
from typing import NamedTuple

import torch

from tests.support.plugins import BUILT_IN
from tpbackend.testing import Program, programs
from tpbackend.testing.strategies import search
from tpbackend.testing.writing import alone


class Case(NamedTuple):
    program: Program
    options: dict
    scales: tuple[int, ...]  # of the inputs' sizes, in each call; shapes are dynamic if these differ

    def __repr__(self):
        return f"{self.program!r}\noptions, scales = {self.options}, {self.scales}"


def small_numbers(shape, dtype):
    return torch.randint(-2, 3, tuple(shape)).to(dtype)


def arguments(program, scale):
    return [
        small_numbers([size if size == 1 else size * scale for size in shape], dtype).requires_grad_(learns)
        for shape, dtype, learns in program.parameters.values()
    ]


def drawn(strategy, count, seed):
    """The programs that `check_pass` would take."""
    return search(strategy, [None], lambda program, _: program, count, seed, shrink=False)


def _can_grow(program):
    """Larger sizes can spoil a reshape."""
    function = types.FunctionType(program.function.__code__, program.function.__globals__ | alone(program.ranks))
    try:
        torch.autograd.backward([x.sum() for x in function(*arguments(program, 2)) if x.requires_grad])
    except (RuntimeError, IndexError):
        return False
    return True


def cases(count, seed, inductor):
    """A third have a backward."""
    dice, kinds = (
        random.Random(seed),
        {"ranks": (2, 2, 3), "dtypes": (*[torch.float32] * 4, torch.half, torch.bfloat16)},
    )
    found = drawn(programs(**kinds), count - count // 3, seed)
    found += drawn(programs(**kinds, gradients=True), count // 3, seed + 1) if count > 2 else []
    for program in dice.sample(found, len(found)):
        options = dice.choice([{}] * 44 + [{"kernels": "triton"}] * 5 + [{"codegen": "inductor"} if inductor else {}])
        passes = {name: False for name in BUILT_IN if dice.random() < 0.25} if dice.random() < 0.5 else {}
        grows = dice.random() < 0.1 and _can_grow(program)
        yield Case(program, {**options, "passes": passes}, (1, 2) if grows else (1, 1))
