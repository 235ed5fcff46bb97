"""Work out which row of which rank each of the router's choices becomes.

A rank's rows are sorted by expert, then by the rank that sends them, from itself on, then by token. So the order does
not depend on timing, and ranks read from different peers at any moment.

Each rank first numbers its choices of each expert, and sends all ranks a *list* of 32-bit words: a count for each
expert, the count of choices that name none, `number * experts + expert` for each choice, and each choice's weight.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device.state import MAX_RANKS
from ..launch import Build, Launch, ceil_div, chip_of, steps, tuning

MOST_EXPERTS = 1024  # that the kernels take
_NUMBERED, _COUNTED, _PLACED = tl.constexpr(256), tl.constexpr(8192), tl.constexpr(1024)  # entries at a time


class Sizes(NamedTuple):
    ranks: tl.int32
    experts: tl.int32
    choices: tl.int32  # the most that a rank makes
    top_k: tl.int32

    @property
    def words(self) -> int:
        return (self.experts + 1 + 2 * self.choices + 3) // 4 * 4


class Tables(NamedTuple):
    """Entries past the last row, or the last block, hold arbitrary bits."""

    sources: Tensor  # for each row, `rank * choices + choice`
    row_weights: Tensor
    places: Tensor  # for each of this rank's choices, `row * ranks + rank`
    blocks: Tensor  # the matmul's table of groups
    first_rows: Tensor  # for each row, the first that has the same token
    # Where each of this rank's experts' rows end. Then whether all choices name an expert, and the most rows of a rank.
    summary: Tensor


def empty_tables(sizes: Sizes, own_choices: int, like: Tensor) -> Tables:
    rows, local = sizes.ranks * sizes.choices, sizes.experts // sizes.ranks
    lengths = (rows, rows, own_choices, 4 * (1 + rows // tuning.LEAST_BLOCK_ROWS + local), rows, local + 2)
    dtypes = (torch.int32, torch.float32, *[torch.int32] * 4)
    return Tables(*(like.new_empty(length, dtype=dtype) for length, dtype in zip(lengths, dtypes, strict=True)))


@triton.jit
def _bins(choices: tl.tensor, count: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """The experts of a program's choices. The next bin is for those that name none, and the last for spare lanes."""
    at = tl.program_id(0) * _NUMBERED + tl.arange(0, _NUMBERED)
    chosen = tl.load(choices + at, at < count, 0)
    return tl.where(at < count, tl.where((chosen >= 0) & (chosen < experts), chosen.to(tl.int32), experts), experts + 1)


@triton.jit
def count_choices(given: tl.tuple, count: tl.int32, counts: tl.tensor, sizes: Sizes, span: tl.constexpr) -> None:
    """A histogram of each stretch of choices."""
    chosen = _bins(given[0], count, sizes.experts)
    tl.store(counts + tl.program_id(0) * span + tl.arange(0, span), tl.histogram(chosen, span))


@triton.jit
def number_choices(
    given: tl.tuple, count: tl.int32, counts: tl.tensor, sizes: Sizes, listed: tl.tensor, span: tl.constexpr
) -> None:
    """Each program takes a stretch of choices, and adds up the histograms of those before it."""
    height: tl.constexpr = _COUNTED // span
    stretch, within, bins = tl.program_id(0), tl.arange(0, _NUMBERED), tl.arange(0, span)
    at, earlier = stretch * _NUMBERED + within, tl.full((height, span), 0, tl.int32)
    chosen, weight = _bins(given[0], count, sizes.experts), tl.load(given[1] + at, at < count, 0.0)
    for start in range(0, stretch, height):
        others = start + tl.arange(0, height)[:, None]
        earlier += tl.load(counts + others * span + bins, others < stretch, 0)
    alike = within * 0
    for start in range(0, tl.minimum(count - stretch * _NUMBERED, _NUMBERED), 32):
        some = start + tl.arange(0, 32)
        alike += tl.sum(((tl.gather(chosen, some, 0)[:, None] == chosen) & (some[:, None] < within)).to(tl.int32), 0)
    totals, entries = tl.sum(earlier, 0), listed + sizes.experts + 1 + at
    numbers = tl.gather(totals, chosen, 0) + alike
    tl.store(entries, tl.where(chosen < sizes.experts, numbers * sizes.experts + chosen, -1), at < sizes.choices)
    tl.store(entries + sizes.choices, weight.to(tl.float32).to(tl.int32, bitcast=True), at < sizes.choices)
    if stretch == tl.num_programs(0) - 1:
        tl.store(listed + bins, totals + tl.histogram(chosen, span), bins <= sizes.experts)


