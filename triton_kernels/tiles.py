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
def store(c: tl.tensor_descriptor, row: tl.tensor, column: tl.tensor, total: tl.tensor) -> None:
    """Store a tile in halves, which leaves shared memory for one more stage of loads."""
    half: tl.constexpr = total.shape[1] // 2
    left, right = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, half)), (0, 2, 1)))
    c.store([row, column], ptx.round_to(left, c.dtype))
    c.store([row, column + half], ptx.round_to(right, c.dtype))
