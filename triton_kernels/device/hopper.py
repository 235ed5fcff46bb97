"""The matmul's primitives: warps with roles, barriers, TMA and the tensor cores.

They are the only user of Gluon's language, whose names still change between versions of Triton. Each has a stand-in of
the same name in `interpreter/`.
"""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as Memory
from triton.experimental.gluon.language.nvidia import hopper as cores
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as Descriptor

from . import ptx

# Triton 3.9 renamed these.
_tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
_tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)
_reinterpret = getattr(Memory, "reinterpret", None) or Memory._reinterpret

specialize = gl.warp_specialize


@triton.jit
def new_barriers(count: tl.constexpr, arrivals: tl.constexpr) -> Memory:
    barriers = gl.allocate_shared_memory(tl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in tl.static_range(count):
        mbarrier.init(barriers.index(index), count=arrivals)
    cores.fence_async_shared()
    return barriers


@triton.jit
def arrive(barriers: Memory, index: tl.tensor, due: tl.tensor = True) -> None:
    """Once for all the warps of a role, after what each of them has done so far."""
    tl.debug_barrier()
    mbarrier.arrive(barriers.index(index), count=1, pred=due)


@triton.jit
def expect(barriers: Memory, index: tl.tensor, size: tl.constexpr) -> None:
    """Arrive, and keep the phase open until `load`s have brought this many bytes."""
    tl.debug_barrier()
    mbarrier.expect(barriers.index(index), size)


@triton.jit
def wait(barriers: Memory, index: tl.tensor, parity: tl.tensor) -> None:
    """For the end of the phase with this parity. A new barrier is in phase 0, as if phase 1 had just ended."""
    mbarrier.wait(barriers.index(index), parity)


@triton.jit
def meet() -> None:
    """A barrier for the two groups of four warps that multiply. Triton numbers its own from zero."""
    ptx.asm("bar.sync 15, 256; // $0", "=r,~{memory}", ())


@triton.jit
def new_blocks(count: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr, dtype: tl.constexpr) -> Memory:
    layout: tl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, 2)
    return gl.allocate_shared_memory(dtype, [count, rows, columns], layout)


@triton.jit
def block(memory: Memory, index: tl.tensor, rows: tl.constexpr, columns: tl.constexpr, dtype: tl.constexpr) -> Memory:
    """One of the blocks of this shape that would fill `memory`.

    A block lies in strips 128 bytes wide, one after another. So blocks that follow each other make up one that is
    taller, if they are one strip wide, or wider.
    """
    bits: tl.constexpr = memory.numel * memory.dtype.primitive_bitwidth
    count: tl.constexpr = bits // (rows * columns * dtype.primitive_bitwidth)
    layout: tl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, 2)
    return _reinterpret(memory, dtype, [count, rows, columns], layout).index(index)


@triton.jit
def transposed(memory: Memory) -> Memory:
    return memory.permute((1, 0))


@triton.jit
def _stacked(memory: Memory) -> Memory:
    layout: tl.constexpr = gl.NVMMASharedLayout(128, memory.dtype.primitive_bitwidth, 3)
    return _reinterpret(memory, memory.dtype, [1, memory.shape[0], memory.shape[1]], layout)


@triton.jit
def load(matrix: Descriptor, place: tl.tuple, memory: Memory, barriers: Memory, index: tl.tensor) -> None:
    """Start to load a block. It has zeros past the matrix's edges, so nothing needs a mask.

    Its `place` is a row and a column. In a stack of matrices, the matrix's number comes first.
    """
    if len(place) == 2:
        _tma_load(matrix, place, barriers.index(index), memory)
    else:
        _tma_load(matrix, place, barriers.index(index), _stacked(memory))


@triton.jit
def stage(memory: Memory, values: tl.tensor) -> None:
    """Write a block for `store`, which is another proxy."""
    memory.store(values)
    cores.fence_async_shared()
    tl.debug_barrier()


@triton.jit
def store(matrix: Descriptor, place: tl.tuple, memory: Memory) -> None:
    """Start to store what of a block is within the matrix."""
    if len(place) == 2:
        _tma_store(matrix, place, memory)
    else:
        _tma_store(matrix, place, _stacked(memory))


@triton.jit
def await_reads(pending: tl.constexpr) -> None:
    """Wait until all but the last `pending` stores have read their blocks. Only a barrier tells the other warps."""
    instruction: tl.constexpr = f"cp.async.bulk.wait_group.read {pending};"
    ptx.on_hopper(instruction, True)


@triton.jit
def zeros(rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr) -> tl.tensor:
    """An accumulator, for steps of this depth."""
    layout: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth // 4])
    return gl.full([rows, columns], 0.0, tl.float32, layout)


@triton.jit
def multiply(a: Memory, b: Memory, total: tl.tensor, adds: tl.constexpr) -> tl.tensor:
    """Start to add `a @ b` to `total`, or to put it in its place, and wait for the step before."""
    return cores.warpgroup_mma_wait(1, (cores.warpgroup_mma(a, b, total, use_acc=adds, is_async=True),))


@triton.jit
def load_four(starts: tl.tensor, stride: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Four entries of each vector of `count`. The four lanes that share an accumulator's row take one each."""
    return tl.load(starts + tl.minimum(first + ptx.lane() % 4, count - 1) * stride)


@triton.jit
def one_of_four(entries: tl.tensor, nth: tl.tensor) -> tl.tensor:
    code: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, -1;"  # within groups of four lanes
    return ptx.asm(code, "=f,f,r", (entries, nth), tl.float32)


@triton.jit
def await_products(total: tl.tensor) -> tl.tensor:
    return cores.warpgroup_mma_wait(0, (total,))


@triton.jit
def halves(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and the right half. Each number stays in its register."""
    rows: tl.constexpr = values.shape[0]
    columns: tl.constexpr = values.shape[1] // 2
    left, right = gl.split(gl.permute(gl.reshape(values, (rows, 2, columns)), (0, 2, 1)))
    layout: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])
    return gl.convert_layout(left, layout, assert_trivial=True), gl.convert_layout(right, layout, assert_trivial=True)


@triton.jit
def indices(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The numbers of the rows or the columns, as a vector that broadcasts along the other axis without moving."""
    return gl.arange(0, values.shape[axis], gl.SliceLayout(1 - axis, values.type.layout))


@triton.jit
def one_each(count: tl.constexpr) -> tl.tensor:
    """The numbers up to `count`, dealt out among the threads."""
    return gl.arange(0, count, gl.BlockedLayout([1], [32], [4], [0]))


@triton.jit
def spread(vector: tl.tensor, values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Give each thread the entries for its rows or columns of `values`."""
    return gl.convert_layout(vector, gl.SliceLayout(1 - axis, values.type.layout))