@triton.jit
def _row_of(listed: tl.tensor, starts: tl.tensor, sizes: Sizes) -> tuple[tl.tensor, tl.tensor]:
    """A choice's row, and the rank that has it, or -1. `starts` has the sender's first row for each expert."""
    chosen = tl.maximum(listed, 0) % sizes.experts
    row = tl.gather(starts, chosen, 0) + listed // sizes.experts
    return row, tl.where(listed >= 0, chosen // (sizes.experts // sizes.ranks), -1)


@triton.jit
def place_choices(
    lists: tl.tensor,
    pitch: tl.int32,
    tables: tl.tuple,
    rank: tl.int32,
    sizes: Sizes,
    span: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """The first program writes the blocks and the summary. Each other places a stretch of one rank's choices."""
    sources, row_weights, places, blocks, first_rows, summary = tables
    ranks, experts, choices, top_k = sizes
    expert, senders, local = tl.arange(0, span), tl.arange(0, MAX_RANKS), experts // ranks
    counts = tl.load(lists + senders[:, None] * pitch + expert, (senders < ranks)[:, None] & (expert < experts), 0)
    totals, owner = tl.sum(counts, 0), expert // local
    before = tl.cumsum(totals, 0) - totals
    starts = before - tl.gather(before, owner * local, 0)
    if tl.program_id(0) == 0:
        own_blocks = tl.where(owner == rank, tl.cdiv(totals, height), 0)
        first_entries = blocks + 4 * (1 + tl.cumsum(own_blocks, 0) - own_blocks)
        for nth in range(tl.max(own_blocks)):
            entry, first = first_entries + 4 * nth, starts + nth * height
            tl.store(entry, expert % local, nth < own_blocks)
            tl.store(entry + 1, first, nth < own_blocks)
            tl.store(entry + 2, tl.minimum(first + height, starts + totals), nth < own_blocks)
        tl.store(blocks, tl.sum(own_blocks))
        tl.store(blocks + 1, tl.sum(tl.where(owner == rank, totals, 0)))
        tl.store(summary + expert % local, starts + totals, owner == rank)
        tl.store(
            summary + local, (tl.sum(tl.load(lists + senders * pitch + experts, senders < ranks, 0)) == 0).to(tl.int32)
        )
        tl.store(summary + local + 1, tl.max(starts + totals))
    else:
        sender, at = (tl.program_id(0) - 1) % ranks, (tl.program_id(0) - 1) // ranks * _PLACED + tl.arange(0, _PLACED)
        entries = lists + sender * pitch + experts + 1 + at
        listed = tl.load(entries, at < choices, -1)
        bits = tl.load(entries + choices, at < choices, 0)
        is_earlier = (senders[:, None] + span * ranks - owner) % ranks < (sender + span * ranks - owner) % ranks
        first_listed, first_place = listed, tl.full((_PLACED,), experts, tl.int32)
        for nth in range(top_k):  # of a token's choices here, that of the lowest expert has the first row
            other = tl.load(entries - at % top_k + nth, at < choices, -1)
            place = tl.where(other >= 0, other % experts - rank * local, -1)
            is_first = (place >= 0) & (place < first_place)
            first_listed, first_place = tl.where(is_first, other, first_listed), tl.where(is_first, place, first_place)
        senders_starts = starts + tl.sum(tl.where(is_earlier, counts, 0), 0)
        row, expert_rank = _row_of(listed, senders_starts, sizes)
        first_row, _ = _row_of(first_listed, senders_starts, sizes)
        tl.store(sources + row, sender * choices + at, expert_rank == rank)
        tl.store(row_weights + row, bits.to(tl.float32, bitcast=True), expert_rank == rank)
        tl.store(first_rows + row, first_row, expert_rank == rank)
        tl.store(places + at, row * ranks + expert_rank, (listed >= 0) & (sender == rank))


def _span(count: int) -> int:
    return 1 << max(count - 1, 31).bit_length()


def numbering(choices: Tensor, weights: Tensor, listed: Tensor, sizes: Sizes) -> list[Launch]:
    stretches, span = ceil_div(sizes.choices, _NUMBERED.value), _span(sizes.experts + 2)
    arguments = ((choices, weights), choices.numel(), listed.new_empty(stretches, span), sizes)
    counting = Launch(count_choices, stretches - 1, arguments, (span,), Build(8), (choices.dtype, weights.dtype))
    last = counting._replace(kernel=number_choices, programs=stretches, arguments=(*arguments, listed))
    return [counting, last] if stretches > 1 else [last]


def placing(lists: Tensor, tables: Tables, rank: int, sizes: Sizes, height: int) -> Launch:
    programs, span = (
        1 + sizes.ranks * ceil_div(sizes.choices, _PLACED.value),
        _span(sizes.experts),
    )
    return Launch(
        place_choices, programs, (lists, lists.stride(0), tuple(tables), rank, sizes), (span, height), Build(8)
    )


def list_choices(choices: Tensor, weights: Tensor, sizes: Sizes, stream: int | None) -> Tensor:
    """With no `stream`, in plain PyTorch."""
    if stream is not None:
        listed = choices.new_empty(sizes.words, dtype=torch.int32)
        steps.run(numbering(choices.contiguous(), weights.contiguous(), listed, sizes), listed.device, stream)
        return listed
    (_, experts, most, _), chosen = sizes, choices.flatten().long()
    chosen = chosen.where((chosen >= 0) & (chosen < experts), experts)
    counts = chosen.new_zeros(experts + 1).index_add_(0, chosen, torch.ones_like(chosen))
    numbers = chosen.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[chosen]
    listed = choices.new_full((sizes.words,), -1, dtype=torch.int32)
    listed[: experts + 1] = counts
    listed[experts + 1 :][: len(chosen)] = (numbers * experts + chosen).where(chosen < experts, -1)
    listed[experts + 1 + most :][: len(chosen)].view(torch.float32).copy_(weights.flatten())
    return listed


def make_tables(lists: Tensor, rank: int, own_choices: int, sizes: Sizes, stream: int | None) -> Tables:
    """From every rank's list. With no `stream`, in plain PyTorch."""
    tables, height = empty_tables(sizes, own_choices, lists), tuning.block_rows(chip_of(lists.device))
    if stream is not None:
        steps.run([placing(lists, tables, rank, sizes, height)], lists.device, stream)
        return tables
    (ranks, experts, most, top_k), local = sizes, sizes.experts // sizes.ranks
    counts, wrong, entries, bits, _ = lists.tensor_split(
        [experts, experts + 1, experts + 1 + most, experts + 1 + 2 * most], 1
    )
    senders, owners = (torch.arange(count, device=lists.device) for count in (ranks, experts))
    turns = (senders[:, None] + owners // local) % ranks  # the rank whose rows come first, second and so on
    in_order = counts.gather(0, turns).T.reshape(ranks, -1)
    ends = in_order.cumsum(1)
    starts = torch.empty_like(turns).scatter_(0, turns, (ends - in_order).view(experts, ranks).T)
    chosen = entries.clamp(min=0).long() % experts
    rows, owner = starts.gather(1, chosen) + entries // experts, chosen // local
    own_rows = rows.where((entries >= 0) & (owner == rank), ranks * most)
    order = own_rows.flatten().argsort()
    tables.sources.copy_(order)
    tables.first_rows.copy_(own_rows.reshape(-1, top_k).amin(1)[order // top_k])
    tables.row_weights.copy_(bits.flatten()[order].view(torch.float32))
    tables.places.copy_((rows * ranks + owner)[rank, :own_choices])
    own_ends = ends[rank, ranks - 1 :: ranks]
    tables.summary.copy_(torch.cat([own_ends, (wrong.sum() == 0)[None], ends.max()[None]]))
    _list_blocks(own_ends, height, tables.blocks.view(-1, 4))
    return tables


def _list_blocks(ends: Tensor, height: int, table: Tensor) -> None:
    totals = ends.diff(prepend=ends.new_zeros(1))
    blocks, block = (totals + height - 1) // height, torch.arange(len(table) - 1, device=ends.device)
    block_ends = blocks.cumsum(0)
    group = torch.bucketize(block, block_ends, right=True).clamp_(max=len(ends) - 1)
    first = (ends - totals)[group] + (block - (block_ends - blocks)[group]) * height
    table[1:, :3] = torch.stack([group, first, torch.minimum(first + height, ends[group])], 1)
    table[0, :2] = torch.stack([block_ends[-1], ends[-1]])
