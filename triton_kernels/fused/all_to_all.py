"""The launchers of an all-to-all and the matmul after it or before it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..device.state import Call, Need
from ..launch import Chip, chip_of, operands
from ..launch.products import Epilogue
from ..launch.steps import run_call
from ..transports import rows, shards, sweeps
from ..transports.packets import Exchange
from . import arrivals
from .product import Product, swept


class Chunks(NamedTuple):
    """What is the same on every rank: it sends each an `[outer, inner, width]` chunk of an `m` by `n` matrix."""

    ranks: int
    outer: int
    inner: int
    width: int
    dtype: torch.dtype
    by_columns: bool

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.ranks, self.outer, self.inner, self.width

    @property
    def m(self) -> int:
        return self.outer if self.by_columns else self.outer * self.ranks * self.inner

    @property
    def n(self) -> int:
        return self.inner * self.ranks * self.width if self.by_columns else self.width

    @property
    def rank_axis(self) -> int:
        return 2 if self.by_columns else 1

    @property
    def segment(self) -> int:
        """The bytes of a row that travel together."""
        return self.width * self.dtype.itemsize

    def joined(self, chunks: torch.Tensor) -> torch.Tensor:
        return chunks.movedim(0, self.rank_axis).reshape(self.m, self.n)

    def dealt(self, matrix: torch.Tensor) -> torch.Tensor:
        shape = list(self.shape[1:])
        shape.insert(self.rank_axis, self.ranks)
        return matrix.view(shape).movedim(self.rank_axis, 0)

    def in_packets(self, joins: bool) -> Exchange:
        rows, segments = (self.outer * self.inner, 1) if self.by_columns else (self.outer, self.inner)
        return Exchange.all_to_all(self.ranks, rows, segments * self.segment, joins)

    def requirements(self, chip: Chip | None = None) -> Need:
        """It is the same on any chip."""
        counters = max(shards.counters_needed(self.m), sweeps.counters_needed(self.m, self.n))
        return Need(self.m * self.n * self.dtype.itemsize, counters, max(self.m, self.n))


def all_to_all_matmul(
    call: Call, chunks: Chunks, sent: torch.Tensor, weights: Sequence[torch.Tensor], epilogues: Sequence[Epilogue]
) -> arrivals.Results:
    """The matrix of the chunks that arrive, and its products with as many of the first weights as a kernel takes."""
    chip, matrix = chip_of(sent.device), sent.new_empty(chunks.m, chunks.n)
    sent = operands.packed(sent.reshape(-1, chunks.width))
    source = rows.Source(chunks.ranks, chunks.outer, chunks.inner, chunks.segment)
    way = rows.BY_COLUMNS if chunks.by_columns else rows.BY_ROWS
    steps, products = arrivals.plan(chip, call, way, source, sent, matrix, weights, epilogues)
    run_call(call, steps)
    return matrix, products


def matmul_all_to_all(call: Call, chunks: Chunks, product: Product) -> torch.Tensor:
    """The chunks of all ranks' products that are for this one. Nothing may be empty."""
    out = product.terms[0][0].new_empty(chunks.shape, dtype=chunks.dtype)
    way = sweeps.BY_COLUMNS if chunks.by_columns else sweeps.BY_ROWS
    # A peer would not know which block of a grouped matmul holds a row.
    product = product._replace(serial=product.serial or (chunks.by_columns and product.terms[0][1].dim() == 3))
    target = sweeps.Target(way, chunks.ranks, chunks.outer, chunks.inner, chunks.segment, out.data_ptr())
    run_call(call, swept(chip_of(out.device), call, target, product))
    return out
