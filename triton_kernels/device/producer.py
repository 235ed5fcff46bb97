"""The warp of the matmul that claims tiles and loads their operands."""

import triton
import triton.language as tl

from . import copies, flags, hopper, tiles
from .job import LEAVERS, WHOLE_ROW, Job, next_stage, pick, window
from .state import TILES_CLAIMED


@triton.jit
def _load_step(
    job: Job,
    stage: tl.tensor,
    rows: tl.tuple,
    column: tl.tensor,
    step: tl.tensor,
    config: tl.constexpr,
) -> None:
    ring = job.ring
    group, row, end = rows
    hopper.expect(ring.filled, stage, (1 + config.panels) * config.m * config.k * config.left.primitive_bitwidth // 8)
    a, _, depth = pick(job.lefts, step, job.sizes)
    if config.contracts_rows:
        memory = hopper.block(ring.lefts, stage, config.k, config.m, config.left)
        hopper.load(a, (depth * config.k, row), memory, ring.filled, stage)
    else:
        memory = hopper.block(ring.lefts, stage, config.m, config.k, config.left)
        if config.grouped:
            hopper.load(a, window(row, end, config.m, depth * config.k), memory, ring.filled, stage)
        else:
            hopper.load(a, (row, depth * config.k), memory, ring.filled, stage)
    panels: tl.constexpr = config.panels
    for index in tl.static_range(panels):
        panel = column * config.panels + index
        if config.sums_terms:
            b, _, _ = pick(job.rights, step, job.sizes)
        elif config.gated:
            b, panel = job.rights[index], column
        else:
            b, _, panel = pick(job.rights, panel, job.sizes)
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
def produce(job: Job, config: tl.constexpr, hooks: tl.constexpr) -> None:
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
            stage, parity = next_stage(stage, parity, config)
        item = flags.claim(warp, TILES_CLAIMED)
        hopper.wait(ring.emptied, stage, parity)
        hopper.arrive(ring.filled, stage)
        stage, parity = next_stage(stage, parity, config)
    hopper.wait(ring.emptied, stage, parity)
    copies.write_words(ring.notes + 32 * stage, (0, 0, 0, 0))  # no steps: the end
    hopper.arrive(ring.filled, stage)
    hopper.wait(ring.prepared, 0, 0)
    flags.leave(warp, LEAVERS, hooks.ends_call)
