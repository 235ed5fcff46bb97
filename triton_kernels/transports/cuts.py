"""Cut a row into pieces of whole cache lines, whose widths differ by one line at most.

All warps would reach a short last piece together, and leave the link idle.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..launch import ceil_div

_LINE = tl.constexpr(128)  # bytes


class Cut(NamedTuple):
    pieces: tl.int32
    width: tl.int32  # in bytes
    wider: tl.int32  # so many of the first pieces have one more line


def cut(size: int, widest: int) -> Cut:
    pieces = ceil_div(size, widest)
    lines, wider = divmod(ceil_div(size, _LINE.value), max(pieces, 1))
    return Cut(pieces, max(lines, 1) * _LINE.value, wider)


@triton.jit
def start_of(cut: Cut, piece: tl.tensor) -> tl.tensor:
    return piece * cut.width + tl.minimum(piece, cut.wider) * _LINE


@triton.jit
def span_of(cut: Cut, piece: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A piece's first byte and its length, in a row of this size."""
    start = start_of(cut, piece)
    return start, tl.minimum(size - start, cut.width + tl.where(piece < cut.wider, _LINE, 0))


@triton.jit
def piece_at(cut: Cut, byte: tl.tensor) -> tl.tensor:
    return tl.maximum(byte // (cut.width + _LINE), (byte - cut.wider * _LINE) // cut.width)
