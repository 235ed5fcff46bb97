"""What the two matmul kernels share: the order of tiles, a step of the product, and the epilogue."""

import triton
import triton.language as tl

from . import ptx


@triton.jit
def grouped(index: tl.tensor, rows: tl.tensor, columns: tl.tensor, group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `index`-th cell of a grid that is swept `group` rows at a time, so that a wave shares operands in L2."""
    first = index // (group * columns) * group
    height = tl.minimum(rows - first, group)
    within = index - first * columns
    return first + within % height, within // height


@triton.jit
def pick(
    index: tl.tensor,
    second_from: tl.tensor,
    third_from: tl.tensor,
    first: tl.tensor_descriptor,
    second: tl.tensor_descriptor | None,
    third: tl.tensor_descriptor | None,
) -> tuple[tl.tensor_descriptor, tl.tensor]:
    """Of up to three matrices laid end to end, the one that holds block `index`, and the block's index within it."""
    chosen = first
    within = index
    if second is not None:  # noqa: SIM102 - decided at compile time, unlike the test inside
        if index >= second_from:
            chosen = second
            within = index - second_from
    if third is not None:  # noqa: SIM102
        if index >= third_from:
            chosen = third
            within = index - third_from
    return chosen, within


@triton.jit
def step(
    total: tl.tensor,
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    depth: tl.tensor,
    transposed: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    """Add one block of the contraction to a tile. Descriptors read zeros past an edge, so nothing needs a mask."""
    left = a.load([row, depth])
    right = b.load([column, depth]).T if transposed else b.load([depth, column])
    return ptx.multiply(left, right, total, precision)


@triton.jit
def _entries(vectors: tl.tuple, which: tl.tensor, indices: tl.tensor, neutral: tl.constexpr) -> tl.tensor:
    """Read the vector of matrix `which`. Each is a pointer, a length and a stride, and is neutral past its length."""
    pointer, length, stride = vectors[0]
    for other in tl.static_range(1, len(vectors)):
        if which == other:
            pointer, length, stride = vectors[other]
    return tl.load(pointer + indices.to(tl.int64) * stride, indices < length, neutral).to(tl.float32)


@triton.jit
def store(
    c: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    total: tl.tensor,
    row_scales: tl.tuple | None = None,
    column_scales: tl.tuple | None = None,
    biases: tl.tuple | None = None,
    which: tl.tensor = 0,
    addend: tl.tensor_descriptor | None = None,
    kept: tl.tensor_descriptor | None = None,
) -> None:
    """Apply the epilogue and store a tile, in halves, which leaves shared memory for one more stage of loads."""
    half: tl.constexpr = total.shape[1] // 2
    if row_scales is not None:
        total *= _entries(row_scales, which, row + tl.arange(0, total.shape[0]), 1.0)[:, None]
    halves = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, half)), (0, 2, 1)))
    for index in tl.static_range(2):
        part, start = halves[index], column + index * half
        if column_scales is not None:
            part *= _entries(column_scales, which, start + tl.arange(0, half), 1.0)[None, :]
        if biases is not None:
            part += _entries(biases, which, start + tl.arange(0, half), 0.0)[None, :]
        if addend is not None:
            part += addend.load([row, start]).to(tl.float32)
        c.store([row, start], ptx.round_to(part, c.dtype))
        if kept is not None:
            kept.store([row, start], ptx.round_to(part, c.dtype))
