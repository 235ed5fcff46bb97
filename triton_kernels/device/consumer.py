"""The warps of the matmul that multiply. Each group of four computes and stores half of every tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import copies, epilogue, flags, hopper, ptx
from .hopper import Memory
from .job import Job, Results, Ring, next_stage, pick, window
from .state import SHARES_DONE


class _Cursor(NamedTuple):
    """Where the warps that multiply are."""

    stage: tl.tensor  # which is filled
    parity: tl.tensor
    used: tl.tensor  # the stage before, which they have yet to free, or -1
    note_parity: tl.tensor
    last_block: tl.tensor  # of the tile before, which they have yet to hand over, or -1
    last_tile: tl.tensor


@triton.jit
def _operands(ring: Ring, stage: tl.tensor, half: tl.constexpr, config: tl.constexpr) -> tuple[Memory, Memory]:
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
    job: Job, results: Results, group: tl.tensor, row: tl.tensor, column: tl.tensor, config: tl.constexpr
) -> tl.tuple:
    """For each panel of a tile: its product, its first column there, and its scales and biases."""
    panels: tl.constexpr = 1 if config.gated else config.panels
    places = ()
    for index in tl.static_range(panels):
        c, which, panel = pick(results.products, column * panels + index, job.sizes)
        vectors = epilogue.read_vectors(results.extras, group, row, panel * config.m, which, config.m)
        places += ((c, panel * config.m, vectors),)  # type: ignore[assignment]
    return places


@triton.jit
def _store(
    job: Job,
    results: Results,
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
            place = window(row, end, height, start)
        hopper.store(c, place, memory)
        if len(results.kept) > 0:
            hopper.store(results.kept[0], place, memory)


@triton.jit
def _hand_over(ring: Ring, block: tl.tensor, tile: tl.tensor, parity: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Tell the warp that publishes of the last tile, once it is in memory."""
    copies.complete_stores(True)
    hopper.wait(ring.noted, 0, parity)
    copies.write_words(ring.notes + 32 * config.stages, (block, tile, 0, 0))
    hopper.arrive(ring.stored, 0)
    return parity ^ 1


@triton.jit
def _advance(ring: Ring, cursor: _Cursor, hands_over: tl.tensor, config: tl.constexpr, hooks: tl.constexpr) -> _Cursor:
    """Free the stage before this one, and wait for the next."""
    stage, parity, used, note_parity, last_block, last_tile = cursor
    hopper.await_reads(0)
    hopper.arrive(ring.emptied, tl.maximum(used, 0), used >= 0)
    if hooks.publish is not None:  # noqa: SIM102
        if hands_over & (last_block >= 0):
            note_parity = _hand_over(ring, last_block, last_tile, note_parity, config)
    following, parity = next_stage(stage, parity, config)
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
    ring: Ring,
    span: tl.tuple,
    sums: tl.tuple,
    cursor: _Cursor,
    scaled: tl.tuple,
    half: tl.constexpr,
    config: tl.constexpr,
    hooks: tl.constexpr,
) -> tuple[tl.tuple, _Cursor]:
    """`span` is the first step, the end, and all the tile's steps. `scaled` has four factors, and the tile's start.

    Only a promotion comes between two steps. The halves take turns, so one promotes while the other multiplies.
    """
    first, stop, steps = span
    for index in range(first, stop):
        a, b = _operands(ring, cursor.stage, half, config)
        if config.promoted:
            total = hopper.await_products(_summed(sums))  # keeps the compiler from moving the sum past the next step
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
    job: Job,
    results: Results,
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
        _, which, panel = pick(results.products, column, job.sizes)
        depth = job.sizes.steps * config.k
        found = epilogue.find_scales(results.extras, group, row, panel * config.m, depth, which, zeros)
        following = epilogue.four_scales(found, start * config.k)
        sums = (zeros, zeros, hopper.indices(zeros, 0) * 0.0)  # a factor for each row
        for first in range(0, steps, 4):  # a load takes longer than a step, so it has four to arrive in
            scales = epilogue.four_factors(following)
            following = epilogue.four_scales(found, (start + first + 4) * config.k)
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
def consume(job: Job, results: Results, half: tl.constexpr, config: tl.constexpr, hooks: tl.constexpr) -> None:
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
        stage, parity = next_stage(cursor.stage, cursor.parity, config)
        cursor = _Cursor(stage, parity, cursor.stage, cursor.note_parity, block, share + job.sizes.whole)
        hopper.wait(ring.filled, stage, parity)
        block, column, steps, share = copies.read_words(ring.notes + 32 * stage)
    if hooks.publish is not None:
        note_parity = cursor.note_parity
        if cursor.last_block >= 0:
            note_parity = _hand_over(ring, cursor.last_block, cursor.last_tile, note_parity, config)
        _hand_over(ring, -1, 0, note_parity, config)
    hopper.await_reads(0)  # shared memory goes with the program
