"""The one matmul, which every fused operator runs beside a transport.

A program stays on its SM and takes tiles from a counter, so SMs that another kernel holds delay nothing. Its warps have
roles. One loads operands into a ring of stages, as soon as the transport says that their rows have arrived. Two groups
of four multiply half a tile each. One tells the transport of each tile that is stored, and two are the transport's own.
The warps that multiply never touch the link, nor wait for a fence.

A tile is one or two *panels* wide, and each panel may belong to another weight. Each group of rows may have
weights of its own, as experts do.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon

from . import copies, epilogue, flags, hopper, ptx, tiles
from .epilogue import Extras
from .flags import CallInfo
from .hopper import Descriptor, Memory
from .state import SHARES_DONE, TILES_CLAIMED
from .tiles import Groups, Order

MOVERS = tl.constexpr(2)  # the transport's warps
_LEAVERS = tl.constexpr(MOVERS.value + 2)  # the warps that use the state to the end
WHOLE_ROW = tl.constexpr(1 << 30)  # more bytes than any row has


@dataclass(frozen=True)
class Config:
    """What is compiled into the matmul."""

    m: int  # a tile's rows, and a panel's columns
    panels: int
    k: int
    stages: int
    chunk: int  # columns of the result that take as many bytes as a step
    left: tl.dtype
    right: tl.dtype
    result: tl.dtype
    sums_terms: bool  # several operands are terms of one product, and not weights side by side
    contracts_rows: bool  # the left operand is described as its transpose, whose rows the transport brings
    right_transposed: bool  # the right operands are described as their transposes
    result_transposed: bool
    promoted: bool
    grouped: bool  # the right operands are stacks of matrices, and the others are described as windows of rows
    block_scaled: bool
    gated: bool  # a tile has the same columns of two weights, and the one result is their SwiGLU


class Sizes(NamedTuple):
    """Operands are counted end to end: terms in steps, and weights in panels."""

    columns: tl.int32  # of tiles
    steps: tl.int32
    second_from: tl.int32
    third_from: tl.int32
    whole: tl.int32  # tiles that one program computes alone. The others are too few for a wave.
    shares: tl.int32  # programs that divide the steps of each of the others
    first_step: tl.int32 = 0  # the steps start with this one, whose bytes the transport brings first, and wrap around
    head: tl.int32 = 0  # bytes that come before a row of the left operand, and hold its scales


class _Ring(NamedTuple):
    lefts: Memory
    rights: Memory
    filled: Memory  # a barrier for each stage
    emptied: Memory
    prepared: Memory  # the warps that multiply have done their part for the transport
    stored: Memory  # they have stored a tile
    noted: Memory  # the warp that publishes knows which
    buffers: tl.tensor
    notes: tl.tensor  # 32 bytes on the tile that starts in each stage, then on the one that is stored


class _Cursor(NamedTuple):
    """Where the warps that multiply are."""

    stage: tl.tensor  # which is filled
    parity: tl.tensor
    used: tl.tensor  # the stage before, which they have yet to free, or -1
    note_parity: tl.tensor
    last_block: tl.tensor  # of the tile before, which they have yet to hand over, or -1
    last_tile: tl.tensor


class _Job(NamedTuple):
    call: CallInfo
    params: tl.tuple
    order: Order
    sizes: Sizes
    groups: Groups
    lefts: tl.tuple
    rights: tl.tuple
    ring: _Ring


class _Results(NamedTuple):
    products: tl.tuple
    kept: tl.tuple  # this and the next have one entry or none
    scratch: tl.tuple
    extras: Extras


@triton.jit
def _pick(matrices: tl.tuple, index: tl.tensor, sizes: Sizes) -> tuple[Descriptor, tl.tensor, tl.tensor]:
    """Of up to three matrices laid end to end: the one that holds block `index`, its number, and the block in it."""
    chosen, which, within = matrices[0], 0, index
    for other in tl.static_range(1, len(matrices)):
        start = sizes.second_from if other == 1 else sizes.third_from
        if index >= start:
            chosen, which, within = matrices[other], other, index - start
    return chosen, which, within


@triton.jit
def _next_stage(stage: tl.tensor, parity: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    wraps = stage == config.stages - 1
    return tl.where(wraps, 0, stage + 1), tl.where(wraps, parity ^ 1, parity)


@triton.jit
def _window(row: tl.tensor, end: tl.tensor, height: tl.constexpr, column: tl.tensor) -> tl.tuple:
    """A block's place in the window that ends with its group, so that TMA leaves out the next group's rows."""
    count = tl.minimum(end - row, height)
    return row + count, height - count, column


@triton.jit
def _load_step(
    job: _Job,
    stage: tl.tensor,
    rows: tl.tuple,
    column: tl.tensor,
    step: tl.tensor,
    config: tl.constexpr,
) -> None:
    ring = job.ring
    group, row, end = rows
    hopper.expect(ring.filled, stage, (1 + config.panels) * config.m * config.k * config.left.primitive_bitwidth // 8)
    a, _, depth = _pick(job.lefts, step, job.sizes)
    if config.contracts_rows:
        memory = hopper.block(ring.lefts, stage, config.k, config.m, config.left)
        hopper.load(a, (depth * config.k, row), memory, ring.filled, stage)
    else:
        memory = hopper.block(ring.lefts, stage, config.m, config.k, config.left)
        if config.grouped:
            hopper.load(a, _window(row, end, config.m, depth * config.k), memory, ring.filled, stage)
        else:
            hopper.load(a, (row, depth * config.k), memory, ring.filled, stage)
    panels: tl.constexpr = config.panels
    for index in tl.static_range(panels):
        panel = column * config.panels + index
        if config.sums_terms:
            b, _, _ = _pick(job.rights, step, job.sizes)
        elif config.gated:
            b, panel = job.rights[index], column
        else:
            b, _, panel = _pick(job.rights, panel, job.sizes)
        if config.right_transposed:
            target = hopper.block(ring.rights, stage * config.panels + index, config.m, config.k, config.right)
            place = (panel * config.m, depth * config.k)
        else:
            target = hopper.block(ring.rights, stage * config.panels + index, config.k, config.m, config.right)
            place = (depth * config.k, panel * config.m)
        if config.grouped:
            hopper.load(b, (group, place[0], place[1]), target, ring.filled, stage)
        else:
            hopper.load(b, place, target, ring.filled, stage)


@triton.jit
def _load(job: _Job, config: tl.constexpr, hooks: tl.constexpr) -> None:
    """Claim tiles, and fill a stage for each of their steps. One more stage stays empty, for the epilogue to use."""
    order, sizes, ring = job.order, job.sizes, job.ring
    step_bytes: tl.constexpr = config.k * config.left.primitive_bitwidth // 8
    warp = flags.begin(job.call)
    item = flags.claim(warp, TILES_CLAIMED)
    if hooks.await_own is not None:
        hooks.await_own(warp, job.params, hooks)
    stage, parity, arrived = 0, 1, 0
    while item < sizes.whole + (order.blocks * sizes.columns - sizes.whole) * sizes.shares:
        tile, share, start, stop = item, item - sizes.whole, 0, sizes.steps
        if share >= 0:
            tile, part = sizes.whole + share // sizes.shares, share % sizes.shares
            start, stop = sizes.steps * part // sizes.shares, sizes.steps * (part + 1) // sizes.shares
        across = sizes.columns // order.abreast
        position, column = tiles.swept(tile // order.abreast, order.blocks, across, order.lead, order.band)
        block, column = tiles.block_at(order, position), column * order.abreast + tile % order.abreast
        if config.grouped:
            group, row, end = tiles.rows_of(job.groups, block, config.m)
        else:
            group, row, end = 0, block * config.m, tl.minimum((block + 1) * config.m, job.groups.rows)
        if not config.contracts_rows:
            arrived = 0
        for index in range(start, stop):
            step = index + sizes.first_step
            step = tl.where(step < sizes.steps, step, step - sizes.steps)
            if config.contracts_rows:  # every tile needs every row, so the steps follow the order of their arrival
                block_steps: tl.constexpr = config.m // config.k
                rows = tiles.block_at(job.params.order, index // block_steps)
                step = rows * block_steps + index % block_steps
                if index >= arrived:
                    hooks.await_rows(
                        warp, job.params, rows * config.m, (rows + 1) * config.m, rows * 0 + WHOLE_ROW, hooks
                    )
                    arrived = (index // block_steps + 1) * block_steps
            elif hooks.await_rows is not None:  # noqa: SIM102 - decided at compile time, unlike the test inside
                if index >= arrived:
                    last_byte = sizes.head + (index + 1) * step_bytes - 1
                    arrived = (
                        hooks.await_rows(warp, job.params, row, end, last_byte, hooks) - sizes.head
                    ) // step_bytes
            hopper.wait(ring.emptied, stage, parity)
            if index == start:
                copies.write_words(ring.notes + 32 * stage, (block, column, stop - start, share))
                if config.grouped or config.block_scaled:
                    copies.write_words(ring.notes + 32 * stage + 16, (group, row, end, start))
            _load_step(job, stage, (group, row, end), column, step, config)
            stage, parity = _next_stage(stage, parity, config)
        item = flags.claim(warp, TILES_CLAIMED)
        hopper.wait(ring.emptied, stage, parity)
        hopper.arrive(ring.filled, stage)
        stage, parity = _next_stage(stage, parity, config)
    hopper.wait(ring.emptied, stage, parity)
    copies.write_words(ring.notes + 32 * stage, (0, 0, 0, 0))  # no steps: the end
    hopper.arrive(ring.filled, stage)
    hopper.wait(ring.prepared, 0, 0)
    flags.leave(warp, _LEAVERS, hooks.ends_call)


@triton.jit
def _operands(ring: _Ring, stage: tl.tensor, half: tl.constexpr, config: tl.constexpr) -> tuple[Memory, Memory]:
    if config.contracts_rows:
        a = hopper.transposed(hopper.block(ring.lefts, 2 * stage + half, config.k, config.m // 2, config.left))
    else:
        a = hopper.block(ring.lefts, 2 * stage + half, config.m // 2, config.k, config.left)
    if config.right_transposed:
        b = hopper.transposed(hopper.block(ring.rights, stage, config.panels * config.m, config.k, config.right))
    else:
        b = hopper.block(ring.rights, stage, config.k, config.panels * config.m, config.right)
    return a, b


@triton.jit
def _places(
    job: _Job, results: _Results, group: tl.tensor, row: tl.tensor, column: tl.tensor, config: tl.constexpr
) -> tl.tuple:
    """For each panel of a tile: its product, its first column there, and its scales and biases."""
    panels: tl.constexpr = 1 if config.gated else config.panels
    places = ()
    for index in tl.static_range(panels):
        c, which, panel = _pick(results.products, column * panels + index, job.sizes)
        vectors = epilogue.read_vectors(results.extras, group, row, panel * config.m, which, config.m)
        places += ((c, panel * config.m, vectors),)  # type: ignore[assignment]
    return places


@triton.jit
def _store(
    job: _Job,
    results: _Results,
    stage: tl.tensor,
    panels: tl.tuple,
    row: tl.tensor,
    end: tl.tensor,
    places: tl.tuple,
    half: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """Store half a tile through its half of an empty stage, which has room for a chunk, and one more for each panel."""
    rooms: tl.constexpr = 1 + config.panels
    per_panel: tl.constexpr = config.m // config.chunk
    height: tl.constexpr = config.chunk if config.result_transposed else config.m // 2
    width: tl.constexpr = config.m // 2 if config.result_transposed else config.chunk
    for index in tl.static_range(len(panels) * per_panel):
        c, start, vectors = places[index // per_panel]
        if index % per_panel == 0:
            panel = epilogue.finished(panels[index // per_panel], vectors, row, start, results.extras)
            chunks = epilogue.cut(ptx.round_to(panel, config.result), config.chunk)
        chunk, start = chunks[index % per_panel], start + index % per_panel * config.chunk
        if index % rooms == 0:
            memory = hopper.block(job.ring.lefts, 2 * stage + half, height, width, config.result)
        else:
            room = (2 * stage + half) * config.panels + index % rooms - 1
            memory = hopper.block(job.ring.rights, room, height, width, config.result)
        if index >= rooms:
            hopper.await_reads((rooms - 1) * (1 + len(results.kept)))
            tl.debug_barrier()
        if config.result_transposed:
            hopper.stage(hopper.transposed(memory), chunk)
            place = (start, row)
        else:
            hopper.stage(memory, chunk)
            place = (row, start)
        if config.grouped:
            place = _window(row, end, height, start)
        hopper.store(c, place, memory)
        if len(results.kept) > 0:
            hopper.store(results.kept[0], place, memory)


@triton.jit
def _hand_over(ring: _Ring, block: tl.tensor, tile: tl.tensor, parity: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Tell the warp that publishes of the last tile, once it is in memory."""
    copies.complete_stores(True)
    hopper.wait(ring.noted, 0, parity)
    copies.write_words(ring.notes + 32 * config.stages, (block, tile, 0, 0))
    hopper.arrive(ring.stored, 0)
    return parity ^ 1


