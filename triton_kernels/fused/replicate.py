"""The launchers of matmul and all-reduce, and of matmul and all-gather, whose results are replicated on all ranks."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..device.state import Call, Need
from ..launch import Chip, ceil_div, chip_of, operands, tuning
from ..launch.steps import Branch, Copy, Step, run_call
from ..transports import engine, partials
from ..transports.partials import Partials
from . import scatter
from .product import Product, as_matrix, pulled

_CHUNKS = 4  # the most matmuls in a slice that the copy engine gathers
# About what a fast and a slow link carry while one more flag goes round.
_ROUND_BYTES = {True: 1280 << 10, False: 128 << 10}


class Problem(NamedTuple):
    """What is the same on every rank, each of which has a product of `m` rows and `n` columns."""

    ranks: int
    m: int
    n: int
    dtype: torch.dtype
    reduction: str | None  # "sum" or "avg", or None to gather
    most_bytes: float | None = None  # of a slice, if the user has set a bound

    @property
    def row_bytes(self) -> int:
        return operands.row_bytes(self.n, self.dtype)

    def slice_rows(self) -> int:
        """A large product goes through the workspace some rows at a time."""
        most, step = int(self.most_bytes or tuning.SLICE_BYTES), 128 * self.ranks
        tallest = max(most // self.row_bytes // step, 1) * step
        count = 1 if self.m * self.row_bytes <= most else ceil_div(self.m, tallest)
        return min(ceil_div(self.m, count * step) * step, self.m)

    def requirements(self, chip: Chip) -> Need:
        """What a call needs, on any link."""
        rows = self.slice_rows()
        return Need(rows * self.row_bytes, partials.counters_needed(chip, rows, self.n), max(rows, self.n))


def takes_two_shots(fast_link: bool, problem: Problem) -> bool:
    """Whether a second round of flags is worth the bytes that it saves. It saves none between two ranks."""
    ranks = problem.ranks
    return problem.m * problem.row_bytes * (ranks - 1) * (ranks - 2) > _ROUND_BYTES[fast_link] * ranks


def plan_pull(chip: Chip, call: Call, problem: Problem, product: Product, out: torch.Tensor) -> list[Step]:
    """`out` is `[m, n]` for a reduction, and `[ranks, m, n]` for a gather."""
    ranks, m, n, dtype, reduction, _ = problem
    shots = "two_shots" if takes_two_shots(call.fast_link, problem) else "one_shot"
    way = shots if reduction else "gather_products"
    return pulled(chip, call, Partials(way, ranks, m, m, n, dtype, reduction == "avg"), product, out)


def _peers(call: Call) -> list[int]:
    """All ranks, from the next one on, so that no two read from the same at once."""
    return [(call.rank + distance) % call.ranks for distance in range(1, call.ranks + 1)]


def plan_engine_reduce(chip: Chip, call: Call, problem: Problem, product: Product, out: torch.Tensor) -> Iterator[Step]:
    """A pushed scatter, whose sums go to the one part of each slot that no peer writes, then a gather of those parts.

    `out` holds this rank's product in between. The ranks must divide its rows.
    """
    ranks, m, n, dtype, reduction, _ = problem
    inner = m // ranks
    size = inner * problem.row_bytes
    sums = as_matrix(call.slot[call.rank * size :], inner, n, dtype)
    scattered = scatter.Problem(1, ranks, inner, n, dtype, average=reduction == "avg")
    yield from scatter.plan_push(chip, call, scattered, product, out, sums)
    yield from (engine.offer(chip, call, 1), Branch.FORK)
    for owner in _peers(call):
        yield Copy(out.data_ptr() + owner * size, call.slots[owner] + owner * size, size)
    yield from (Branch.JOIN, engine.leave(chip, call))


def plan_engine_gather(chip: Chip, call: Call, problem: Problem, product: Product, out: torch.Tensor) -> Iterator[Step]:
    """Pull each chunk of rows while the next is computed. The rows of `out` lie as they do in a slot."""
    m, row_bytes, partial = problem.m, problem.row_bytes, as_matrix(call.slot, problem.m, problem.n, problem.dtype)
    unit = tuning.candidates(chip, 2)[0]
    height = max(ceil_div(m, unit.m * _CHUNKS), chip.multiprocessors // ceil_div(problem.n, unit.n)) * unit.m
    yield engine.await_slots(chip, call)
    for chunk, start in enumerate(range(0, m, height), 1):
        stop = min(start + height, m)
        yield product.rows(start, stop).by_library(partial[start:stop])
        yield from (engine.offer(chip, call, chunk), Branch.FORK)
        for peer in _peers(call):
            target = out.data_ptr() + peer * out.stride(0) * out.itemsize + start * row_bytes
            yield Copy(target, call.slots[peer] + start * row_bytes, (stop - start) * row_bytes)
    yield from (Branch.JOIN, engine.leave(chip, call))


def slices(engine_bytes: float, problem: Problem) -> Iterator[tuple[int, int, bool]]:
    """Where each slice starts and stops, and whether the copy engine moves it."""
    height, owners = problem.slice_rows(), problem.ranks if problem.reduction else 1
    for start in range(0, problem.m, height):
        stop = min(start + height, problem.m)
        inner = (stop - start) // owners
        if inner and inner * problem.row_bytes >= engine_bytes:
            yield start, start + inner * owners, True
            start += inner * owners  # the few rows that the ranks do not divide are a slice of their own
        if start < stop:
            yield start, stop, False


def _run_slice(chip: Chip, call: Call, problem: Problem, product: Product, out: torch.Tensor, by_engine: bool) -> None:
    ranks, m, n, dtype, reduction, _ = problem
    plan = plan_pull if not by_engine else plan_engine_reduce if reduction else plan_engine_gather
    packed = out
    if by_engine and out.stride(-2) * dtype.itemsize != problem.row_bytes:
        packed = operands.empty_matrix(ranks * m, n, out).unflatten(0, (ranks, m))
    run_call(call, plan(chip, call, problem, product, packed))
    if packed is not out:
        out.copy_(packed)


def matmul_replicate(call: Call, problem: Problem, product: Product, side_by_side: bool = False) -> torch.Tensor:
    """All ranks' products, reduced or gathered. Nothing may be empty."""
    (ranks, m, n, dtype, reduction, _), like = problem, product.terms[0][0]
    if reduction:
        out = result = operands.empty_matrix(m, n, like, dtype)
    else:
        result = operands.empty_matrix(ranks * m, n, like, dtype)
        out = result.unflatten(0, (m, ranks)).transpose(0, 1) if side_by_side else result.unflatten(0, (ranks, m))
    for start, stop, by_engine in slices(call.engine_bytes, problem):
        part, rows = problem._replace(m=stop - start), product.rows(start, stop)
        _run_slice(chip_of(like.device), call, part, rows, out[..., start:stop, :], by_engine)
    return result.contiguous().view(m, ranks * n) if side_by_side else result.contiguous()
