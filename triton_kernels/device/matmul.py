"""The one matmul, which every fused operator runs beside a transport.

A program stays on its SM and takes tiles from a counter, so SMs that another kernel holds delay nothing. Its warps have
roles. The producer loads operands into a ring of stages, as soon as the transport says that their rows have arrived.
Two consumers of four warps multiply half a tile each. One warp tells the transport of each tile that is stored, and two
are the transport's own. The consumers never touch the link, nor wait for a fence.

A tile is one or two *panels* wide, and each panel may belong to another weight. Each group of rows may have
weights of its own, as experts do.
"""

import triton
import triton.language as tl
from triton.experimental import gluon

from . import copies, flags, hopper, ptx, tiles
from .consumer import consume
from .epilogue import Extras
from .flags import CallInfo
from .hopper import Descriptor
from .job import LEAVERS, MOVERS, Job, Results, Ring, Sizes
from .producer import produce
from .tiles import Groups, Order


@triton.jit
def _publish(job: Job, config: tl.constexpr, hooks: tl.constexpr) -> None:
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
    flags.leave(warp, LEAVERS, hooks.ends_call)


@triton.jit
def _move(job: Job, config: tl.constexpr, hooks: tl.constexpr) -> None:
    warp = flags.begin(job.call)
    if hooks.move is not None:
        mover = ptx.warp() % MOVERS
        hooks.move(warp, job.params, job.ring.buffers + mover * hooks.buffer_bytes, mover, hooks)
    flags.leave(warp, LEAVERS, hooks.ends_call)


@triton.jit
def _present(first: tl.tensor | None, second: tl.tensor | None = None, third: tl.tensor | None = None) -> tl.tuple:
    if first is None:
        return ()
    else:
        return (first,) + _present(second, third)  # noqa: RUF005 - Triton cannot unpack into a tuple


@triton.jit
def _run_roles(job: Job, results: Results, config: tl.constexpr, hooks: tl.constexpr) -> None:
    # The warps and registers are for the roles after the first. 128 x (192 + 192 + 120) are all that there are.
    hopper.specialize(
        [
            (consume, (job, results, 0, config, hooks)),
            (consume, (job, results, 1, config, hooks)),
            (_move, (job, config, hooks)),
            (produce, (job, config, hooks)),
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
    ring = Ring(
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
    results = Results(_present(c0, c1, c2), _present(kept), _present(scratch), extras)
    ptx.await_previous_kernel(True)
    ptx.start_next_kernel(True)
    if config.grouped:
        blocks = tiles.counted(groups, 0, order.blocks)
        order = Order(blocks, order.first, blocks, 1, order.length, 1, order.lead, order.band, order.abreast)
        columns, steps, second_from, third_from, _, shares, first_step, head = sizes
        sizes = Sizes(columns, steps, second_from, third_from, blocks * columns, shares, first_step, head)
    job = Job(call, params, order, sizes, groups, _present(a0, a1, a2), _present(b0, b1, b2), ring)
    _run_roles(job, results, config, hooks)
