"""The steps that a launcher plans, and how they run on a GPU and on a CPU.

`Copy`, `Write` and `Await` go aside, between a fork and a join, and the others to the caller's stream.
Each step waits only for earlier ones, so they may also run one after another, as they do on a CPU.
"""

import ctypes
import functools
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from triton.compiler import CompiledKernel

from ..device import interpreter
from ..device.state import SPARE, Call
from . import Launch, chip_of, driver
from .products import Epilogue, Terms, multiply
from .ragged import multiply_ragged


class Copy(NamedTuple):
    target: int
    source: int
    size: int


class Write(NamedTuple):
    """Set a flag of this rank's state. The value is a constant, so a CUDA graph can replay it."""

    flag: int
    value: int


class Await(NamedTuple):
    """Wait for counters of this rank's state. A stream's wait has no deadline, so it is never for a peer."""

    values: dict[int, int]  # by the counter's address


class Multiply(NamedTuple):
    terms: Terms
    epilogue: Epilogue
    out: torch.Tensor
    kept: torch.Tensor | None = None  # gets a copy of `out`
    ends: torch.Tensor | None = None  # of the groups of rows, unless they are equal

    @property
    def work(self) -> int:
        return self.out.numel() * sum(right.shape[0] for _, right in self.terms)

    def run(self) -> None:
        if self.ends is None:
            multiply(self.terms, self.epilogue, self.out)
        else:
            multiply_ragged(self.terms, self.epilogue, self.ends, self.out)
        if self.kept is not None:
            self.kept.copy_(self.out)


class Branch(Enum):
    FORK = auto()
    JOIN = auto()


Step = Launch | Multiply | Copy | Write | Await | Branch

# While this holds a list, each step that does not go through PyTorch is appended to it as it starts on a GPU.
trace: ContextVar[list[Any] | None] = ContextVar("trace", default=None)

_loaded: dict[tuple[Any, ...], CompiledKernel] = {}


@functools.cache
def _side_stream(device: torch.device) -> driver.SideStream:
    return driver.SideStream()


@functools.cache
def _capture_streams(device: torch.device) -> tuple[int, driver.SideStream]:
    return driver.new_stream(), driver.SideStream()


def _load(launch: Launch, device: torch.device) -> CompiledKernel:
    key = (launch.kernel.fn, *launch[3:], device)
    if (kernel := _loaded.get(key)) is None:
        kernel = launch.compile(chip_of(device).capability)
        kernel[1, 1, 1]  # loads the module
        driver.prefer_shared_memory(kernel.function)
        _loaded[key] = kernel
    return kernel


def _run_on_gpu(
    steps: Sequence[Step], device: torch.device, stream: int, side: driver.SideStream, spare: int = 0
) -> None:
    # Load every kernel before any starts: a load can wait for a kernel that is spinning.
    kernels = iter([_load(step, device) for step in steps if type(step) is Launch])
    for step in steps:
        if (traced := trace.get()) is not None and not isinstance(step, Multiply):
            traced.append(step)
        if isinstance(step, Launch):
            # As `kernel[grid](...)`, without the profiler hooks, which cost more than the launch.
            kernel = next(kernels)
            header = (step.programs, 1, 1, stream, kernel.function, kernel.packed_metadata, None, None, None)
            kernel.run(*header, *step.arguments, *step.constants)
        elif isinstance(step, Copy):
            driver.copy(side.handle, *step)
        elif isinstance(step, Write):
            driver.write_value(side.handle, *step)
        elif isinstance(step, Multiply):
            step.run()
        elif isinstance(step, Await):
            driver.await_values(side.handle, step.values)
        elif step is Branch.FORK:
            if spare and driver.capture_id(side.handle):
                # This follows the last call's copies alone, and so joins the side branches of a CUDA graph into one
                # chain. With a separate branch for each call, the graph's copies are 2% slower.
                driver.write_value(side.handle, spare, 0)
            spare = 0
            side.order(stream, side.handle)
        else:
            side.order(side.handle, stream)


def _run_on_cpu(steps: Sequence[Step]) -> None:
    for step in steps:
        if isinstance(step, Launch):
            interpreter.run(step.kernel, step.programs, step.arguments + step.constants)
        elif isinstance(step, Copy):
            ctypes.memmove(*step)
        elif isinstance(step, Multiply):
            step.run()
        elif isinstance(step, Write):
            ctypes.c_uint32.from_address(step.flag).value = step.value
        elif isinstance(step, Await):
            for counter, value in step.values.items():
                if (count := ctypes.c_uint32.from_address(counter).value) != value:
                    raise AssertionError(f"a counter stands at {count}, not {value}")


def run(steps: Sequence[Step], device: torch.device, stream: int, spare: int = 0) -> None:
    """`spare` is the address of a word that may be overwritten, if the steps may be part of the caller's CUDA graph."""
    if device.type == "cpu":
        _run_on_cpu(steps)
    else:
        with torch.cuda.device(device.index):
            _run_on_gpu(steps, device, stream, _side_stream(device), spare)


def run_call(call: Call, steps: Iterable[Step]) -> None:
    run(list(steps), call.state.device, call.stream, call.address(SPARE.value))


def captured(steps: Sequence[Step], device: torch.device) -> driver.Graph:
    """Steps that have run before, as a graph. For one thread at a time."""
    with torch.cuda.device(device.index):
        stream, side = _capture_streams(device)
        only = steps[0] if len(steps) == 1 and isinstance(steps[0], Launch) else None
        early = only is not None and only.build.launch_pdl
        return driver.Graph(stream, lambda: _run_on_gpu(steps, device, stream, side), only is not None, early)
