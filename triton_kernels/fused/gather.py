"""The launchers of all-gather and matmul."""

from collections.abc import Sequence

import torch

from ..device.state import Call, Need
from ..launch import Chip, chip_of, operands, scaled_rows, tuning
from ..launch.products import Epilogue
from ..launch.steps import Branch, Step, run_call
from ..transports import shards
from .arrivals import Results, Weights, fusable, side_by_side
from .matmul import Matmul


def requirements(shape: torch.Size, dtype: torch.dtype, ranks: int) -> Need:
    """What a gather of such shards needs. It depends on no weight, so all ranks get the same."""
    outer, inner, k = shape
    m = outer * ranks * inner
    return Need(outer * inner * operands.row_bytes(k, dtype), shards.counters_needed(m), max(m, k))


def _by_engine(call: Call, message: torch.Tensor) -> bool:
    return message.nbytes >= call.engine_bytes


def _usable_chip(call: Call, shard: torch.Tensor) -> Chip:
    """The SMs that a gather's matmul may take.

    The driver may run a copy as a kernel, and the matmul fills each SM that it is on. So while it waits for the
    driver's copies, it must leave them one.
    """
    chip = chip_of(shard.device)
    if _by_engine(call, shard[0]):
        return chip._replace(multiprocessors=chip.multiprocessors - 1)
    return chip


def plan(
    chip: Chip, call: Call, outer: int, shard: torch.Tensor, gathered: torch.Tensor, matmul: Matmul | None
) -> list[Step]:
    """Gather the shards, in bands of blocks, beside a matmul or alone."""
    inner, k, band = shard.shape[0] // outer, shard.shape[1], call.ranks
    if matmul:
        band = 1 if matmul.contracts_rows else tuning.gather_band(chip, matmul.tile, inner, matmul.widths)
    sizes = shards.Shards(outer, call.ranks, inner, operands.row_bytes(k, shard.dtype))
    arguments = (chip, call, sizes, shard.data_ptr(), gathered.data_ptr(), band)
    if not _by_engine(call, shard[:inner]):
        transport = shards.in_bulk(*arguments)
        return [matmul.beside(chip, call, transport) if matmul else transport.alone(chip, call)]
    offer, follow = shards.by_engine(*arguments)
    messages = outer * (call.ranks - 1)
    due = tuning.signalled(call.fast_link, shard.itemsize, sum(matmul.widths), messages) if matmul else []
    copying = [offer.alone(chip, call), Branch.FORK, *shards.engine_copies(call, sizes, gathered.data_ptr(), due)]
    if matmul:
        return [*copying, matmul.beside(chip, call, follow), Branch.JOIN]
    return [*copying, Branch.JOIN, follow.alone(chip, call)]


def all_gather_matmul(
    call: Call, shard: torch.Tensor, weights: Weights, epilogues: Sequence[Epilogue], scales: int = 0
) -> Results:
    """Gather `[outer, inner, k]` shards, which may not be empty, and multiply by as many weights as a kernel takes.

    The epilogues agree in their dtype and accumulation. Peers see only the slot, which no weight or epilogue affects.
    Each row starts with this many `scales`, which take the place of the epilogues' row scales.
    """
    (outer, inner, k), chip, matmul = shard.shape, _usable_chip(call, shard), None
    gathered, rows = operands.empty_matrix(outer * call.ranks * inner, k, shard), operands.packed(shard.flatten(0, 1))
    left, epilogues = scaled_rows.unpacked(gathered, scales, epilogues)
    if count := fusable(chip, shard.dtype, weights, epilogues):
        widths = tuple([weight.shape[1] for weight in weights[:count]])
        promoted = operands.is_promoted(shard.dtype, epilogues[0])
        if tuning.awaits_the_link(call.fast_link, _by_engine(call, shard[0]), shard.itemsize, sum(widths)):
            tile = tuning.choose_tile(chip, shard.itemsize, inner, widths, promoted)
        else:
            tile = tuning.choose_tile(chip, shard.itemsize, len(left), widths, promoted, left.shape[1])
        matmul = side_by_side(chip, call, left, weights[:count], epilogues[:count], tile)
        matmul = matmul._replace(head=k - left.shape[1])
    run_call(call, plan(chip, call, outer, rows, gathered, matmul))
    return gathered, [product.contiguous() for product in matmul.results] if matmul else []


def all_gather_contract(call: Call, shard: torch.Tensor, weights: Weights, weight_first: bool) -> Results:
    """The same gather into `G`, with `G.T @ W`, or `W.T @ G` if `weight_first`, for one to three non-empty weights.

    Every tile needs every row, so each program walks the rows in the order of their arrival, and waits for them during
    its first tile only.
    """
    (outer, inner, k), epilogue = shard.shape, Epilogue(shard.dtype)
    chip, widths = _usable_chip(call, shard), tuple([weight.shape[1] for weight in weights])
    if not chip.multiplies(shard.dtype) or shard.itemsize == 1:  # tensor cores read float8 only along the contraction
        return all_gather_matmul(call, shard, [], [])
    rows, gathered = operands.packed(shard.flatten(0, 1)), operands.empty_matrix(outer * call.ranks * inner, k, shard)
    products = [operands.empty_matrix(*((n, k) if weight_first else (k, n)), shard) for n in widths]
    tile, epilogues = tuning.choose_tile(chip, shard.itemsize, k, widths), [epilogue] * len(weights)
    matmul = Matmul(tile, [gathered], weights, products, epilogues, contracts_rows=True, result_transposed=weight_first)
    run_call(call, plan(chip, call, outer, rows, gathered, matmul))
    return gathered, [product.contiguous() for product in products]
