"""The launcher of matmul and reduce-scatter."""

from collections.abc import Sequence

import torch

from . import operands
from .launch import Chip, Launch, chip_of, describe, run
from .operands import MAX_OPERANDS, ceil_div
from .scatter_kernels import scatter_matmul, scatter_sum
from .state import Call
from .tuning import Tile, choose_tile, companion_build, matmul_build


def tile_for(like: torch.Tensor, m: int, n: int) -> Tile:
    """The tile of an `m` by `n` product. Flags count tiles, so it depends on nothing that differs between ranks."""
    return choose_tile(chip_of(like.device), like.itemsize, m, (n,))


def requirements(tile: Tile, m: int, n: int, dtype: torch.dtype) -> tuple[int, int]:
    """The slot's bytes and the flags that a call needs."""
    return m * operands.row_vectors(n, dtype) * 16, ceil_div(m, tile.m) * ceil_div(n, tile.n)


def launches(
    chip: Chip,
    tile: Tile,
    call: Call,
    outer: int,
    inputs: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    out: torch.Tensor,
    average: bool,
) -> list[Launch]:
    n, pitch = out.shape[1], out.stride(0)
    m = out.shape[0] * call.ranks
    inner = out.shape[0] // outer
    blocks, columns = ceil_div(m, tile.m), ceil_div(n, tile.n)
    partial = call.slot.view(out.dtype).as_strided((m, n), (pitch, 1))
    right, transposed = operands.describe_weights(weights, tile)
    ends = operands.block_ends([weight.shape[0] for weight in weights], tile.k)
    own_group = ceil_div(2048 // tile.m, call.ranks)  # blocks of each rank's rows in one sweep over the columns
    matmul = Launch(
        scatter_matmul,
        min(chip.multiprocessors, blocks * columns),
        (
            *(call.state, *operands.three([describe(operands.aligned(a), tile.m, tile.k) for a in inputs])),
            *(*operands.three(right), describe(partial, tile.m, tile.n // 2), blocks, columns, *ends),
            *(min(outer * call.ranks, blocks), own_group * call.ranks, call.signature, call.timeout_ns),
        ),
        (tile.m, tile.n, tile.k, transposed, operands.precision(out.dtype), chip.hopper),
        matmul_build(chip, tile, out.itemsize, second=False),
    )
    span = inner // tile.m if inner % tile.m == 0 else ceil_div(inner - 1, tile.m) + 1
    piece_rows = min(tile.m, (4096 if call.ranks > 4 else 8192) // (tile.n * out.itemsize))
    total = Launch(
        scatter_sum,
        # One program fits beside each of the matmul's. The others start as it ends, and share what is left.
        min(3 * chip.multiprocessors, ceil_div(inner, piece_rows) * outer * columns),
        (
            *(call.state, out, call.rank, outer, inner, operands.row_vectors(n, out.dtype), span, columns),
            *(own_group, call.ranks if average else 1, call.signature, call.timeout_ns),
        ),
        (call.ranks, piece_rows, tile.m, tile.n, chip.hopper),
        companion_build(chip, second=True),
    )
    return [matmul, total]


def matmul_reduce_scatter(
    call: Call, tile: Tile, outer: int, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], average: bool
) -> torch.Tensor:
    """This rank's rows of `sum(a @ b)` over matrices and ranks. Nothing may be empty."""
    if len(inputs) > MAX_OPERANDS:
        last = MAX_OPERANDS - 1
        inputs = [*inputs[:last], torch.cat(list(inputs[last:]), dim=1)]
        weights = [*weights[:last], torch.cat(list(weights[last:]), dim=0)]
    like = inputs[0]
    out = operands.empty_matrix(like.shape[0] // call.ranks, weights[0].shape[1], like)
    run(launches(chip_of(like.device), tile, call, outer, inputs, weights, out, average), like.device, like.dtype)
    return out.contiguous()
