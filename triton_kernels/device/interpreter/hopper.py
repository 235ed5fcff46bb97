"""Stand-ins for the functions of `device/hopper.py`."""

import functools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from . import program
from .program import complete
from .values import array, memory, number, stored_as, tensor, widened


def specialize(roles: list[tuple[Any, tuple[Any, ...]]], warps: list[Any], registers: list[int]) -> None:
    """Four warps multiply together, and are one thread here. Any others each go their own way."""
    counts = [1, *(1 if number(count) == 4 else number(count) for count in warps)]
    each = [(role, arguments) for (role, arguments), count in zip(roles, counts, strict=True) for _ in range(count)]
    program.current.run([functools.partial(role, *arguments) for role, arguments in each])


@dataclass
class Barrier:
    arrivals: int
    arrived: int = 0
    parity: int = 0
    bytes_due: int = 0

    def update(self, arrivals: int = 0, bytes_due: int = 0) -> None:
        self.arrived += arrivals
        self.bytes_due += bytes_due
        if self.arrived > self.arrivals or self.bytes_due < 0:
            raise AssertionError("a barrier was overrun")
        if self.arrived == self.arrivals and not self.bytes_due:
            self.arrived, self.parity = 0, self.parity ^ 1


def new_barriers(count: int, arrivals: int) -> list[Barrier]:
    return [Barrier(arrivals) for _ in range(count)]


def arrive(barriers: list[Barrier], index: tl.tensor, due: Any = True) -> None:
    if number(due):
        barriers[number(index)].update(arrivals=1)


def expect(barriers: list[Barrier], index: tl.tensor, size: int) -> None:
    barriers[number(index)].update(1, number(size))


def wait(barriers: list[Barrier], index: tl.tensor, parity: tl.tensor) -> None:
    barrier, phase = barriers[number(index)], number(parity)
    program.current.wait(lambda: barrier.parity != phase)


def meet() -> None:
    current = program.current
    current.meetings += 1
    both = current.meetings + current.meetings % 2
    current.wait(lambda: current.meetings >= both)


class Block(NamedTuple):
    bits: np.ndarray  # by row, strip and column within the strip
    dtype: tl.dtype
    is_transposed: bool = False

    def read(self) -> np.ndarray:
        bits = self.bits.reshape(len(self.bits), -1)
        return bits.T.copy() if self.is_transposed else bits.copy()

    def write(self, bits: np.ndarray) -> None:
        self.bits[:] = (bits.T if self.is_transposed else bits).reshape(self.bits.shape)


def new_blocks(count: int, rows: int, columns: int, dtype: tl.dtype) -> np.ndarray:
    return np.full(count * rows * columns * dtype.primitive_bitwidth // 8, 0xFF, np.uint8)


def block(memory: np.ndarray, index: tl.tensor, rows: int, columns: int, dtype: tl.dtype) -> Block:
    """Tiles are a quarter as high and wide as on a GPU, and so are strips."""
    strip = min(32 if dtype.primitive_bitwidth == 8 else 16, columns)
    bits = memory.view(stored_as(dtype)).reshape(-1, columns // strip, rows, strip)[number(index)]
    return Block(bits.transpose(1, 0, 2), dtype)


def transposed(memory: Block) -> Block:
    return memory._replace(is_transposed=True)


def _window(matrix: Any, place: tuple[tl.tensor, ...], like: Block) -> np.ndarray:
    """What of a block is within the matrix."""
    (*layers, row, column), size, (*_, rows, columns) = map(number, place), like.bits.itemsize, matrix.block_shape
    (*counts, height, width), (*steps, pitch, _) = matrix.shape, matrix.strides
    misaligned = matrix.base.data_ptr() % 16 or any(step * size % 16 for step in (*steps, pitch))
    if misaligned or (rows, columns) != like.read().shape or min(*layers, row, column) < 0:
        raise AssertionError("TMA cannot move this block")
    if layers and layers[0] >= counts[0]:
        height = 0
    start = matrix.base.data_ptr() + (sum(map(operator.mul, layers, steps)) + row * pitch + column) * size
    shape = max(min(height - row, rows), 0), max(min(width - column, columns), 0)
    bits = memory(start, rows * pitch * size).view(like.bits.dtype)
    return np.lib.stride_tricks.as_strided(bits, shape, (pitch * size, size))


def load(matrix: Any, place: tuple[tl.tensor, ...], memory: Block, barriers: list[Barrier], index: Any) -> None:
    window, barrier = _window(matrix, place, memory), barriers[number(index)]
    bits = np.zeros(matrix.block_shape[-2:], window.dtype)
    bits[: window.shape[0], : window.shape[1]] = window
    memory.write(bits)
    barrier.update(bytes_due=-bits.nbytes)


def stage(memory: Block, values: tl.tensor) -> None:
    memory.write(array(values))


def store(matrix: Any, place: tuple[tl.tensor, ...], memory: Block) -> None:
    window, warp = _window(matrix, place, memory), program.current.warp

    def read() -> None:
        bits = memory.read()[: window.shape[0], : window.shape[1]]
        warp.writes.append(functools.partial(np.copyto, window, bits))

    warp.reads.append(read)


def await_reads(pending: int) -> None:
    complete(program.current.warp.reads, number(pending))


def zeros(rows: int, columns: int, depth: int) -> tl.tensor:
    return tensor(np.zeros((rows, columns)), tl.float32)


def multiply(a: Block, b: Block, total: tl.tensor, adds: bool) -> tl.tensor:
    result = tensor(np.full_like(array(total), np.nan), tl.float32)

    def run() -> None:
        array(result)[:] = widened(a.read(), a.dtype) @ widened(b.read(), b.dtype) + (array(total) if adds else 0)

    program.current.warp.products.append(run)
    complete(program.current.warp.products, 1)
    return result


def load_four(starts: tl.tensor, stride: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    entries = [array(tl.load(starts + min(number(first) + nth, number(count) - 1) * stride)) for nth in range(4)]
    return tensor(np.stack(entries), tl.float32)


def one_of_four(entries: tl.tensor, nth: tl.tensor) -> tl.tensor:
    return tensor(array(entries)[number(nth)], tl.float32)


def await_products(total: tl.tensor) -> tl.tensor:
    complete(program.current.warp.products)
    return total


def halves(values: tl.tensor) -> tuple[tl.tensor, ...]:
    return tuple(tensor(half, values.dtype) for half in np.split(array(values), 2, 1))


def indices(values: tl.tensor, axis: int) -> tl.tensor:
    return tensor(np.arange(array(values).shape[axis]), tl.int32)


def one_each(count: int) -> tl.tensor:
    return tensor(np.arange(count), tl.int32)


def spread(vector: tl.tensor, values: tl.tensor, axis: int) -> tl.tensor:
    return vector
