"""The launch of the one matmul beside a transport, in each of the forms that the operators need."""

from collections.abc import Sequence
from typing import Any

import torch

from ..device.epilogue import Extras
from ..device.matmul import Config, Sizes, matmul
from ..device.state import Call
from ..device.tiles import Order, in_sequence
from ..launch import TRITON_DTYPES, Aligned, Build, Chip, Launch, ceil_div, describe, operands, tuning
from ..launch.operands import three
from ..launch.products import Epilogue, Terms
from ..launch.tuning import Tile
from ..transports import Transport

_NO_EXTRAS = (Extras((), (), (), ()), ())


def _launch(
    chip: Chip,
    tile: Tile,
    call: Call,
    transport: Transport,
    lefts: Sequence[Any],
    weights: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    order: Order,
    sizes: Sizes,
    extras: tuple[Extras, tuple[Any, ...]] = _NO_EXTRAS,
    kept: torch.Tensor | None = None,
    scratch: torch.Tensor | None = None,
    *,
    sums_terms: bool = False,
    contracts_rows: bool = False,
    result_transposed: bool = False,
    promoted: bool = False,
) -> Launch:
    rights, right_transposed = operands.describe_weights(weights, tile.k, tile.m)
    chunk = tile.k * weights[0].itemsize // results[0].itemsize
    block = (chunk, tile.m // 2) if result_transposed else (tile.m // 2, chunk)
    stored = [
        *three([describe(result, *block) for result in results]),
        None if kept is None else describe(kept, *block),
    ]
    dtypes = [TRITON_DTYPES[matrix.dtype] for matrix in (lefts[0].base, weights[0], results[0])]
    layout = (sums_terms, contracts_rows, right_transposed, result_transposed)
    config = Config(tile.m, tile.panels, tile.k, tile.stages, chunk, *dtypes, *layout, promoted)  # type: ignore[call-arg,arg-type]
    items = sizes.whole + (order.blocks * sizes.columns - sizes.whole) * sizes.shares
    return Launch(
        matmul,
        min(chip.multiprocessors, max(items, ceil_div(transport.pieces, 2))),
        (
            *three(lefts),
            *three(rights),
            *stored,
            scratch,
            extras[0],
            transport.call_info(call),
            transport.params,
            order,
            sizes,
        ),
        (config, transport.hooks),
        Build(num_warps=4, num_stages=1, maxnreg=168, launch_pdl=transport.hooks.move is not None),
        (len(weights), kept is None, scratch is None, *extras[1]),
    )


def _extras(epilogues: Sequence[Epilogue], m: int, widths: Sequence[int]) -> tuple[Extras, tuple[Any, ...]]:
    """With the dtypes in them. Only a lone product may have a whole matrix for its addend."""
    whole, addend_dtype = (), None
    if (addend := epilogues[0].addend) is not None and len(addend) > 1:
        addend = operands.aligned((addend if addend.itemsize in (2, 4) else addend.float()).expand(m, widths[0]))
        whole = Aligned(
            addend, m, operands.row_vectors(widths[0], addend.dtype), addend.stride(0) * addend.itemsize // 16
        )  # type: ignore[assignment]
        epilogues, addend_dtype = [epilogues[0]._replace(addend=None)], addend.dtype
    (row_scales, column_scales, biases), dtypes = operands.describe_epilogues(epilogues, m, widths)
    return Extras(row_scales, column_scales, biases, whole), (*dtypes, addend_dtype)


def side_by_side(
    chip: Chip,
    tile: Tile,
    call: Call,
    transport: Transport,
    gathered: torch.Tensor,
    weights: Sequence[torch.Tensor],
    epilogues: Sequence[Epilogue],
    products: Sequence[torch.Tensor],
    scratch: torch.Tensor,
) -> Launch:
    """`gathered @ weight` for each weight. `scratch` has room for a tile of float32 for each share of a last wave."""
    (m, k), widths = gathered.shape, tuple([weight.shape[1] for weight in weights])
    whole, shares, *_ = tuning.schedule(chip, tile, m, widths, k)
    second_from, third_from, _ = operands.block_ends(widths, tile.m)
    sizes = Sizes(tile.columns(widths), ceil_div(k, tile.k), second_from, third_from, whole, shares)
    left, order = describe(gathered, tile.m, tile.k), transport.params.order  # type: ignore[attr-defined]
    return _launch(
        *(chip, tile, call, transport, [left], weights, products, order, sizes, _extras(epilogues, m, widths)),
        scratch=scratch,
        promoted=operands.is_promoted(gathered.dtype, epilogues[0]),
    )


def over_rows(
    chip: Chip,
    tile: Tile,
    call: Call,
    transport: Transport,
    gathered: torch.Tensor,
    weights: Sequence[torch.Tensor],
    products: Sequence[torch.Tensor],
    transposed: bool,
) -> Launch:
    """`gathered.T @ weight` for each weight, or the transposes of those."""
    (m, k), widths = gathered.shape, tuple([weight.shape[1] for weight in weights])
    order, columns = in_sequence(ceil_div(k, tile.m), 0, tuning.BAND_ROWS // tile.m), tile.columns(widths)
    steps = ceil_div(m, tile.m) * tile.m // tile.k
    second_from, third_from, _ = operands.block_ends(widths, tile.m)
    sizes = Sizes(columns, steps, second_from, third_from, order.blocks * columns, 1)
    left = describe(gathered, tile.k, tile.m)
    return _launch(
        *(chip, tile, call, transport, [left], weights, products, order, sizes),
        contracts_rows=True,
        result_transposed=transposed,
    )


def summed(
    chip: Chip,
    tile: Tile,
    call: Call,
    transport: Transport,
    terms: Terms,
    epilogue: Epilogue,
    product: torch.Tensor,
    kept: torch.Tensor | None,
) -> Launch:
    """`sum(a @ b)` over up to three terms, in one accumulator."""
    (m, n), weights, order = product.shape, [b for _, b in terms], transport.params.order  # type: ignore[attr-defined]
    second_from, third_from, steps = operands.block_ends(tuple([weight.shape[0] for weight in weights]), tile.k)
    columns = ceil_div(n, tile.n * order.abreast) * order.abreast
    sizes = Sizes(columns, steps, second_from, third_from, order.blocks * columns, 1)
    lefts = [describe(operands.aligned(a), tile.m, tile.k) for a, _ in terms]
    return _launch(
        *(chip, tile, call, transport, lefts, weights, [product], order, sizes, _extras([epilogue], m, [n]), kept),
        sums_terms=True,
        promoted=operands.is_promoted(terms[0][0].dtype, epilogue),
    )
