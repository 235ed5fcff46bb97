"""The launch of the one matmul beside a transport, in each of the forms that the operators need."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..device.job import Config, Sizes
from ..device.matmul import matmul
from ..device.state import Call
from ..device.tiles import Groups, Order, in_sequence
from ..launch import TRITON_DTYPES, Build, Chip, Launch, ceil_div, describe, describe_windows, operands, tuning
from ..launch.operands import three
from ..launch.products import Epilogue
from ..launch.tuning import Tile
from ..transports import Transport


class Ragged(NamedTuple):
    """Groups of rows whose sizes only the device knows."""

    ends: torch.Tensor
    table: torch.Tensor  # see `Groups`
    expected_rows: int


def groups_of(chip: Chip, m: int, weight: torch.Tensor | None, ragged: Ragged | None = None) -> tuple[Groups, int, int]:
    """A matmul's groups of rows, the most blocks that they take, and how many rows those are likely to span."""
    block, count = tuning.block_rows(chip), len(weight) if weight is not None and weight.dim() == 3 else 1
    if ragged:
        rows, count = ragged.expected_rows, len(ragged.ends)
        most = min(m // block + count, m)
        return (
            Groups(m, ragged.table.data_ptr()),
            most,
            max(rows + min(count, rows) * block // 2, min(count, rows) * block),
        )
    blocks = count * ceil_div(m // count, block)
    return Groups(m // count), blocks, m if count == 1 else blocks * block


class Matmul(NamedTuple):
    """`results[i] = lefts[0] @ weights[i]` for up to three weights, unless the flags say otherwise."""

    tile: Tile
    lefts: Sequence[torch.Tensor]  # with aligned rows
    weights: Sequence[torch.Tensor]
    results: Sequence[torch.Tensor]
    epilogues: Sequence[Epilogue]  # one for each result
    kept: torch.Tensor | None = None  # gets a copy of a lone result
    scratch: torch.Tensor | None = None  # room for a tile of float32 for each share of a last wave
    sums_terms: bool = False  # the one result is `sum(lefts[i] @ weights[i])`, in one accumulator
    contracts_rows: bool = False  # `results[i] = lefts[0].T @ weights[i]`
    result_transposed: bool = False
    gated: bool = False  # the one result is the SwiGLU of two weights' products, in tiles of two panels
    groups: Groups = Groups(0)  # of weights that are stacks of matrices
    first_step: int = 0
    head: int = 0  # elements that the transport brings before each row of `lefts[0]`

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple([weight.shape[-1] for weight in self.weights])

    def _tiles(self, chip: Chip, order: Order) -> tuple[Order, Sizes]:
        """The order and the number of the tiles, given the `order` in which the transport moves rows."""
        tile, (m, k), widths = self.tile, self.lefts[0].shape, self.widths
        if self.sums_terms:
            second_from, third_from, steps = operands.block_ends(tuple([w.shape[-2] for w in self.weights]), tile.k)
            columns = ceil_div(widths[0], tile.n * order.abreast) * order.abreast
            return order, Sizes(columns, steps, second_from, third_from, order.blocks * columns, 1)
        (second_from, third_from, _), columns = operands.block_ends(widths, tile.m), tile.columns(widths)
        if self.contracts_rows:  # the steps of each tile follow the transport, and the tiles need not
            order = in_sequence(ceil_div(k, tile.m), 0, tuning.BAND_ROWS // tile.m)
            steps = ceil_div(m, tile.m) * tile.m // tile.k
            return order, Sizes(columns, steps, second_from, third_from, order.blocks * columns, 1)
        whole, shares, *_ = tuning.schedule(chip, tile, m, widths, k)
        if self.weights[0].dim() == 3:
            whole, shares = order.blocks * columns, 1
        start = (self.first_step, self.head * self.lefts[0].itemsize)
        return order, Sizes(columns, ceil_div(k, tile.k), second_from, third_from, whole, shares, *start)

    def beside(self, chip: Chip, call: Call, transport: Transport) -> Launch:
        """One kernel that runs both."""
        tile, left, weight, result = self.tile, self.lefts[0], self.weights[0], self.results[0]
        chunk = tile.k * weight.itemsize // result.itemsize
        left_block = (tile.k, tile.m) if self.contracts_rows else (tile.m, tile.k)
        result_block = (chunk, tile.m // 2) if self.result_transposed else (tile.m // 2, chunk)
        describe_rows = describe_windows if (grouped := weight.dim() == 3) else describe
        lefts = [describe_rows(each, *left_block) for each in self.lefts]
        rights, right_transposed = operands.describe_weights(self.weights, tile.k, tile.m)
        results = [describe_rows(each, *result_block) for each in self.results]
        kept = None if self.kept is None else describe_rows(self.kept, *result_block)
        extras = operands.describe_epilogues(self.epilogues, len(result), [each.shape[1] for each in self.results])
        order, sizes = self._tiles(chip, transport.params.order)  # type: ignore[attr-defined]
        groups = self.groups if grouped else Groups(left.shape[self.contracts_rows])
        matrices = (*three(lefts), *three(rights), *three(results), kept, self.scratch, extras)
        arguments = (*matrices, transport.call_info(call), transport.params, order, sizes, groups)

        dtypes = [TRITON_DTYPES[matrix.dtype] for matrix in (left, weight, result)]
        layout = (self.sums_terms, self.contracts_rows, right_transposed, self.result_transposed)
        forms = (operands.is_promoted(left.dtype, self.epilogues[0]), grouped, bool(extras.blocks), self.gated)
        config = Config(tile.m, tile.panels, tile.k, tile.stages, chunk, *dtypes, *layout, *forms)  # type: ignore[call-arg,arg-type]
        variant = (len(rights), kept is None, self.scratch is None, *operands.dtypes_in(extras))

        items = sizes.whole + (order.blocks * sizes.columns - sizes.whole) * sizes.shares
        programs = min(chip.multiprocessors, max(items, ceil_div(transport.pieces, 2)))
        build = Build(num_warps=4, launch_pdl=transport.hooks.move is not None, maxnreg=168)
        return Launch(matmul, programs, arguments, (config, transport.hooks), build, variant)
