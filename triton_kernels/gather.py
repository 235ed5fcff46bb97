"""The launcher of all-gather and matmul."""

from collections.abc import Iterator, Sequence

import torch

from . import operands, tuning
from .gather_kernels import gather_matmul, gather_rows
from .launch import Chip, Launch, ceil_div, chip_of, describe
from .operands import MAX_OPERANDS
from .state import ARRIVED, Call
from .steps import Branch, Copy, Step, Write, run
from .tuning import Tile

_LEAST_BLOCK_ROWS = 32


def requirements(shard: torch.Tensor, ranks: int) -> tuple[int, int]:
    """The slot's bytes and the flags that a call needs. They depend on no weight, so all ranks get the same."""
    outer, inner, k = shard.shape
    rows = outer * inner
    return rows * operands.row_vectors(k, shard.dtype) * 16, ceil_div(rows * ranks, _LEAST_BLOCK_ROWS)


def _pulls(call: Call, outer: int, inner: int, gathered: torch.Tensor) -> Iterator[Step]:
    """The copy engine's work, in the matmul's order. The flag counts rows from this rank's first, around the end."""
    size, address, flag = (
        inner * gathered.stride(0) * gathered.itemsize,
        gathered.data_ptr(),
        call.address(ARRIVED.value),
    )
    for distance in range(1, outer * call.ranks):
        segment = (call.rank + distance) % (outer * call.ranks)
        o, peer = divmod(segment, call.ranks)
        if peer != call.rank:
            yield Copy(address + segment * size, call.slots[peer] + o * size, size)
            yield Write(flag, (distance + 1) * inner)


def plan(
    chip: Chip,
    tile: Tile,
    call: Call,
    outer: int,
    shard: torch.Tensor,
    weights: Sequence[torch.Tensor],
    gathered: torch.Tensor,
    products: Sequence[torch.Tensor],
) -> list[Step]:
    m, k = gathered.shape
    inner = shard.shape[0] // outer
    vectors = operands.row_vectors(k, shard.dtype)
    by_engine = tuning.uses_copy_engine(chip, call.fast_link, inner * vectors * 16)
    piece_rows, words = (4, 2048) if vectors > 128 else (16, 256)
    widths = tuple(weight.shape[1] for weight in weights)
    early_rows = tuning.head_start(chip, tile, m, widths)
    # The matmul takes about one round of pieces to start.
    head_start = max(early_rows // piece_rows - chip.multiprocessors, 0) if early_rows > inner else 0
    addresses = (call.state, shard.data_ptr(), gathered.data_ptr())
    rows = Launch(
        gather_rows,
        min(chip.multiprocessors * (2 if by_engine else 1), ceil_div(m, piece_rows)),
        (*addresses, call.rank, call.ranks, outer, inner, vectors, head_start, call.signature, call.timeout_ns),
        (piece_rows, words, tile.m, by_engine, chip.hopper),
        tuning.companion_build(chip, early=False),
    )

    right, transposed = operands.describe_weights(weights, tile.k, tile.n)
    outputs = [describe(product, tile.m, tile.n // 2) for product in products]
    second_from, third_from, columns = operands.block_ends(widths, tile.n)
    # A group of rows waits for its last row, so it is no taller than one message, unless a wave needs more tiles.
    group = max(min(inner, 1024) // tile.m, ceil_div(chip.multiprocessors // 4, columns), 1)
    matmul = Launch(
        gather_matmul,
        min(chip.multiprocessors, ceil_div(m, tile.m) * columns),
        (
            *(call.state, describe(gathered, tile.m, tile.k), *operands.three(right), *operands.three(outputs)),
            *(m, call.rank * inner, second_from, third_from, columns, ceil_div(k, tile.k), group),
        ),
        (tile.m, tile.n, tile.k, transposed, operands.precision(shard.dtype), by_engine, chip.hopper),
        tuning.matmul_build(chip, tile, shard.itemsize, early=not by_engine),
    )
    if by_engine:
        return [rows, Branch.FORK, *_pulls(call, outer, inner, gathered), matmul, Branch.JOIN]
    return [rows, matmul]


def all_gather_matmul(
    call: Call, shard: torch.Tensor, weights: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Gather `[outer, inner, k]` shards into a matrix, and multiply it by each weight. Nothing may be empty."""
    outer, inner, k = shard.shape
    m, device = outer * call.ranks * inner, shard.device
    chip = chip_of(device)
    first, rest = weights[:MAX_OPERANDS], weights[MAX_OPERANDS:]
    widths = tuple(weight.shape[1] for weight in first)
    rows = operands.packed(shard.flatten(0, 1))
    gathered = operands.empty_matrix(m, k, shard)
    products = [operands.empty_matrix(m, width, shard) for width in widths]
    tile = tuning.choose_tile(chip, shard.itemsize, m, widths)
    run(plan(chip, tile, call, outer, rows, first, gathered, products), device, shard.dtype, call.stream)
    return gathered, [product.contiguous() for product in products] + [gathered @ weight for weight in rest]
