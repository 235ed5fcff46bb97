"""Compile a kernel for a GPU and launch it, or hand it to the interpreter."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from . import interpreter


@dataclass(frozen=True)
class Chip:
    """What the launchers need to know of a device."""

    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one program may have

    @property
    def hopper(self) -> bool:
        """Whether it has TMA and can start a kernel before the previous one ends, as Hopper and later do."""
        return self.capability >= 90


# Three programs, so that the interpreter exercises the loops and counters of a grid.
INTERPRETER = Chip(capability=0, multiprocessors=3, shared_bytes=1 << 30)


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    return Chip(gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


class Build(NamedTuple):
    """Triton's options for a kernel."""

    num_warps: int
    num_stages: int
    maxnreg: int | None
    launch_pdl: bool  # may start while the previous kernel runs


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: tuple[Any, ...]  # the kernel's last parameters
    build: Build

    def compile(self, capability: int) -> CompiledKernel:
        """Build the kernel, which needs no GPU. Sizes are never specialised, so new ones compile nothing."""
        signature, constants, attributes = {}, {}, {}
        for index, (parameter, value) in enumerate(
            zip(self.kernel.params, self.arguments + self.constants, strict=True)
        ):
            if value is None or index >= len(self.arguments):
                signature[parameter.name] = "constexpr"
                constants[parameter.name] = value
            elif isinstance(value, int):
                signature[parameter.name] = parameter.annotation_type
            else:
                signature[parameter.name] = mangle_type(value)
                if isinstance(value, torch.Tensor):
                    attributes[index,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, attributes)
        return triton.compile(source, GPUTarget("cuda", capability, 32), self.build._asdict())


_loaded: dict[tuple[Any, ...], CompiledKernel] = {}
_PREFERRED_SHARED_MEMORY_CARVEOUT = 9  # of CUfunction_attribute


def _load(launch: Launch, device: torch.device, dtype: torch.dtype) -> Callable[..., None]:
    absent = sum(argument is None for argument in launch.arguments)
    key = (launch.kernel.fn, launch.constants, launch.build, absent, device, dtype)
    if key not in _loaded:
        kernel = launch.compile(chip_of(device).capability)
        kernel[1, 1, 1]  # loads the module
        # An SM changes its split of L1 and shared memory only when idle, so kernels that share one must agree on it.
        driver = ctypes.CDLL("libcuda.so.1")
        if error := driver.cuFuncSetAttribute(ctypes.c_void_p(kernel.function), _PREFERRED_SHARED_MEMORY_CARVEOUT, 100):
            raise RuntimeError(f"cuFuncSetAttribute failed for {kernel.name} with CUDA error {error}")
        _loaded[key] = kernel
    return _loaded[key][launch.programs, 1, 1]


def run(launches: list[Launch], device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cpu":
        for launch in launches:
            interpreter.run(launch.kernel, launch.programs, launch.arguments + launch.constants)
        return
    with torch.cuda.device(device):
        # Load every kernel before any starts: a load can wait for a kernel that is spinning.
        for start, launch in [(_load(launch, device, dtype), launch) for launch in launches]:
            start(*launch.arguments, *launch.constants)


def describe(matrix: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor(matrix, list(matrix.shape), list(matrix.stride()), [rows, columns])
