"""The launchers of the low-latency collectives, and of the residual add and RMSNorm that may follow an all-reduce."""

from typing import NamedTuple

import torch

from ..device.state import Call, Need
from ..launch import TRITON_DTYPES, Build, Chip, Launch, ceil_div, chip_of, steps
from .packet_kernels import (
    DEAL,
    GATHER,
    JOIN,
    ONE_SHOT,
    RUN,
    RUN_BYTES,
    SCATTER,
    TWO_SHOT,
    add_and_normalize,
    exchange_packets,
)

WORD = 8  # bytes of data in a packet. Rows are whole words.
LONGEST_NORM = 8192 * WORD  # in bytes

_PACKETS = 8192  # that a program holds in its registers
_LANES = 128  # of a program that need not hold a whole row
# The data that a link carries in the time of one more shot.
_SHOT_BYTES = 16 << 10


class Norm(NamedTuple):
    """An RMSNorm that scales by `weight + weight_offset`."""

    residual: torch.Tensor | None
    weight: torch.Tensor  # in the rows' dtype, or in float32
    epsilon: float
    weight_offset: float = 0.0


class NormArguments(NamedTuple):
    """A norm as its kernels take it: three addresses, two numbers and two constants."""

    residual: int = 0
    weight: int = 0
    normed: int = 0
    epsilon: float = 0.0
    weight_offset: float = 0.0
    weight_dtype: torch.dtype | None = None  # by default the rows'
    adds: bool = True

    @classmethod
    def of(cls, norm: Norm, normed: torch.Tensor) -> "NormArguments":
        residual, weight, epsilon, offset = norm
        addresses = (0 if residual is None else residual.data_ptr(), weight.data_ptr(), normed.data_ptr())
        return cls(*addresses, epsilon, offset, weight.dtype, residual is not None)

    def constants(self, dtype: torch.dtype) -> tuple[object, bool]:
        return TRITON_DTYPES[self.weight_dtype or dtype], self.adds


