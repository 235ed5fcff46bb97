"""The launchers of the low-latency collectives, and of the residual add and RMSNorm that may follow an all-reduce."""

from typing import NamedTuple

import torch

from ..device.state import Call, Need
from ..launch import TRITON_DTYPES, Build, Chip, Launch, ceil_div, chip_of, steps
from .packet_kernels import GATHER, ONE_SHOT, RUN, RUN_BYTES, SCATTER, TWO_SHOT, add_and_normalize, exchange_packets

WORD = 8  # bytes of data in a packet. Rows are whole words.
LONGEST_NORM = 8192 * WORD  # in bytes

_PACKETS = 8192  # that a program holds in its registers
_LANES = 128  # of a program that need not hold a whole row
# The data that a link carries in the time of one more shot.
_SHOT_BYTES = 16 << 10


class Norm(NamedTuple):
    residual: torch.Tensor
    weight: torch.Tensor
    epsilon: float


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
    chip: Chip, call: Call, exchange: Exchange, source: torch.Tensor, out: torch.Tensor, norm: tuple[float, ...] = ()
) -> Launch:
    """To fuse a `norm`, give the addresses of its residual, its weight and its result, and then its epsilon."""
    way, ranks, rows, words, average = exchange
    span, chunks = exchange.cut(whole_rows=bool(norm))
    block, warps = _block(span, per_thread=1)
    memory = (call.state, source.data_ptr(), out.data_ptr(), *(norm or (0, 0, 0, 0.0)))
    arguments = (*memory, call.signature, call.timeout_ns, words, span, chunks, ranks if average else 1)
    dtype = None if way == GATHER.value else TRITON_DTYPES[source.dtype]
    constants = (call.rank, call.mirrored, way, ranks, block, dtype, bool(norm), chip.hopper)
    return Launch(exchange_packets, rows * chunks, arguments, constants, Build(warps, launch_pdl=chip.hopper))


def _in_words(tensor: torch.Tensor) -> torch.Tensor:
    aligned = tensor.is_contiguous() and tensor.data_ptr() % WORD == 0
    return tensor if aligned else tensor.clone(memory_format=torch.contiguous_format)


def swap(call: Call, exchange: Exchange, source: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The collective's result, in this shape. Nothing may be empty."""
    out, source = source.new_empty(shape), _in_words(source)
    steps.run([exchanging(chip_of(out.device), call, exchange, source, out)], out.device, call.stream)
    return out


def reduce_and_normalize(call: Call, exchange: Exchange, source: torch.Tensor, norm: Norm) -> list[torch.Tensor]:
    """The all-reduce plus the residual, and the RMSNorm of that."""
    if exchange.cut(whole_rows=True)[1] > 1:
        return normalize(swap(call, exchange, source, source.shape), norm, call.stream)
    source, residual, weight = _in_words(source), _in_words(norm.residual), _in_words(norm.weight)
    hidden, normed = torch.empty_like(source), torch.empty_like(source)
    fused = (residual.data_ptr(), weight.data_ptr(), normed.data_ptr(), norm.epsilon)
    steps.run([exchanging(chip_of(source.device), call, exchange, source, hidden, fused)], source.device, call.stream)
    return [hidden, normed]


def normalizing(addresses: list[int], epsilon: float, rows: int, words: int, dtype: torch.dtype) -> Launch:
    block, warps = _block(words, per_thread=4)
    return Launch(add_and_normalize, rows, (*addresses, epsilon, words), (block, TRITON_DTYPES[dtype]), Build(warps))


def normalize(total: torch.Tensor, norm: Norm, stream: int) -> list[torch.Tensor]:
    """The same results from the all-reduce's, which they may overwrite."""
    hidden, residual, weight = _in_words(total), _in_words(norm.residual), _in_words(norm.weight)
    normed, (rows, n) = torch.empty_like(hidden), hidden.shape
    addresses = [each.data_ptr() for each in (hidden, hidden, residual, weight, normed)]
    launch = normalizing(addresses, norm.epsilon, rows, n * hidden.itemsize // WORD, hidden.dtype)
    steps.run([launch], hidden.device, stream)
    return [hidden, normed]
