"""The launcher of matmul and reduce-scatter."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from . import operands, tuning
from .launch import Chip, Launch, chip_of, describe
from .operands import MAX_OPERANDS, ceil_div
from .scatter_kernels import scatter_matmul, sum_pulled, sum_pushed
from .state import ARRIVED, Call
from .steps import Await, Branch, Copy, Step, run
from .tuning import Tile


class Problem(NamedTuple):
    """What is the same on every rank: the product has `outer * ranks * inner` rows and `n` columns."""

    outer: int
    ranks: int
    inner: int
    n: int
    dtype: torch.dtype
    average: bool

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.outer, self.ranks, self.inner, self.n

    @property
    def m(self) -> int:
        return self.outer * self.ranks * self.inner

    @property
    def vectors(self) -> int:
        return operands.row_vectors(self.n, self.dtype)

    def tile(self, chip: Chip) -> Tile:
        return tuning.choose_tile(chip, self.dtype.itemsize, self.m, (self.n,))

    def requirements(self, tile: Tile) -> tuple[int, int]:
        """The slot's bytes and the flags that a call needs."""
        return self.m * self.vectors * 16, ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n)


Terms = Sequence[tuple[torch.Tensor, torch.Tensor]]


def _matmul(
    chip: Chip, tile: Tile, call: Call, terms: Terms, partial: torch.Tensor, order: tuple, push: bool
) -> Launch:
    (m, n), weights = partial.shape, [b for _, b in terms]
    blocks, columns = ceil_div(m, tile.m), ceil_div(n, tile.n)
    left = [describe(operands.aligned(a), tile.m, tile.k) for a, _ in terms]
    right, transposed = operands.describe_weights(weights, tile.k, [tile.n] * len(terms))
    ends = operands.block_ends([weight.shape[0] for weight in weights], tile.k)
    return Launch(
        scatter_matmul,
        min(chip.multiprocessors, blocks * columns),
        (
            *(call.state, *operands.three(left), *operands.three(right), describe(partial, tile.m, tile.n // 2)),
            *(blocks, columns, *ends, *order, call.signature, call.timeout_ns),
        ),
        (tile.m, tile.n, tile.k, transposed, operands.precision(partial.dtype), push, chip.hopper),
        tuning.matmul_build(chip, tile, partial.itemsize, early=False),
    )


def plan_pull(chip: Chip, tile: Tile, call: Call, problem: Problem, terms: Terms, out: torch.Tensor) -> list[Step]:
    outer, ranks, inner, n, dtype, average = problem
    partial = call.slot.view(dtype).as_strided((problem.m, n), (out.stride(0), 1))
    own_group = ceil_div(2048 // tile.m, ranks)  # blocks of each rank's rows in one sweep over the columns
    order = (0, min(outer * ranks, ceil_div(problem.m, tile.m)), own_group * ranks)
    span = inner // tile.m if inner % tile.m == 0 else ceil_div(inner - 1, tile.m) + 1
    piece_rows = min(tile.m, (4096 if ranks > 4 else 8192) // (tile.n * dtype.itemsize))
    columns = ceil_div(n, tile.n)
    total = Launch(
        sum_pulled,
        # One program fits beside each of the matmul's. The others start as it ends, and share what is left.
        min(3 * chip.multiprocessors, ceil_div(inner, piece_rows) * outer * columns),
        (
            *(call.state, out, call.rank, outer, inner, problem.vectors, span, columns),
            *(own_group, ranks if average else 1, call.signature, call.timeout_ns),
        ),
        (ranks, piece_rows, tile.m, tile.n, chip.hopper),
        tuning.companion_build(chip, early=True),
    )
    return [_matmul(chip, tile, call, terms, partial, order, push=False), total]


def _pushes(call: Call, problem: Problem, tile: Tile, first: int, group: int, partial: int) -> Iterator[Step]:
    """The copy engine's work: as each group of blocks is done, send its rows to our part of their owners' slots."""
    outer, ranks, inner, n, *_ = problem
    m, row_bytes = problem.m, problem.vectors * 16
    blocks = ceil_div(m, tile.m)
    for counter, position in enumerate(range(0, blocks, group)):
        height = min(group, blocks - position)
        yield Await(call.address(ARRIVED.value + counter), height * ceil_div(n, tile.n))
        start = (first + position) % blocks
        for low, high in ((start, min(start + height, blocks)), (0, start + height - blocks)):  # it may wrap around
            row, stop = low * tile.m, min(high * tile.m, m)
            while row < stop:
                segment, within = divmod(row, inner)
                count = min(inner - within, stop - row)
                o, owner = divmod(segment, ranks)
                if owner != call.rank:
                    sender = owner if call.mirrored else call.rank
                    target = call.slots[owner] + ((sender * outer + o) * inner + within) * row_bytes
                    yield Copy(target, partial + row * row_bytes, count * row_bytes)
                row += count


def plan_push(
    chip: Chip, tile: Tile, call: Call, problem: Problem, terms: Terms, partial: torch.Tensor, out: torch.Tensor
) -> list[Step]:
    outer, ranks, inner, n, _, average = problem
    blocks = ceil_div(problem.m, tile.m)
    # Start with the next rank's rows, so that ranks send to different peers, and end with our own, which stay here.
    first = (call.rank + 1) * inner // tile.m % blocks
    group = max(min(inner // tile.m, ceil_div(chip.multiprocessors, ceil_div(n, tile.n))), ceil_div(blocks, 32), 1)
    total = Launch(
        sum_pushed,
        min(4 * chip.multiprocessors, ceil_div(outer * inner * problem.vectors, 256)),
        (
            *(call.state, out, partial, call.rank, outer, inner * problem.vectors, ceil_div(blocks, group)),
            *(ranks if average else 1, call.signature, call.timeout_ns),
        ),
        (ranks,),
        tuning.companion_build(chip, early=False),
    )
    matmul = _matmul(chip, tile, call, terms, partial, (first, 1, group), push=True)
    return [Branch.FORK, matmul, *_pushes(call, problem, tile, first, group, partial.data_ptr()), Branch.JOIN, total]


def matmul_reduce_scatter(call: Call, tile: Tile, problem: Problem, terms: Terms) -> torch.Tensor:
    """This rank's rows of `sum(a @ b)` over the terms and the ranks. Nothing may be empty."""
    if len(terms) > MAX_OPERANDS:
        inputs, weights = zip(*terms[MAX_OPERANDS - 1 :], strict=True)
        terms = [*terms[: MAX_OPERANDS - 1], (torch.cat(inputs, dim=1), torch.cat(weights, dim=0))]
    like = terms[0][0]
    chip = chip_of(like.device)
    out = operands.empty_matrix(problem.outer * problem.inner, problem.n, like)
    if tuning.uses_copy_engine(chip, call.fast_link, problem.inner * problem.vectors * 16):
        steps = plan_push(chip, tile, call, problem, terms, operands.empty_matrix(problem.m, problem.n, like), out)
    else:
        steps = plan_pull(chip, tile, call, problem, terms, out)
    run(steps, like.device, like.dtype, call.stream)
    return out.contiguous()
