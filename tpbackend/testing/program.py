"""What a pass is checked on."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..compat.tensors import tensors_in
from . import collectives


class Program:
    """A function of tensors that each of `ranks` ranks runs, with collectives on the default process group.

    `inputs` returns one rank's arguments. It is called on each rank, with PyTorch seeded by the rank. If some require
    gradients, the graph computes these too.
    """

    def __init__(
        self, function: Callable[..., Any], inputs: Callable[[], Sequence[torch.Tensor]], ranks: int = 2
    ) -> None:
        if not callable(function):
            raise TypeError(f"a program's function must be callable, not {function!r}")
        if not callable(inputs):
            raise TypeError(
                "inputs must be a function that makes one rank's tensors, such as `lambda: [torch.randn(4, 8)]`,"
                f" not a {type(inputs).__name__}: equal values on all ranks would hide a mix-up of ranks"
            )
        if isinstance(ranks, bool) or not isinstance(ranks, int) or ranks < 1:
            raise ValueError(f"ranks must be a positive whole number, not {ranks!r}")
        self.function, self.inputs, self.ranks = function, inputs, ranks

    def __repr__(self) -> str:
        name = getattr(self.function, "__qualname__", type(self.function).__name__)
        return f"Program({name}, ..., ranks={self.ranks})"


def inputs_of(program: Program, rank: int) -> list[torch.Tensor]:
    torch.default_generator.manual_seed(rank)
    inputs = program.inputs()
    if not isinstance(inputs, list | tuple) or not all(isinstance(x, torch.Tensor) and x.is_cpu for x in inputs):
        raise TypeError(f"a program's inputs must return a list of CPU tensors, not {inputs!r}")
    return list(inputs)


def results_of(program: Program, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """The function's results, then the gradients of half their squared norm."""
    outputs = tensors_in(program.function(*inputs))
    learning, sources = ([x for x in tensors if x.requires_grad] for tensors in (outputs, inputs))
    if not (learning and sources):
        return outputs
    gradients = torch.autograd.grad(learning, sources, [x.detach() for x in learning], allow_unused=True)
    return [*outputs, *(gradient for gradient in gradients if gradient is not None)]


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    learns: bool

    def __str__(self) -> str:
        dtype = "" if self.dtype == torch.float32 else f", dtype={self.dtype}"
        return f"torch.randn({', '.join(map(str, self.shape))}{dtype}{', requires_grad=True' * self.learns})"


def words_in(lines: Sequence[str]) -> list[str]:
    return re.findall(r"\w+", " ".join(lines))


class Drawn(Program):
    """A program that prints as its own source."""

    def __init__(self, ranks: int, parameters: Mapping[str, Input], lines: Sequence[str]) -> None:
        self.parameters, self.lines = dict(parameters), list(lines)
        words = words_in(lines)
        used = ", ".join(name for name in collectives.__all__ if name in words)
        source = [
            "import torch",
            *["import torch.nn.functional as F"] * ("F" in words),
            "from tpbackend.testing import Program",
            *[f"from {collectives.__name__} import {used}"] * bool(used),
            f"\ndef function({', '.join(parameters)}):",
            *(f"    {line}" for line in lines),
            f"\nprogram = Program(function, lambda: [{', '.join(map(str, parameters.values()))}], ranks={ranks})",
        ]
        self.source = "\n".join(source)
        names: dict[str, Any] = {"__name__": __name__}
        exec(self.source, names)
        super().__init__(names["function"], names["program"].inputs, ranks)

    def __repr__(self) -> str:
        return self.source

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would otherwise show the call that made it."""
        printer.text(f"\n{self.source}\n")

    def __reduce__(self) -> tuple[Any, ...]:
        return Drawn, (self.ranks, self.parameters, self.lines)