@triton.jit
def _advance(ring: _Ring, cursor: _Cursor, hands_over: tl.tensor, config: tl.constexpr, hooks: tl.constexpr) -> _Cursor:
    """Free the stage before this one, and wait for the next."""
    stage, parity, used, note_parity, last_block, last_tile = cursor
    hopper.await_reads(0)
    hopper.arrive(ring.emptied, tl.maximum(used, 0), used >= 0)
    if hooks.publish is not None:  # noqa: SIM102
        if hands_over & (last_block >= 0):
            note_parity = _hand_over(ring, last_block, last_tile, note_parity, config)
    following, parity = _next_stage(stage, parity, config)
    hopper.wait(ring.filled, following, parity)
    return _Cursor(following, parity, stage, note_parity, last_block, last_tile)


@triton.jit
def _summed(sums: tl.tuple) -> tl.tensor:
    """`sums` has what the tensor cores hold. If it is promoted, the earlier steps' total follows, and any factors."""
    total = hopper.await_products(sums[0])
    if len(sums) > 2:
        total *= sums[2][:, None]
    if len(sums) > 1:
        total += sums[1]
    return total


@triton.jit
def _run_steps(
    ring: _Ring,
    span: tl.tuple,
    sums: tl.tuple,
    cursor: _Cursor,
    scaled: tl.tuple,
    half: tl.constexpr,
    config: tl.constexpr,
    hooks: tl.constexpr,
) -> tuple[tl.tuple, _Cursor]:
    """`span` is the first step, the end, and all the tile's steps. `scaled` has block scales, and the tile's start.

    Only a promotion comes between two steps. The halves take turns, so one promotes while the other multiplies.
    """
    first, stop, steps = span
    for index in range(first, stop):
        a, b = _operands(ring, cursor.stage, half, config)
        if config.promoted:
            total = hopper.await_products(_summed(sums))  # or the compiler puts the sum off, and copies its terms
            if half == 1:
                hopper.meet()
            started = (hopper.multiply(a, b, sums[0], False), total)
            if half == 0:
                hopper.meet()
        else:
            started = (hopper.multiply(a, b, sums[0], True),)  # type: ignore[assignment]
        if config.block_scaled:
            started += (epilogue.factors(scaled[0], (scaled[1] + index) * config.k),)  # type: ignore[assignment]
        sums, cursor = started, _advance(ring, cursor, index == tl.minimum(2, steps - 1), config, hooks)
    return sums, cursor


