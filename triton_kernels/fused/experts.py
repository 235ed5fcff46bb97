"""The launchers that bring tokens to their experts' matmuls, and the experts' outputs back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..device.state import Call, Need
from ..launch import chip_of, operands, scaled_rows
from ..launch.products import Epilogue
from ..launch.steps import run_call
from ..transports import rows, shards, sweeps
from . import arrivals
from .matmul import Ragged
from .product import Product, swept


class Layer(NamedTuple):
    """What is the same on every rank."""

    ranks: int
    max_tokens: int
    top_k: int
    capacity: int  # rows of a rank's experts
    width: int  # of the rows that travel
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def to_dispatch(self) -> Need:
        return Need(self.max_tokens * self.row_bytes, shards.counters_needed(self.capacity), self._length)

    def to_combine(self) -> Need:
        return Need(self.capacity * self.row_bytes, sweeps.counters_needed(1, self.width), self._length)

    @property
    def _length(self) -> int:
        return max(self.capacity, self.max_tokens * self.top_k, self.width)


def dispatch_matmul(
    call: Call,
    layer: Layer,
    tokens: torch.Tensor,
    sources: torch.Tensor,
    first_rows: torch.Tensor,
    ragged: Ragged,
    weights: arrivals.Weights,
    epilogues: Sequence[Epilogue],
    scales: int,
    gated: bool,
) -> arrivals.Results:
    """The rows of this rank's experts, and their products with as many of the first weights as a kernel takes."""
    matrix, sent = tokens.new_empty(layer.capacity, layer.width), operands.packed(tokens)
    left, epilogues = scaled_rows.unpacked(matrix, scales, epilogues)
    tables = (sources.data_ptr(), first_rows.data_ptr())
    source = rows.Source(layer.ranks, layer.max_tokens, layer.top_k, layer.row_bytes, *tables)
    given = (source, sent, matrix, weights, epilogues, ragged, layer.width - left.shape[1], gated)
    steps, products = arrivals.plan(chip_of(tokens.device), call, rows.ROUTED, *given)
    run_call(call, steps)
    return matrix, products


def matmul_combine(call: Call, layer: Layer, product: Product, places: torch.Tensor) -> torch.Tensor:
    """For each of this rank's tokens, the sum of its experts' rows of the products."""
    out = places.new_empty(len(places) // layer.top_k, layer.width, dtype=layer.dtype)
    # A warp locates a piece before it knows that there is none, so it must have an entry to read.
    addresses = (out.data_ptr(), (places if len(out) else call.state).data_ptr())
    target = sweeps.Target(sweeps.ROUTED, layer.ranks, len(out), layer.top_k, layer.row_bytes, *addresses)
    run_call(call, swept(chip_of(out.device), call, target, product))
    return out
