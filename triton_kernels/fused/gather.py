"""The launchers of all-gather and matmul."""

from collections.abc import Sequence

import torch

from ..device.state import BLOCK_WORDS, Call, Need
from ..launch import Chip, ceil_div, chip_of, operands, tuning
from ..launch.operands import MAX_OPERANDS
from ..launch.products import Epilogue, multiply
from ..launch.steps import Branch, Step, run_call
from ..transports import shards
from .matmul import Matmul

_LEAST_BLOCK_ROWS = 32
Weights = Sequence[torch.Tensor]
Results = tuple[torch.Tensor, list[torch.Tensor]]  # the gathered matrix, and the products


def requirements(shape: torch.Size, dtype: torch.dtype, ranks: int) -> Need:
    """What a gather of such shards needs. It depends on no weight, so all ranks get the same."""
    outer, inner, k = shape
    blocks = ceil_div(outer * ranks * inner, _LEAST_BLOCK_ROWS)
    slot_bytes = outer * inner * operands.row_bytes(k, dtype)
    return Need(slot_bytes, blocks * BLOCK_WORDS.value, max(outer * ranks * inner, k))


def _usable_chip(call: Call, shard: torch.Tensor) -> Chip:
    """The SMs that a gather's matmul may take.

    The driver may run a copy as a kernel, and the matmul fills each SM that it is on. So while it waits for the
    driver's copies, it must leave them one.
    """
    chip = chip_of(shard.device)
    if shard.nbytes // len(shard) >= call.engine_bytes:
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
    if inner * k * shard.itemsize < call.engine_bytes:
        transport = shards.in_bulk(*arguments)
        return [matmul.beside(chip, call, transport) if matmul else transport.alone(chip, call)]
    offer, follow = shards.by_engine(*arguments)
    messages = outer * (call.ranks - 1)
    due = tuning.signalled(call.fast_link, shard.itemsize, sum(matmul.widths), messages) if matmul else []
    copying = [offer.alone(chip, call), Branch.FORK, *shards.engine_copies(call, sizes, gathered.data_ptr(), due)]
    if matmul:
        return [*copying, matmul.beside(chip, call, follow), Branch.JOIN]
    return [*copying, Branch.JOIN, follow.alone(chip, call)]


def _fusable(chip: Chip, shard: torch.Tensor, weights: Weights, epilogues: Sequence[Epilogue]) -> int:
    """How many of the first weights one launch takes. An uneven split can leave a weight with no columns."""
    if not (weights and chip.multiplies(shard.dtype) and chip.multiplies(weights[0].dtype)):
        return 0
    for index, (weight, epilogue) in enumerate(zip(weights[:MAX_OPERANDS], epilogues, strict=False)):
        if weight.dtype != weights[0].dtype or not weight.shape[1] or epilogue.dtype.itemsize == 1:
            return index
        if epilogue.addend is not None and len(epilogue.addend) > 1:
            return index
    return min(len(weights), MAX_OPERANDS)


def _side_by_side(
    chip: Chip, call: Call, inner: int, left: torch.Tensor, weights: Weights, epilogues: Sequence[Epilogue]
) -> Matmul:
    """`left @ weight` for each weight, in new memory. The rows of `left` arrive in messages of `inner`."""
    (m, k), itemsize, widths = left.shape, left.itemsize, tuple([weight.shape[1] for weight in weights])
    products = [operands.empty_matrix(m, width, left, epilogues[0].dtype) for width in widths]
    promoted = operands.is_promoted(left.dtype, epilogues[0])
    if tuning.awaits_the_link(call.fast_link, inner * k * itemsize >= call.engine_bytes, itemsize, sum(widths)):
        tile = tuning.choose_tile(chip, itemsize, inner, widths, promoted)
    else:
        tile = tuning.choose_tile(chip, itemsize, m, widths, promoted, k)
    _, shares, programs, _ = tuning.schedule(chip, tile, m, widths, k)
    if shares > 1:
        scratch = left.new_empty(programs * tile.m * tile.n, dtype=torch.float32)
    else:  # a kernel that has no tile to share still takes a pointer, so that new sizes compile nothing
        scratch = call.slot.view(torch.float32)
    return Matmul(tile, [left], weights, products, epilogues, scratch=scratch)


def all_gather_matmul(call: Call, shard: torch.Tensor, weights: Weights, epilogues: Sequence[Epilogue]) -> Results:
    """Gather `[outer, inner, k]` shards, which may not be empty, into a matrix, and multiply it by each weight.

    The epilogues agree in their dtype and accumulation. Peers see only the slot, which no weight or epilogue affects.
    """
    outer, inner, k = shard.shape
    chip, gathered = _usable_chip(call, shard), operands.empty_matrix(outer * call.ranks * inner, k, shard)
    rows, count = operands.packed(shard.flatten(0, 1)), _fusable(chip, shard, weights, epilogues)
    matmul = _side_by_side(chip, call, inner, gathered, weights[:count], epilogues[:count]) if count else None
    run_call(call, plan(chip, call, outer, rows, gathered, matmul))
    rest = [multiply([(gathered, weights[index])], epilogues[index]) for index in range(count, len(weights))]
    products = matmul.results if matmul else []
    return gathered, [product.contiguous() for product in products] + rest


def all_gather_contract(call: Call, shard: torch.Tensor, weights: Weights, weight_first: bool) -> Results:
    """The same gather into `G`, with `G.T @ W`, or `W.T @ G` if `weight_first`, for one to three non-empty weights.

    Every tile needs every row, so each program walks the rows in the order of their arrival, and waits for them during
    its first tile only.
    """
    (outer, inner, k), epilogue = shard.shape, Epilogue(shard.dtype)
    chip, widths = _usable_chip(call, shard), tuple([weight.shape[1] for weight in weights])
    if not chip.multiplies(shard.dtype) or shard.itemsize == 1:  # tensor cores read float8 only along the contraction
        gathered, _ = all_gather_matmul(call, shard, [], [])
        terms = [(weight.T, gathered) if weight_first else (gathered.T, weight) for weight in weights]
        return gathered, [multiply([term], epilogue) for term in terms]
    rows, gathered = operands.packed(shard.flatten(0, 1)), operands.empty_matrix(outer * call.ranks * inner, k, shard)
    products = [operands.empty_matrix(*((n, k) if weight_first else (k, n)), shard) for n in widths]
    tile, epilogues = tuning.choose_tile(chip, shard.itemsize, k, widths), [epilogue] * len(weights)
    matmul = Matmul(tile, [gathered], weights, products, epilogues, contracts_rows=True, result_transposed=weight_first)
    run_call(call, plan(chip, call, outer, rows, gathered, matmul))
    return gathered, [product.contiguous() for product in products]
