"""Stand-ins for the functions of `device/copies.py`. An address in shared memory is an offset into the program's."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import triton.language as tl

from . import program
from .program import complete
from .values import LANES, array, by_lane, memory, number, rounded, stored_as, tensor, widened

_VECTOR = 16


def reserve(size: int) -> tl.tensor:
    program.current.shared = np.full(number(size), 0xFF, np.uint8)
    return tensor(0, tl.int32)


def set_up(barrier: tl.tensor, hopper: bool) -> None:
    program.current.shared[number(barrier)] = 0


def _used(addresses: tl.tensor, mask: tl.tensor) -> list[tuple[int, int]]:
    """The number and the address of each lane that is not masked."""
    return list(itertools.compress(enumerate(by_lane(addresses)), by_lane(mask)))


def _rows(
    buffer: tl.tensor, width: int, addresses: tl.tensor, size: tl.tensor, mask: tl.tensor
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each row of the buffer that is in use, and the memory that its lane names."""
    start, length = number(buffer), number(size)
    for lane, address in _used(addresses, mask):
        if address % _VECTOR or length % _VECTOR or not 0 < length <= width:
            raise AssertionError(f"a bulk copy cannot move {length} bytes at {address:#x}")
        yield program.current.shared[start + lane * width :][:length], memory(address, length)


def fetch(
    buffer: tl.tensor, width: int, source: tl.tensor, size: tl.tensor, mask: tl.tensor, barrier: tl.tensor, hopper: bool
) -> None:
    # The sources are read as early as they may be, and the buffer is written as late.
    rows = [(row, data.copy()) for row, data in _rows(buffer, width, source, size, mask)]

    def arrive() -> None:
        for row, data in rows:
            row[:] = data
        program.current.shared[number(barrier)] ^= 1

    program.current.warp.fetches.append(arrive)


def await_fetch(barrier: tl.tensor, fetched: tl.tensor, hopper: bool) -> None:
    complete(program.current.warp.fetches)
    program.current.wait(lambda: program.current.shared[number(barrier)] != number(fetched) & 1)


def put(buffer: tl.tensor, width: int, targets: tl.tensor, size: tl.tensor, mask: tl.tensor, hopper: bool) -> None:
    for row, target in _rows(buffer, width, targets, size, mask):
        program.current.warp.writes.append(functools.partial(np.copyto, target, row.copy()))


def complete_stores(hopper: bool) -> None:
    complete(program.current.warp.reads)
    complete(program.current.warp.writes)


def load_vector(address: tl.tensor, mask: tl.tensor) -> np.ndarray:
    vectors = np.zeros((LANES, _VECTOR), np.uint8)
    for lane, source in _used(address, mask):
        vectors[lane] = memory(source, _VECTOR)
    return vectors


def store_vector(address: tl.tensor, mask: tl.tensor, vector: np.ndarray | tuple[tl.tensor, tl.tensor]) -> None:
    if not isinstance(vector, np.ndarray):
        vector = np.stack([by_lane(word) for word in vector], 1).view(np.uint8)
    for lane, target in _used(address, mask):
        memory(target, _VECTOR)[:] = vector[lane]


def _words(address: tl.tensor) -> np.ndarray:
    return program.current.shared[number(address) :][:_VECTOR].view(np.int32)


def read_words(address: tl.tensor) -> tuple[tl.tensor, ...]:
    return tuple(tensor(word, tl.int32) for word in _words(address).tolist())


def write_words(address: tl.tensor, words: tuple[tl.tensor, ...]) -> None:
    _words(address)[:] = [number(word) for word in words]


def read_numbers(address: tl.tensor, dtype: tl.dtype) -> tuple[tl.tensor]:
    """All of a lane's numbers in one tensor, which is as many times quicker."""
    vectors = program.current.shared[array(address)[:, None] + np.arange(_VECTOR)]
    return (tensor(widened(vectors.view(stored_as(dtype)), dtype), tl.float32),)


def as_vector(numbers: tuple[tl.tensor], dtype: tl.dtype) -> np.ndarray:
    return rounded(array(numbers[0]), dtype).view(np.uint8)
