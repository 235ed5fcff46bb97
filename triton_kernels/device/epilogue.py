"""What becomes of half a tile once its steps are done."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import hopper

SCALE_BLOCK = tl.constexpr(128)


class Extras(NamedTuple):
    """Each may be empty. The first three hold a pointer, a length, a stride and a group's stride for each product."""

    row_scales: tl.tuple
    column_scales: tl.tuple
    biases: tl.tuple
    addend: tl.tuple  # a pointer, its rows, and the 16-byte vectors in a row and from one row to the next
    blocks: tl.tuple  # `BlockScales` for each product


class BlockScales(NamedTuple):
    """Scales for each 128 of a contraction: of each row on the left, and of each 128 columns on the right."""

    rows: tl.tensor
    height: tl.int32
    row_stride: tl.int32
    row_step: tl.int32
    columns: tl.tensor
    group_stride: tl.int32
    column_stride: tl.int32
    column_step: tl.int32


@triton.jit
def cut(total: tl.tensor, columns: tl.constexpr) -> tl.tuple:
    if total.shape[1] == columns:
        return (total,)
    else:
        left, right = hopper.halves(total)
        return cut(left, columns) + cut(right, columns)


@triton.jit
def _of_product(choices: tl.tuple, which: tl.tensor) -> tl.tuple:
    chosen = choices[0]
    for other in tl.static_range(1, len(choices)):
        if which == other:
            chosen = choices[other]
    return chosen


@triton.jit
def _entries(
    vectors: tl.tuple, which: tl.tensor, group: tl.tensor, indices: tl.tensor, neutral: tl.constexpr
) -> tl.tuple:
    """One tensor, or none if there are no vectors."""
    if len(vectors) == 0:
        return ()
    else:
        pointer, length, stride, group_stride = _of_product(vectors, which)
        return (tl.load(pointer + group * group_stride + indices.to(tl.int64) * stride, indices < length, neutral),)


@triton.jit
def read_vectors(
    extras: Extras, group: tl.tensor, row: tl.tensor, column: tl.tensor, which: tl.tensor, width: tl.constexpr
) -> tl.tuple:
    """The scales and biases for half a panel of product `which`. Few to a thread, so they can be read early."""
    rows, columns = row + hopper.indices(hopper.zeros(width // 2, width, 64), 0), column + hopper.one_each(width)
    return (
        _entries(extras.row_scales, which, 0, rows, 1.0),
        _entries(extras.column_scales, which, group, columns, 1.0),
        _entries(extras.biases, which, group, columns, 0.0),
    )


@triton.jit
def find_scales(
    extras: Extras,
    group: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    depth: tl.tensor,
    which: tl.tensor,
    total: tl.tensor,
) -> tl.tuple:
    """Where the block scales of half a panel start, how far it is from one to the next, and how many there are."""
    scales = _of_product(extras.blocks, which)
    rows = tl.minimum(row + hopper.indices(total, 0), scales.height - 1).to(tl.int64) * scales.row_stride
    columns = scales.columns + group * scales.group_stride + column // SCALE_BLOCK * scales.column_stride
    return scales.rows + rows, scales.row_step, columns, scales.column_step, tl.cdiv(depth, SCALE_BLOCK)


@triton.jit
def four_scales(found: tl.tuple, depth: tl.tensor) -> tl.tuple:
    """The number of the block at `depth`, and the scales of four blocks from it on."""
    rows, row_step, columns, column_step, count = found
    first = depth // SCALE_BLOCK
    return first, hopper.load_four(rows, row_step, first, count), hopper.load_four(columns, column_step, first, count)


@triton.jit
def four_factors(scales: tl.tuple) -> tl.tuple:
    """The products of `four_scales`, with the number of their first block."""
    return scales[0], scales[1] * scales[2]


@triton.jit
def factors(four: tl.tuple, depth: tl.tensor) -> tl.tensor:
    """For each row of the step that starts at `depth`."""
    return hopper.one_of_four(four[1], depth // SCALE_BLOCK - four[0])


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate / (1.0 + tl.exp(-gate)) * up


@triton.jit
def finished(panel: tl.tensor, vectors: tl.tuple, row: tl.tensor, column: tl.tensor, extras: Extras) -> tl.tensor:
    """Scale half a panel, and add what is to be added."""
    row_scales, column_scales, biases = vectors
    if len(row_scales) > 0:
        panel *= hopper.spread(row_scales[0], panel, 0).to(tl.float32)[:, None]
    if len(column_scales) > 0:
        panel *= hopper.spread(column_scales[0], panel, 1).to(tl.float32)[None, :]
    if len(biases) > 0:
        panel += hopper.spread(biases[0], panel, 1).to(tl.float32)[None, :]
    if len(extras.addend) > 0:
        pointer, height, length, pitch = extras.addend
        rows, columns = row + hopper.indices(panel, 0), column + hopper.indices(panel, 1)
        lanes: tl.constexpr = 128 // pointer.dtype.element_ty.primitive_bitwidth
        cells = pointer + rows.to(tl.int64)[:, None] * (pitch * lanes) + columns[None, :]
        panel += tl.load(cells, (rows < height)[:, None] & (columns < length * lanes)[None, :], 0.0).to(tl.float32)
    return panel


@triton.jit
def join_shares(
    panels: tl.tuple, scratch: tl.tensor, counters: tl.tensor, share: tl.tensor, shares: tl.tensor, half: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Add up half a tile whose steps were divided into `shares`. Returns the sum, and whether this program has it.

    No program waits for another: the last to finish adds the shares up, always in the same order.
    """
    size: tl.constexpr = panels[0].shape[0] * panels[0].shape[1]
    cells = hopper.indices(panels[0], 0)[:, None] * panels[0].shape[1] + hopper.indices(panels[0], 1)[None, :]
    for index in tl.static_range(len(panels)):
        tl.store(scratch + ((2 * share + half) * len(panels) + index) * size + cells, panels[index])
    tile = share // shares
    tl.debug_barrier()
    is_last = tl.atomic_add(counters + 2 * tile + half, 1, sem="acq_rel", scope="gpu") == shares - 1
    if is_last:
        tl.store(counters + 2 * tile + half, 0)
        panels = _read_share(scratch + (2 * tile * shares + half) * len(panels) * size, cells, len(panels))
        for other in range(tile * shares + 1, (tile + 1) * shares):
            terms, sums = _read_share(scratch + (2 * other + half) * len(panels) * size, cells, len(panels)), ()
            for index in tl.static_range(len(panels)):
                sums += (panels[index] + terms[index],)  # type: ignore[assignment]
            panels = sums
    return panels, is_last


@triton.jit
def _read_share(start: tl.tensor, cells: tl.tensor, count: tl.constexpr) -> tl.tuple:
    panels = ()
    for index in tl.static_range(count):
        panels += (tl.load(start + index * cells.numel + cells, cache_modifier=".cg"),)  # type: ignore[assignment]
    return panels
