"""The launcher of matmul and reduce-scatter.

The product is cut into `outer * ranks` segments of `inner` rows, and segment `s` belongs to rank `s % ranks`. With bulk
copies, a rank *pulls* its rows from every slot. The copy engine *pushes* them to their owners' slots instead, as the
matmul finishes them in a private buffer, and a last kernel sums.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..device.state import Call, Need
from ..device.tiles import in_sequence
from ..launch import Chip, ceil_div, chip_of, operands, tuning
from ..launch.products import suits_cublas
from ..launch.steps import Await, Branch, Copy, Multiply, Step, run_call
from ..launch.tuning import Tile
from ..transports import engine, partials
from ..transports.partials import Partials
from .product import Product, pulled

_LONG_TRANSFER = 16 << 20  # bytes that take PCIe as long as the host takes for a call that it cannot replay
_LEAST_COLUMNS = 2048  # each slice reads the left operands again
Multiplies = Sequence[Multiply]


class Problem(NamedTuple):
    """What is the same on every rank: the product has `outer * ranks * inner` rows and `n` columns."""

    outer: int
    ranks: int
    inner: int
    n: int
    dtype: torch.dtype
    average: bool
    most_bytes: float | None = None  # of a slice, if the user has set a bound

    @property
    def m(self) -> int:
        return self.outer * self.ranks * self.inner

    @property
    def row_bytes(self) -> int:
        return operands.row_bytes(self.n, self.dtype)

    def slices(self) -> list["Problem"]:
        """A large product goes through the workspace some columns at a time."""
        column_bytes = self.m * self.dtype.itemsize
        most = self.most_bytes or max(tuning.SLICE_BYTES, _LEAST_COLUMNS * column_bytes)
        count = 1 if self.n * column_bytes <= most else ceil_div(self.n, max(int(most) // column_bytes // 256, 1) * 256)
        width = ceil_div(self.n, count * 256) * 256
        return [self._replace(n=min(width, self.n - start)) for start in range(0, self.n, width)]

    def requirements(self, chip: Chip) -> Need:
        m, n = self.m, (widest := self.slices()[0]).n
        return Need(m * widest.row_bytes, partials.counters_needed(chip, m, n), max(m, n))

    def partials(self, way: str) -> Partials:
        return Partials(way, self.ranks, self.m, self.inner, self.n, self.dtype, self.average)


def plan_pull(chip: Chip, call: Call, problem: Problem, product: Product, out: Tensor) -> list[Step]:
    return pulled(chip, call, problem.partials("scatter"), product, out)


def _sends(call: Call, problem: Problem, partial: Tensor, row: int, stop: int) -> Iterator[Step]:
    """Copy these rows of the product to this rank's part of their owners' slots."""
    (outer, ranks, inner, *_), row_bytes = problem, problem.row_bytes
    while row < stop:
        segment, within = divmod(row, inner)
        count = min(inner - within, stop - row)
        o, owner = divmod(segment, ranks)
        if owner != call.rank:
            sender = owner if call.mirrored else call.rank
            target = call.slots[owner] + ((sender * outer + o) * inner + within) * row_bytes
            yield Copy(target, partial.data_ptr() + row * row_bytes, count * row_bytes)
        row += count


def _push_tiles(
    chip: Chip, call: Call, tile: Tile, problem: Problem, product: Product, partial: Tensor
) -> Iterator[Step]:
    """One matmul, whose bands of blocks are sent as they are done."""
    blocks, columns = ceil_div(problem.m, tile.m), ceil_div(problem.n, tile.n)
    first = (call.rank + 1) * problem.inner // tile.m % blocks
    band = min(problem.inner // tile.m, ceil_div(chip.multiprocessors, columns))
    band = max(band, ceil_div(blocks, engine.COUNTERS))
    counting = engine.counting(chip, in_sequence(blocks, first, band))
    # A stream's wait has no deadline, so the matmul that it waits for must itself have no peer left to wait for.
    yield engine.await_slots(chip, call)
    yield Branch.FORK
    yield product.by_kernel(tile, partial).beside(chip, call, counting)
    counts = [min(band, blocks - position) * columns for position in range(0, blocks, band)]
    due = tuning.signalled(call.fast_link, product.itemsize, product.depth, len(counts))
    for since, until in itertools.pairwise([*due, len(counts)]):
        start, height = (first + since * band) % blocks, min(until * band, blocks) - since * band
        yield Await({engine.counter_address(call, counter): counts[counter] for counter in range(since, until)})
        yield from _sends(call, problem, partial, start * tile.m, min((start + height) * tile.m, problem.m))
        yield from _sends(call, problem, partial, 0, (start + height - blocks) * tile.m)  # if the bands wrap around


def _push_chunks(chip: Chip, call: Call, problem: Problem, product: Product, partial: Tensor) -> Iterator[Step]:
    """One cuBLAS matmul for each message."""
    segments = problem.outer * problem.ranks
    yield engine.await_slots(chip, call)
    for distance in range(1, segments + 1):
        segment = (call.rank + distance) % segments
        start, stop = segment * problem.inner, (segment + 1) * problem.inner
        yield product.rows(start, stop).by_library(partial[start:stop])
        if segment % problem.ranks != call.rank:
            yield Branch.FORK
            yield from _sends(call, problem, partial, start, stop)


def plan_push(
    chip: Chip, call: Call, problem: Problem, product: Product, partial: Tensor, out: Tensor, others: Multiplies = ()
) -> list[Step]:
    """Start with the next rank's rows, so that ranks send to different peers, and end with our own, which stay here.

    The `others`, independent matmuls, run after the product, while the copy engine is still sending it.
    """
    total = partials.in_bulk(chip, call.rank, problem.partials("sum_pushed"), 0, out, partial.data_ptr())
    total = total._replace(counted_words=engine.COUNTERS // 2)
    sending: list[Step]
    if product.serial:
        first = (call.rank + 1) * problem.inner
        sends = [*_sends(call, problem, partial, first, problem.m), *_sends(call, problem, partial, 0, first)]
        sending = [engine.await_slots(chip, call), product.by_library(partial), Branch.FORK, *sends]
    else:
        tile, ((a, b), *more_terms) = product.tile(chip), product.terms
        in_one_call = not more_terms and product.kept is None and suits_cublas(a, b, product.epilogue)
        chunked = in_one_call and tuning.multiplies_in_chunks(chip, tile, problem.inner, problem.n, product.depth)
        if chunked or not product.suits_kernel(chip):
            sending = list(_push_chunks(chip, call, problem, product, partial))
        else:
            sending = list(_push_tiles(chip, call, tile, problem, product.fitted(), partial))
    return [*sending, *others, Branch.JOIN, total.alone(chip, call)]


def _reduce(chip: Chip, call: Call, problem: Problem, product: Product, out: Tensor, others: Multiplies) -> None:
    message_bytes = problem.inner * problem.row_bytes
    if message_bytes >= call.engine_bytes:
        partial = operands.empty_matrix(problem.m, problem.n, out)
        is_long = message_bytes * problem.outer * (problem.ranks - 1) >= _LONG_TRANSFER
        inside, others = (others, ()) if is_long else ((), others)
        run_call(call, plan_push(chip, call, problem, product, partial, out, inside))
    else:
        run_call(call, plan_pull(chip, call, problem, product, out))
    for other in others:
        other.run()


def _shared_out(others: Multiplies, count: int) -> list[list[Multiply]]:
    """In `count` lists of about equal work."""
    shares: list[list[Multiply]] = [[] for _ in range(count)]
    for other in sorted(others, key=lambda other: -other.work):
        min(shares, key=lambda share: sum(each.work for each in share)).append(other)
    return shares


def matmul_reduce_scatter(call: Call, problem: Problem, product: Product, others: Multiplies = ()) -> Tensor:
    """This rank's rows of the sum of all ranks' products. Nothing may be empty.

    It also runs the `others`, independent matmuls that neither need its result nor are needed for it.
    """
    like, slices, start = product.terms[0][0], problem.slices(), 0
    out = operands.empty_matrix(problem.outer * problem.inner, problem.n, like, problem.dtype)
    product = product.fitted() if slices[1:] else product
    for part, share in zip(slices, _shared_out(others, len(slices)), strict=True):
        stop = start + part.n
        _reduce(chip_of(like.device), call, part, product.columns(start, stop), out[:, start:stop], share)
        start = stop
    return out.contiguous()
