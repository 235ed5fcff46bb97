"""One launch of a kernel, and its compilation for a GPU."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import mangle_type

TRITON_DTYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Chip(NamedTuple):
    """What the launchers need to know of a device."""

    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one program may have
    name: str = ""

    @property
    def hopper(self) -> bool:
        """Whether it has bulk copies and can start a kernel before the previous one ends, as Hopper and later do."""
        return self.capability >= 90

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether our matmul takes such operands. It is written for the tensor cores of sm_90, which lack float32."""
        return dtype in TRITON_DTYPES and (self.capability == 0 or (self.capability == 90 and dtype.itemsize <= 2))


# Three programs, so that the interpreter exercises the loops and counters of a grid.
INTERPRETER = Chip(capability=0, multiprocessors=3, shared_bytes=1 << 30)

_confined: dict[torch.device, int] = {}


def confine(device: torch.device, multiprocessors: int) -> None:
    """Plan for this many SMs from now on, as for streams of a green context."""
    _confined[device] = multiprocessors
    chip_of.cache_clear()


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Chip(gpu.major * 10 + gpu.minor, _confined.get(device, gpu.multi_processor_count), shared_bytes, gpu.name)


class Build(NamedTuple):
    """Triton's options for a kernel."""

    num_warps: int
    launch_pdl: bool = False  # may start while the previous kernel runs
    maxnreg: int | None = None
    num_stages: int = 1


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: tuple[Any, ...]  # the kernel's last parameters
    build: Build
    variant: tuple[Any, ...] = ()  # whatever else the arguments' types depend on

    def compile(self, capability: int) -> CompiledKernel:
        """Build the kernel, which needs no GPU. Sizes are never specialised, so new ones compile nothing."""
        signature: dict[str, Any] = {}
        constants, aligned = {}, list[tuple[int, ...]]()
        values = self.arguments + self.constants
        for index, (parameter, value) in enumerate(zip(self.kernel.params, values, strict=True)):
            if value is None or index >= len(self.arguments):
                signature[parameter.name] = "constexpr"
                constants[parameter.name] = value
            else:
                signature[parameter.name] = _type_of(value, self.kernel.fn.__annotations__[parameter.name])
                aligned += [(index, *path) for path in _aligned(value)]
        hints = {path: [["tt.divisibility", 16]] for path in aligned}
        source = (GluonASTSource if self.kernel.is_gluon() else ASTSource)(self.kernel, signature, constants, hints)
        return triton.compile(source, GPUTarget("cuda", capability, 32), self.build._asdict())


def is_aligned(matrix: torch.Tensor) -> bool:
    """Whether the rows are dense, and each starts on a 16-byte boundary. It may be a stack of matrices."""
    *apart, down, across = matrix.stride()
    if across != 1 or down < matrix.shape[-1] or (apart and (not apart[0] or apart[0] * matrix.itemsize % 16)):
        return False
    return (down * matrix.itemsize | matrix.data_ptr()) % 16 == 0


class Aligned(NamedTuple):
    """A matrix whose rows start on 16-byte boundaries, as an argument that is read through a pointer."""

    matrix: torch.Tensor
    rows: int
    vectors: int  # in a row
    pitch: int  # vectors from one row to the next


def _type_of(value: Any, annotation: Any) -> Any:
    """A number has 32 bits unless it is annotated otherwise."""
    if isinstance(value, int):
        return "i64" if annotation is tl.int64 else "i32"
    if not isinstance(value, tuple):
        return mangle_type(TensorDescriptor(**vars(value)) if isinstance(value, _Descriptor) else value)
    if annotations := getattr(type(value), "__annotations__", None):
        return type(value)(*map(_type_of, value, annotations.values()))
    return tuple(_type_of(each, None) for each in value)


def _aligned(value: Any) -> list[tuple[int, ...]]:
    """Where in an argument there is a pointer to a 16-byte boundary."""
    if isinstance(value, torch.Tensor):
        return [()]
    if isinstance(value, Aligned):
        return [(0,)]
    within = enumerate(value) if isinstance(value, tuple) else ()
    return [(index, *path) for index, each in within if isinstance(each, tuple) for path in _aligned(each)]


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks take longer than the launch, and `operands` has already aligned the matrix."""


_LAYOUTS = {(size, axes): NVMMASharedLayout(128, 8 * size, axes) for size in (1, 2, 4) for axes in (2, 3)}


def describe(matrix: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    """A descriptor of a matrix or a stack of them, with blocks of this shape."""
    block, layout = [1, rows, columns][-matrix.dim() :], _LAYOUTS[matrix.itemsize, matrix.dim()]
    return _Descriptor(matrix, list(matrix.shape), list(matrix.stride()), block, layout)


class _Before:
    """An address some way before a tensor, as much of one as a descriptor needs. It keeps the tensor alive."""

    def __init__(self, tensor: torch.Tensor, elements: int) -> None:
        self.dtype, self._tensor, self._elements = tensor.dtype, tensor, elements

    def data_ptr(self) -> int:
        return self._tensor.data_ptr() - self._elements * self.dtype.itemsize


def describe_windows(matrix: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
    """A descriptor of the matrix as a stack of overlapping windows: number `i` has the `rows` rows before row `i`.

    TMA moves only what is within a window, so a block can be cut off at any row.
    """
    (height, width), pitch = matrix.shape, matrix.stride(0)
    base, layout = _Before(matrix, rows * pitch), _LAYOUTS[matrix.itemsize, 3]
    return _Descriptor(base, [height + 1, rows, width], [pitch, pitch, 1], [1, rows, columns], layout)
