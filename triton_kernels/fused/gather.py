"""The launcher of all-gather and matmul."""

from collections.abc import Callable, Sequence

import torch

from ..device.state import BLOCK_WORDS, Call, Need
from ..launch import Chip, Launch, ceil_div, chip_of, operands, tuning
from ..launch.operands import MAX_OPERANDS
from ..launch.products import Epilogue, multiply
from ..launch.steps import Branch, Step, run_call
from ..launch.tuning import Tile
from ..transports import Transport, shards
from . import matmul

_LEAST_BLOCK_ROWS = 32


def requirements(shape: torch.Size, dtype: torch.dtype, ranks: int) -> Need:
    """Of a shard. They depend on no weight, so all ranks get the same."""
    outer, inner, k = shape
    blocks = ceil_div(outer * ranks * inner, _LEAST_BLOCK_ROWS)
    slot_bytes = outer * inner * operands.row_vectors(k, dtype) * 16
    return Need(slot_bytes, blocks * BLOCK_WORDS.value, max(outer * ranks * inner, k))


def usable_chip(call: Call, shard: torch.Tensor) -> Chip:
    """The SMs that a gather's matmul may take.

    The driver may run a copy as a kernel, and the matmul fills each SM that it is on. So while it waits for the
    driver's copies, it must leave them one.
    """
    chip = chip_of(shard.device)
    if shard.nbytes // len(shard) >= call.engine_bytes:
        return chip._replace(multiprocessors=chip.multiprocessors - 1)
    return chip


def gathering(
    chip: Chip,
    call: Call,
    outer: int,
    shard: torch.Tensor,
    gathered: torch.Tensor,
    band: int,
    width: int,
    beside: Callable[[Transport], Launch] | None,
) -> list[Step]:
    """Gather the shards, in bands of blocks, `beside` a matmul with this many columns or alone."""
    inner, k = shard.shape[0] // outer, shard.shape[1]
    sizes = shards.Shards(outer, call.ranks, inner, operands.row_vectors(k, shard.dtype) * 16)
    arguments = (chip, call, sizes, shard.data_ptr(), gathered.data_ptr(), band)
    if inner * k * shard.itemsize < call.engine_bytes:
        transport = shards.in_bulk(*arguments)
        return [beside(transport) if beside else transport.alone(chip, call)]
    offer, follow = shards.by_engine(*arguments)
    due = tuning.signalled(call.fast_link, shard.itemsize, width, outer * (call.ranks - 1)) if beside else []
    copying = [offer.alone(chip, call), Branch.FORK, *shards.engine_copies(call, sizes, gathered.data_ptr(), due)]
    return [*copying, beside(follow), Branch.JOIN] if beside else [*copying, Branch.JOIN, follow.alone(chip, call)]


def plan(
    chip: Chip,
    call: Call,
    tile: Tile,
    outer: int,
    shard: torch.Tensor,
    gathered: torch.Tensor,
    weights: Sequence[torch.Tensor],
    epilogues: Sequence[Epilogue],
    products: Sequence[torch.Tensor],
    scratch: torch.Tensor | None = None,
) -> list[Step]:
    if not weights:
        return gathering(chip, call, outer, shard, gathered, call.ranks, 0, None)

    def beside(transport: Transport) -> Launch:
        # A kernel that has no tile to share still takes a pointer, so that new sizes compile nothing.
        room = call.slot.view(torch.float32) if scratch is None else scratch
        return matmul.side_by_side(chip, tile, call, transport, gathered, weights, epilogues, products, room)

    widths = tuple([weight.shape[1] for weight in weights])
    band = tuning.gather_band(chip, tile, len(shard) // outer, widths)
    return gathering(chip, call, outer, shard, gathered, band, sum(widths), beside)


def _fusable(chip: Chip, shard: torch.Tensor, weights: Sequence[torch.Tensor], epilogues: Sequence[Epilogue]) -> int:
    """How many of the first weights one launch takes. An uneven split can leave a weight with no columns."""
    if not (weights and chip.multiplies(shard.dtype) and chip.multiplies(weights[0].dtype)):
        return 0
    for index, (weight, epilogue) in enumerate(zip(weights[:MAX_OPERANDS], epilogues, strict=False)):
        if weight.dtype != weights[0].dtype or not weight.shape[1] or epilogue.dtype.itemsize == 1:
            return index
        if epilogue.addend is not None and len(epilogue.addend) > 1:
            return index
    return min(len(weights), MAX_OPERANDS)


def _tiling(
    chip: Chip, call: Call, shape: tuple[int, ...], widths: tuple[int, ...], itemsize: int, promoted: bool
) -> tuple[Tile, int]:
    """The tile, and how many numbers its shares need."""
    m, inner, k = shape
    if tuning.awaits_the_link(call.fast_link, inner * k * itemsize >= call.engine_bytes, itemsize, sum(widths)):
        tile = tuning.choose_tile(chip, itemsize, inner, widths, promoted)
    else:
        tile = tuning.choose_tile(chip, itemsize, m, widths, promoted, k)
    _, shares, programs, _ = tuning.schedule(chip, tile, m, widths, k)
    return tile, programs * tile.m * tile.n if shares > 1 else 0


def all_gather_matmul(
    call: Call, shard: torch.Tensor, weights: Sequence[torch.Tensor], epilogues: Sequence[Epilogue]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Gather `[outer, inner, k]` shards, which may not be empty, into a matrix, and multiply it by each weight.

    The epilogues agree in their dtype and accumulation. Peers see only the slot, which no weight or epilogue affects.
    """
    outer, inner, k = shard.shape
    m, chip = outer * call.ranks * inner, usable_chip(call, shard)
    count = _fusable(chip, shard, weights, epilogues)
    widths = tuple([weight.shape[1] for weight in weights[:count]])
    rows = operands.packed(shard.flatten(0, 1))
    gathered = operands.empty_matrix(m, k, shard)
    products = [operands.empty_matrix(m, width, shard, epilogues[0].dtype) for width in widths]
    promoted = count > 0 and operands.is_promoted(shard.dtype, epilogues[0])
    tile, shared = _tiling(chip, call, (m, inner, k), widths, shard.itemsize, promoted)
    scratch = shard.new_empty(shared, dtype=torch.float32) if shared else None
    run_call(call, plan(chip, call, tile, outer, rows, gathered, weights[:count], epilogues[:count], products, scratch))
    rest = [multiply([(gathered, weights[index])], epilogues[index]) for index in range(count, len(weights))]
    return gathered, [product.contiguous() for product in products] + rest
