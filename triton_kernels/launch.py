"""One launch of a kernel, and its compilation for a GPU."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Chip(NamedTuple):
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
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Chip(gpu.major * 10 + gpu.minor, gpu.multi_processor_count, shared_bytes)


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

    def after(self, arguments: tuple[Any, ...], constants: tuple[Any, ...] = ()) -> "Launch":
        """The same launch, with these arguments and constants before its own."""
        return Launch(self.kernel, self.programs, arguments + self.arguments, constants + self.constants, self.build)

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
                signature[parameter.name] = mangle_type(checked(value))
                if isinstance(value, torch.Tensor):
                    attributes[index,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, attributes)
        return triton.compile(source, GPUTarget("cuda", capability, 32), self.build._asdict())


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks take longer than the launch, and `operands` has already aligned the matrix."""


def checked(argument: Any) -> Any:
    """Triton's own kind of descriptor, for the paths where time does not matter."""
    return TensorDescriptor(**vars(argument)) if isinstance(argument, _Descriptor) else argument


def describe(matrix: torch.Tensor, rows: int, columns: int, *, transposed: bool = False) -> TensorDescriptor:
    """A descriptor of `matrix`, or of its transpose, with blocks of this shape."""
    (height, width), (down, across) = matrix.shape, matrix.stride()
    if transposed:
        return _Descriptor(matrix, [width, height], [across, down], [rows, columns])
    return _Descriptor(matrix, [height, width], [down, across], [rows, columns])
