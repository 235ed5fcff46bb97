"""The launcher of all-gather and matmul."""

from collections.abc import Sequence

import torch

from . import operands
from .gather_kernels import gather_matmul, gather_rows
from .launch import Chip, Launch, chip_of, describe, run
from .operands import MAX_OPERANDS, ceil_div
from .state import Call
from .tuning import Tile, choose_tile, companion_build, matmul_build

_LEAST_BLOCK_ROWS = 32


def requirements(shard: torch.Tensor, ranks: int) -> tuple[int, int]:
    """The slot's bytes and the flags that a call needs. They depend on no weight, so all ranks get the same."""
    outer, inner, k = shard.shape
    rows = outer * inner
    return rows * operands.row_vectors(k, shard.dtype) * 16, ceil_div(rows * ranks, _LEAST_BLOCK_ROWS)


def launches(
    chip: Chip,
    tile: Tile,
    call: Call,
    outer: int,
    shard: torch.Tensor,
    weights: Sequence[torch.Tensor],
    gathered: torch.Tensor,
    products: Sequence[torch.Tensor],
) -> list[Launch]:
    m, k = gathered.shape
    inner = shard.shape[0] // outer
    vectors = operands.row_vectors(k, shard.dtype)
    piece_rows, words = (4, 2048) if vectors > 128 else (16, 256)
    transfer = Launch(
        gather_rows,
        min(chip.multiprocessors, ceil_div(m, piece_rows)),
        (
            *(call.state, shard.data_ptr(), gathered.data_ptr(), call.rank, call.ranks),
            *(outer, inner, vectors, call.signature, call.timeout_ns),
        ),
        (piece_rows, words, tile.m, chip.hopper),
        companion_build(chip, second=False),
    )
    right, transposed = operands.describe_weights(weights, tile)
    ends = operands.block_ends([weight.shape[1] for weight in weights], tile.n)
    # A group of rows waits for its last row, so it is no taller than a shard unless a wave needs more tiles.
    group = max(min(inner, 1024) // tile.m, ceil_div(chip.multiprocessors // 4, ends[-1]), 1)
    matmul = Launch(
        gather_matmul,
        min(chip.multiprocessors, ceil_div(m, tile.m) * ends[-1]),
        (
            *(call.state, describe(gathered, tile.m, tile.k), *operands.three(right)),
            *operands.three([describe(product, tile.m, tile.n // 2) for product in products]),
            *(m, ceil_div(call.rank * inner, tile.m), *ends, ceil_div(k, tile.k), group),
        ),
        (tile.m, tile.n, tile.k, transposed, operands.precision(shard.dtype), chip.hopper),
        matmul_build(chip, tile, shard.itemsize, second=True),
    )
    return [transfer, matmul]


def all_gather_matmul(
    call: Call, shard: torch.Tensor, weights: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Gather `[outer, inner, k]` shards into a matrix, and multiply it by each weight. Nothing may be empty."""
    outer, inner, k = shard.shape
    m = outer * call.ranks * inner
    chip = chip_of(shard.device)
    first, rest = weights[:MAX_OPERANDS], weights[MAX_OPERANDS:]
    widths = tuple(weight.shape[1] for weight in first)
    rows = operands.packed(shard.reshape(outer * inner, k))
    gathered = operands.empty_matrix(m, k, shard)
    products = [operands.empty_matrix(m, width, shard) for width in widths]
    tile = choose_tile(chip, shard.itemsize, m, widths)
    run(launches(chip, tile, call, outer, rows, first, gathered, products), shard.device, shard.dtype)
    return gathered, [product.contiguous() for product in products] + [gathered @ weight for weight in rest]
