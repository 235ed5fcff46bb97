"""Elementwise steps on the experts' rows, which take time only for those that are in use.

`ends` says where each expert's rows end. With no `stream`, a function runs in plain PyTorch, on all rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import silu

from ..device import epilogue, ptx
from ..launch import Aligned, Build, Launch, ceil_div, chip_of, operands, steps

_HEIGHT, _WIDTH = tl.constexpr(4), tl.constexpr(256)  # of a tile
_PROGRAMS = 16  # on each SM


@triton.jit
def _width(matrix: tl.tuple) -> tl.tensor:
    """Each matrix is an `Aligned`."""
    return matrix.vectors * (128 // matrix.matrix.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _cells(matrix: tl.tuple, tile: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """A tile is its first row, the end of all rows, and its first column."""
    rows, columns = tile[0] + tl.arange(0, _HEIGHT)[:, None], tile[2] + tl.arange(0, _WIDTH)[None, :]
    pitch = matrix.pitch * (128 // matrix.matrix.dtype.element_ty.primitive_bitwidth)
    return matrix.matrix + rows.to(tl.int64) * pitch + columns, (rows < tile[1]) & (columns < _width(matrix))


@triton.jit
def _read(matrix: tl.tuple, tile: tl.tuple) -> tl.tensor:
    cells, mask = _cells(matrix, tile)
    return tl.load(cells, mask, 0.0).to(tl.float32)


@triton.jit
def _write(matrix: tl.tuple, tile: tl.tuple, values: tl.tensor) -> None:
    cells, mask = _cells(matrix, tile)
    tl.store(cells, ptx.round_to(values, matrix.matrix.dtype.element_ty), mask)


@triton.jit
def _gate(matrices: tl.tuple, tile: tl.tuple) -> None:
    _write(matrices[2], tile, epilogue.swiglu(_read(matrices[0], tile), _read(matrices[1], tile)))


@triton.jit
def _gate_backward(matrices: tl.tuple, tile: tl.tuple) -> None:
    gate, up, grad = _read(matrices[0], tile), _read(matrices[1], tile), _read(matrices[2], tile)
    sigmoid = 1.0 / (1.0 + tl.exp(-gate))
    _write(matrices[3], tile, grad * up * sigmoid * (1.0 + gate * (1.0 - sigmoid)))
    _write(matrices[4], tile, grad * gate * sigmoid)


@triton.jit
def each_tile(matrices: tl.tuple, ends: tl.tensor, last: tl.int32, step: tl.constexpr) -> None:
    used, across = tl.load(ends + last), tl.cdiv(_width(matrices[0]), _WIDTH)
    for index in range(tl.program_id(0), tl.cdiv(used, _HEIGHT) * across, tl.num_programs(0)):
        step(matrices, (index // across * _HEIGHT, used, index % across * _WIDTH))


@triton.jit
def clear_rows(matrices: tl.tuple, ends: tl.tensor, last: tl.int32) -> None:
    matrix = matrices[0]
    for row in range(tl.load(ends + last) + tl.program_id(0) * _HEIGHT, matrix.rows, tl.num_programs(0) * _HEIGHT):
        for column in range(0, _width(matrix), _WIDTH):
            _write(matrix, (row, matrix.rows, column), tl.full((_HEIGHT, _WIDTH), 0.0, tl.float32))


@triton.jit
def weigh_rows(matrices: tl.tuple, ends: tl.tensor, last: tl.int32, vectors: tl.tuple) -> None:
    row_weights, sources, products = vectors
    used = tl.load(ends + last)
    for row in range(tl.program_id(0) * _HEIGHT, used, tl.num_programs(0) * _HEIGHT):
        rows, total = row + tl.arange(0, _HEIGHT), tl.full((_HEIGHT, _WIDTH), 0.0, tl.float32)
        weights = tl.load(row_weights + rows, rows < used, 0.0)[:, None]
        for column in range(0, _width(matrices[0]), _WIDTH):
            tile = (row, used, column)
            first, second = _read(matrices[0], tile), _read(matrices[1], tile)
            total += first * second
            _write(matrices[2], tile, first * weights)
            _write(matrices[3], tile, second * weights)
        tl.store(products + tl.load(sources + rows, rows < used, 0), tl.sum(total, 1), rows < used)


def launch_on(kernel: Any, matrices: Sequence[Tensor], ends: Tensor, *rest: Any, step: Any = None) -> Launch:
    (rows, width), size, chip = matrices[0].shape, matrices[0].itemsize, chip_of(ends.device)
    described = tuple(Aligned(each, rows, width * size // 16, each.stride(0) * size // 16) for each in matrices)
    tiles = ceil_div(rows, _HEIGHT.value) * ceil_div(width, _WIDTH.value)
    programs = min(tiles, chip.multiprocessors * (_PROGRAMS if chip.capability else 1))
    arguments = (described, ends, len(ends) - 1, *rest)
    return Launch(kernel, programs, arguments, (step,) if step else (), Build(4), (matrices[0].dtype,))


def _fits(matrix: Tensor, stream: int | None) -> bool:
    return stream is not None and matrix.shape[1] * matrix.itemsize % 16 == 0


def _run(launch: Launch, stream: Any) -> None:
    steps.run([launch], launch.arguments[1].device, stream)


def is_used(rows: int, ends: Tensor) -> Tensor:
    return torch.arange(rows, device=ends.device) < ends[-1]


def clear_unused(matrix: Tensor, ends: Tensor, stream: int | None) -> Tensor:
    """Of a contiguous matrix, in place."""
    if not _fits(matrix, stream):
        return matrix.masked_fill_(~is_used(len(matrix), ends)[:, None], 0)
    _run(launch_on(clear_rows, [matrix], ends), stream)
    return matrix


def _halves(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    return parts if parts[1:] else parts[0].chunk(2, 1)


def swiglu(parts: Sequence[Tensor], ends: Tensor, stream: int | None) -> Tensor:
    """`silu(gate) * up`, where the two are given apart or side by side."""
    gate, up = _halves(parts)
    out = gate.new_empty(gate.shape)
    if not _fits(gate, stream):
        return torch.mul(silu(gate.float()), up, out=out)
    _run(launch_on(each_tile, [operands.aligned(gate), operands.aligned(up), out], ends, step=_gate), stream)
    return out


def swiglu_backward(grad: Tensor, parts: Sequence[Tensor], ends: Tensor, stream: int | None) -> list[Tensor]:
    grads = [part.new_empty(part.shape) for part in parts]
    (gate, up), (gate_grad, up_grad) = _halves(parts), _halves(grads)
    if _fits(gate, stream):
        matrices = [*map(operands.aligned, (gate, up, grad)), gate_grad, up_grad]
        _run(launch_on(each_tile, matrices, ends, step=_gate_backward), stream)
    else:
        gate_grad.copy_(torch.ops.aten.silu_backward(grad.float() * up, gate.float()))
        up_grad.copy_(silu(gate.float()) * grad)
    return grads


def weigh(
    first: Tensor, second: Tensor, row_weights: Tensor, sources: Tensor, ends: Tensor, stream: int | None
) -> list[Tensor]:
    """Both matrices with each row times its weight, and for each of all ranks' choices the dot product of its rows."""
    results = [first.new_empty(first.shape), first.new_empty(first.shape), torch.zeros_like(row_weights)]
    if _fits(first, stream):
        matrices = [operands.aligned(first), operands.aligned(second), *results[:2]]
        _run(launch_on(weigh_rows, matrices, ends, (row_weights, sources, results[2])), stream)
        return results
    for matrix, out in zip((first, second), results, strict=False):
        torch.mul(matrix, row_weights[: len(first), None], out=out)
    used = is_used(len(first), ends)
    results[2].index_add_(0, sources[: len(first)].where(used, 0), (first.float() * second).sum(1).where(used, 0))
    return results