@triton.jit
def _compute(
    job: _Job,
    results: _Results,
    tile: tl.tuple,
    cursor: _Cursor,
    half: tl.constexpr,
    config: tl.constexpr,
    hooks: tl.constexpr,
) -> _Cursor:
    """Multiply half a tile, and store it through the empty stage that follows its steps."""
    ring = job.ring
    group, row, end, column, start, steps, share = tile
    places = _places(job, results, group, row, column, config)
    zeros = hopper.zeros(config.m // 2, config.panels * config.m, config.k)
    if config.block_scaled:
        _, which, panel = _pick(results.products, column, job.sizes)
        depth = job.sizes.steps * config.k
        found = epilogue.find_scales(results.extras, group, row, panel * config.m, depth, which, zeros)
        following = epilogue.four_scales(found, start * config.k)
        sums = (zeros, zeros, hopper.indices(zeros, 0) * 0.0)
        for first in range(0, steps, 4):  # a load takes longer than a step, so it has four to arrive in
            scales, following = (
                epilogue.four_factors(following),
                epilogue.four_scales(found, (start + first + 4) * config.k),
            )
            span = (first, tl.minimum(first + 4, steps), steps)
            sums, cursor = _run_steps(ring, span, sums, cursor, (scales, start), half, config, hooks)
    elif config.promoted:
        sums, cursor = _run_steps(ring, (0, steps, steps), (zeros, zeros), cursor, (), half, config, hooks)
    else:
        sums, cursor = _run_steps(ring, (0, steps, steps), (zeros,), cursor, (), half, config, hooks)
    panels = epilogue.cut(_summed(sums), config.m)
    hopper.arrive(ring.emptied, cursor.used)
    if config.gated:  # rounded first, to give the bits that a kernel of its own would
        gate, up = ptx.round_to(panels[0], config.result), ptx.round_to(panels[1], config.result)
        panels = (epilogue.swiglu(gate.to(tl.float32), up.to(tl.float32)),)
    if len(results.scratch) == 0:
        _store(job, results, cursor.stage, panels, row, end, places, half, config)
    else:
        is_whole = share < 0
        if share >= 0:
            counters = (job.call.state + SHARES_DONE).to(tl.pointer_type(tl.int32))
            scratch, shares = results.scratch[0], job.sizes.shares
            panels, is_whole = epilogue.join_shares(panels, scratch, counters, share, shares, half)
        if is_whole:
            _store(job, results, cursor.stage, panels, row, end, places, half, config)
    return cursor


@triton.jit
def _multiply(job: _Job, results: _Results, half: tl.constexpr, config: tl.constexpr, hooks: tl.constexpr) -> None:
    ring = job.ring
    if hooks.prepare is not None:
        hooks.prepare(flags.begin(job.call), job.params, hooks)
    hopper.arrive(ring.prepared, 0)
    hopper.wait(ring.filled, 0, 0)
    block, column, steps, share = copies.read_words(ring.notes)
    zero = block * 0
    cursor = _Cursor(zero, zero, zero - 1, zero + 1, zero - 1, zero)
    while steps > 0:
        if config.grouped or config.block_scaled:
            group, row, end, start = copies.read_words(ring.notes + 32 * cursor.stage + 16)
        else:
            group, row, end, start = 0, block * config.m, job.groups.rows, 0
        row += half * (config.m // 2)
        if half == 0 or row < end:
            tile = (group, row, end, column, start, steps, share)
            cursor = _compute(job, results, tile, cursor, half, config, hooks)
        else:  # the other half has all of a short block's rows, and the tensor cores to itself
            for index in range(steps):
                if config.promoted:
                    hopper.meet()
                cursor = _advance(ring, cursor, index == 0, config, hooks)
            hopper.arrive(ring.emptied, cursor.used)
        stage, parity = _next_stage(cursor.stage, cursor.parity, config)
        cursor = _Cursor(stage, parity, cursor.stage, cursor.note_parity, block, share + job.sizes.whole)
        hopper.wait(ring.filled, stage, parity)
        block, column, steps, share = copies.read_words(ring.notes + 32 * stage)
    if hooks.publish is not None:
        note_parity = cursor.note_parity
        if cursor.last_block >= 0:
            note_parity = _hand_over(ring, cursor.last_block, cursor.last_tile, note_parity, config)
        _hand_over(ring, -1, 0, note_parity, config)
    hopper.await_reads(0)  # shared memory goes with the program


@triton.jit
def _publish(job: _Job, config: tl.constexpr, hooks: tl.constexpr) -> None:
    ring, warp = job.ring, flags.begin(job.call)
    if hooks.publish is not None:
        block, parity = 0, 0
        while block >= 0:
            hopper.wait(ring.stored, 0, parity)
            block, tile, _, _ = copies.read_words(ring.notes + 32 * config.stages)
            hopper.arrive(ring.noted, 0)
            if block >= 0:
                hooks.publish(warp, job.params, block, tile, hooks)
            parity ^= 1
    flags.leave(warp, _LEAVERS, hooks.ends_call)


@triton.jit
def _move(job: _Job, config: tl.constexpr, hooks: tl.constexpr) -> None:
    warp = flags.begin(job.call)
    if hooks.move is not None:
        mover = ptx.warp() % MOVERS
        hooks.move(warp, job.params, job.ring.buffers + mover * hooks.buffer_bytes, mover, hooks)
    flags.leave(warp, _LEAVERS, hooks.ends_call)


@triton.jit
def _present(first: tl.tensor | None, second: tl.tensor | None = None, third: tl.tensor | None = None) -> tl.tuple:
    if first is None:
        return ()
    else:
        return (first,) + _present(second, third)  # noqa: RUF005 - Triton cannot unpack into a tuple


@triton.jit
def _run_roles(job: _Job, results: _Results, config: tl.constexpr, hooks: tl.constexpr) -> None:
    # The warps and registers are for the roles after the first. 128 x (192 + 192 + 120) are all that there are.
    hopper.specialize(
        [
            (_multiply, (job, results, 0, config, hooks)),
            (_multiply, (job, results, 1, config, hooks)),
            (_move, (job, config, hooks)),
            (_load, (job, config, hooks)),
            (_publish, (job, config, hooks)),
        ],
        [4, MOVERS, 1, 1],
        [192, 120, 120, 120],
    )


@gluon.jit
def matmul(
    a0: Descriptor,
    a1: Descriptor | None,
    a2: Descriptor | None,
    b0: Descriptor,
    b1: Descriptor | None,
    b2: Descriptor | None,
    c0: Descriptor,
    c1: Descriptor | None,
    c2: Descriptor | None,
    kept: Descriptor | None,
    scratch: tl.tensor | None,
    extras: Extras,
    call: CallInfo,
    params: tl.tuple,
    order: Order,
    sizes: Sizes,
    groups: Groups,
    config: tl.constexpr,
    hooks: tl.constexpr,
) -> None:
    """`c_i = a @ b_i`, or `c = sum(a_i @ b_i)` with a copy in `kept`. `params` and `hooks` are the transport."""
    buffers = copies.reserve(MOVERS * hooks.buffer_bytes + 32 * (config.stages + 1))
    ring = _Ring(
        hopper.new_blocks(config.stages, config.m, config.k, config.left),
        hopper.new_blocks(config.stages * config.panels, config.m, config.k, config.right),
        hopper.new_barriers(config.stages, 1),
        hopper.new_barriers(config.stages, 2),
        hopper.new_barriers(1, 2),
        hopper.new_barriers(1, 2),
        hopper.new_barriers(1, 1),
        buffers,
        buffers + MOVERS * hooks.buffer_bytes,
    )
    results = _Results(_present(c0, c1, c2), _present(kept), _present(scratch), extras)
    ptx.await_previous_kernel(True)
    ptx.start_next_kernel(True)
    if config.grouped:
        blocks = tiles.counted(groups, 0, order.blocks)
        order = Order(blocks, order.first, blocks, 1, order.length, 1, order.lead, order.band, order.abreast)
        columns, steps, second_from, third_from, _, shares, first_step, head = sizes
        sizes = Sizes(columns, steps, second_from, third_from, blocks * columns, shares, first_step, head)
    job = _Job(call, params, order, sizes, groups, _present(a0, a1, a2), _present(b0, b1, b2), ring)
    _run_roles(job, results, config, hooks)
