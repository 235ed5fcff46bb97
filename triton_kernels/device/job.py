"""What the warps of the matmul share: its sizes, its operands, and the ring of stages between them."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from .epilogue import Extras
from .flags import CallInfo
from .hopper import Descriptor, Memory
from .tiles import Groups, Order

MOVERS = tl.constexpr(2)  # the transport's warps
LEAVERS = tl.constexpr(MOVERS.value + 2)  # the warps that use the state to the end
WHOLE_ROW = tl.constexpr(1 << 30)  # more bytes than any row has


@dataclass(frozen=True)
class Config:
    """What is compiled into the matmul."""

    m: int  # a tile's rows, and a panel's columns
    panels: int
    k: int
    stages: int
    chunk: int  # columns of the result that take as many bytes as a step
    left: tl.dtype
    right: tl.dtype
    result: tl.dtype
    sums_terms: bool  # several operands are terms of one product, and not weights side by side
    contracts_rows: bool  # the left operand is described as its transpose, whose rows the transport brings
    right_transposed: bool  # the right operands are described as their transposes
    result_transposed: bool
    promoted: bool
    grouped: bool  # the right operands are stacks of matrices, and the others are described as windows of rows
    block_scaled: bool
    gated: bool  # a tile has the same columns of two weights, and the one result is their SwiGLU


class Sizes(NamedTuple):
    """Operands are counted end to end: terms in steps, and weights in panels."""

    columns: tl.int32  # of tiles
    steps: tl.int32
    second_from: tl.int32
    third_from: tl.int32
    whole: tl.int32  # tiles that one program computes alone. The others are too few for a wave.
    shares: tl.int32  # programs that divide the steps of each of the others
    first_step: tl.int32 = 0  # the steps start with this one, whose bytes the transport brings first, and wrap around
    head: tl.int32 = 0  # bytes that come before a row of the left operand, and hold its scales


class Ring(NamedTuple):
    lefts: Memory
    rights: Memory
    filled: Memory  # a barrier for each stage
    emptied: Memory
    prepared: Memory  # the warps that multiply have done their part for the transport
    stored: Memory  # they have stored a tile
    noted: Memory  # the warp that publishes knows which
    buffers: tl.tensor
    notes: tl.tensor  # 32 bytes on the tile that starts in each stage, then on the one that is stored


class Job(NamedTuple):
    call: CallInfo
    params: tl.tuple
    order: Order
    sizes: Sizes
    groups: Groups
    lefts: tl.tuple
    rights: tl.tuple
    ring: Ring


class Results(NamedTuple):
    products: tl.tuple
    kept: tl.tuple  # this and the next have one entry or none
    scratch: tl.tuple
    extras: Extras


@triton.jit
def pick(matrices: tl.tuple, index: tl.tensor, sizes: Sizes) -> tuple[Descriptor, tl.tensor, tl.tensor]:
    """Of up to three matrices laid end to end: the one that holds block `index`, its number, and the block in it."""
    chosen, which, within = matrices[0], 0, index
    for other in tl.static_range(1, len(matrices)):
        start = sizes.second_from if other == 1 else sizes.third_from
        if index >= start:
            chosen, which, within = matrices[other], other, index - start
    return chosen, which, within


@triton.jit
def next_stage(stage: tl.tensor, parity: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    wraps = stage == config.stages - 1
    return tl.where(wraps, 0, stage + 1), tl.where(wraps, parity ^ 1, parity)


@triton.jit
def window(row: tl.tensor, end: tl.tensor, height: tl.constexpr, column: tl.tensor) -> tl.tuple:
    """A block's place in the window that ends with its group, so that TMA leaves out the next group's rows."""
    count = tl.minimum(end - row, height)
    return row + count, height - count, column
