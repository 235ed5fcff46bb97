"""The launcher of an all-gather whose matmuls contract over the gathered rows.

To its peers it is the gather of `gather.py`. Every tile needs every row, so each program walks the rows in the order of
their arrival, and waits for them during its first tile only.
"""

from collections.abc import Sequence

import torch

from ..device.state import Call
from ..launch import Chip, Launch, operands, tuning
from ..launch.products import Epilogue, multiply
from ..launch.steps import Step, run_call
from ..launch.tuning import Tile
from ..transports import Transport
from . import gather, matmul


def plan(
    chip: Chip,
    call: Call,
    tile: Tile,
    outer: int,
    shard: torch.Tensor,
    weights: Sequence[torch.Tensor],
    weight_first: bool,
    gathered: torch.Tensor,
    products: Sequence[torch.Tensor],
) -> list[Step]:
    def beside(transport: Transport) -> Launch:
        return matmul.over_rows(chip, tile, call, transport, gathered, weights, products, weight_first)

    return gather.gathering(chip, call, outer, shard, gathered, 1, sum(weight.shape[1] for weight in weights), beside)


def all_gather_contract(
    call: Call, shard: torch.Tensor, weights: Sequence[torch.Tensor], weight_first: bool
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Gather `[outer, inner, k]` shards into `G`, and give `G.T @ W`, or `W.T @ G` if `weight_first`.

    There are one to three weights, each with the rows of `G`. Nothing may be empty.
    """
    outer, inner, k = shard.shape
    chip, widths = gather.usable_chip(call, shard), tuple([weight.shape[1] for weight in weights])
    if not chip.multiplies(shard.dtype) or shard.itemsize == 1:  # tensor cores read float8 only along the contraction
        gathered, _ = gather.all_gather_matmul(call, shard, [], [])
        terms = [(weight.T, gathered) if weight_first else (gathered.T, weight) for weight in weights]
        return gathered, [multiply([term], Epilogue(shard.dtype)) for term in terms]
    rows = operands.packed(shard.flatten(0, 1))
    gathered = operands.empty_matrix(outer * call.ranks * inner, k, shard)
    products = [operands.empty_matrix(*((n, k) if weight_first else (k, n)), shard) for n in widths]
    tile = tuning.choose_tile(chip, shard.itemsize, k, widths)
    run_call(call, plan(chip, call, tile, outer, rows, weights, weight_first, gathered, products))
    return gathered, [product.contiguous() for product in products]