class Exchange(NamedTuple):
    """What is the same on every rank: each sends each other `rows` rows, or in two shots a share of them, twice."""

    way: int
    ranks: int
    rows: int
    words: int
    average: bool = False

    @classmethod
    def gather(cls, ranks: int, rows: int, row_bytes: int) -> "Exchange":
        return cls(GATHER.value, ranks, rows, row_bytes // WORD)

    @classmethod
    def scatter(cls, ranks: int, rows: int, row_bytes: int, average: bool) -> "Exchange":
        return cls(SCATTER.value, ranks, rows, row_bytes // WORD, average)

    @classmethod
    def all_to_all(cls, ranks: int, rows: int, row_bytes: int, joins: bool) -> "Exchange":
        return cls((JOIN if joins else DEAL).value, ranks, rows, row_bytes // WORD)

    @classmethod
    def all_reduce(cls, ranks: int, rows: int, row_bytes: int, average: bool) -> "Exchange":
        way = TWO_SHOT if takes_two_shots(ranks, rows * row_bytes) else ONE_SHOT
        return cls(way.value, ranks, rows, row_bytes // WORD, average)

    @property
    def parts(self) -> int:
        return self.ranks if self.way == TWO_SHOT.value else 1

    @property
    def widest(self) -> int:
        return _PACKETS >> (self.ranks - 1).bit_length()

    def cut(self, whole_rows: bool) -> tuple[int, int]:
        """The words in a part of a piece, and the pieces in a row.

        Only some ranks may fuse a norm. That does not change a packet's place in one shot, and must not in two.
        """
        chunks = ceil_div(self.words, self.parts * (self.widest if whole_rows or self.parts > 1 else _LANES))
        return ceil_div(self.words, self.parts * chunks) if self.parts > 1 or whole_rows else _LANES, chunks

    def requirements(self) -> Need:
        span, chunks = self.cut(whole_rows=False)
        packets = self.rows * (2 * span * chunks if self.parts > 1 else self.words)
        return Need(2 * self.ranks * ceil_div(packets, RUN.value) * RUN_BYTES.value, 0, packets)


def takes_two_shots(ranks: int, size: int) -> bool:
    """Whether a second shot is worth the bytes that it saves. It saves none between two ranks."""
    return size * (ranks - 1) * (ranks - 2) > _SHOT_BYTES * ranks


def first_words(call_count: int, slot: torch.Tensor, ranks: int) -> list[int]:
    """Of each rank's first packet of the next call, or 0 if that is not in `slot` yet."""
    return slot[: 2 * ranks * RUN_BYTES.value].view(torch.int64).view(2, ranks, -1)[call_count % 2, :, 0].tolist()


def _block(lanes: int, per_thread: int) -> tuple[int, int]:
    """A block that holds this many lanes, and its warps."""
    block = 1 << max(lanes - 1, 31).bit_length()
    return block, min(max(block // (32 * per_thread), 1), 16)


def exchanging(
    chip: Chip,
    call: Call,
    exchange: Exchange,
    source: torch.Tensor,
    out: torch.Tensor,
    norm: NormArguments | None = None,
) -> Launch:
    way, ranks, rows, words, average = exchange
    span, chunks = exchange.cut(whole_rows=bool(norm))
    block, warps = _block(span, per_thread=1)
    memory = (call.state, source.data_ptr(), out.data_ptr(), *(norm or NormArguments())[:5])
    arguments = (*memory, call.signature, call.timeout_ns, words, span, chunks, ranks if average else 1)
    dtype = None if way in (GATHER.value, DEAL.value, JOIN.value) else TRITON_DTYPES[source.dtype]
    of_norm = norm.constants(source.dtype) if norm else (None, False)
    constants = (call.rank, call.mirrored, way, ranks, block, dtype, bool(norm), *of_norm, chip.hopper)
    return Launch(exchange_packets, rows * chunks, arguments, constants, Build(warps, launch_pdl=chip.hopper))


def _in_words(tensor: torch.Tensor) -> torch.Tensor:
    aligned = tensor.is_contiguous() and tensor.data_ptr() % WORD == 0
    return tensor if aligned else tensor.clone(memory_format=torch.contiguous_format)


def _norm_in_words(norm: Norm) -> Norm:
    residual = None if norm.residual is None else _in_words(norm.residual)
    return norm._replace(residual=residual, weight=_in_words(norm.weight))


def swap(call: Call, exchange: Exchange, source: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The collective's result, in this shape. Nothing may be empty."""
    out, source = source.new_empty(shape), _in_words(source)
    steps.run([exchanging(chip_of(out.device), call, exchange, source, out)], out.device, call.stream)
    return out


def reduce_and_normalize(call: Call, exchange: Exchange, source: torch.Tensor, norm: Norm) -> list[torch.Tensor]:
    """The all-reduce plus any residual, and the RMSNorm of that."""
    if exchange.cut(whole_rows=True)[1] > 1:
        return normalize(swap(call, exchange, source, source.shape), norm, call.stream)
    source, norm = _in_words(source), _norm_in_words(norm)
    hidden, normed = torch.empty_like(source), torch.empty_like(source)
    fused = NormArguments.of(norm, normed)
    steps.run([exchanging(chip_of(source.device), call, exchange, source, hidden, fused)], source.device, call.stream)
    return [hidden, normed]


def normalizing(hidden: int, norm: NormArguments, rows: int, words: int, dtype: torch.dtype) -> Launch:
    """`hidden` is the address of the rows, to which it adds any residual."""
    block, warps = _block(words, per_thread=4)
    constants = (block, TRITON_DTYPES[dtype], *norm.constants(dtype))
    return Launch(add_and_normalize, rows, (hidden, hidden, *norm[:5], words), constants, Build(warps))


def normalize(total: torch.Tensor, norm: Norm, stream: int) -> list[torch.Tensor]:
    """The same results from the all-reduce's, which they may overwrite."""
    hidden, norm = _in_words(total), _norm_in_words(norm)
    normed, (rows, n) = torch.empty_like(hidden), hidden.shape
    words = n * hidden.itemsize // WORD
    launch = normalizing(hidden.data_ptr(), NormArguments.of(norm, normed), rows, words, hidden.dtype)
    steps.run([launch], hidden.device, stream)
    return [hidden, normed]
