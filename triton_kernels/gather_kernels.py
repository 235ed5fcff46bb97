"""All-gather and matmul, as two kernels that share the SMs.

`gather_rows` is small and goes first. `gather_matmul` starts beside it once all its programs run, and begins each tile
as soon as that tile's rows have arrived. Row `(o * ranks + rank) * inner + i` of the gathered matrix is row
`o * inner + i` of that rank's shard. Both kernels start at this rank's own rows and wrap around, so the ranks read
from different peers at any moment.

With `by_engine`, `gather_rows` only offers this rank's rows and meets the peers. The copy engine pulls theirs while the
matmul runs, and one flag says how far it has got.
"""

import triton
import triton.language as tl

from . import flags, ptx, tiles
from .state import ARRIVED, MATMULS_DONE, READERS_DONE, STAGED


@triton.jit
def _row_pointers(address: tl.tensor, rows: tl.tensor, vectors: tl.tensor) -> tl.tensor:
    pointers = (address + rows.to(tl.int64) * vectors * 16).to(tl.pointer_type(tl.int32))
    return tl.multiple_of(pointers, 16)[:, None]


@triton.jit
def _copy_rows(
    source: tl.tensor,
    target: tl.tensor,
    second_target: tl.tensor | None,
    valid: tl.tensor,
    vectors: tl.tensor,
    words: tl.constexpr,
) -> None:
    for start in range(0, vectors * 4, words):
        columns = (start + tl.arange(0, words))[None, :]
        mask = valid[:, None] & (columns < vectors * 4)
        data = tl.load(source + columns, mask, cache_modifier=".cg")
        tl.store(target + columns, data, mask)
        if second_target is not None:
            tl.store(second_target + columns, data, mask)


@triton.jit
def _count_arrivals(state: tl.tensor, rows: tl.tensor, valid: tl.tensor, block_m: tl.constexpr) -> None:
    tl.debug_barrier()
    tl.atomic_add(state + ARRIVED + rows // block_m, 1, valid, sem="release", scope="gpu")


@triton.jit
def gather_rows(
    state: tl.tensor,
    shard: tl.int64,
    gathered: tl.int64,
    rank: tl.int32,
    ranks: tl.int32,
    outer: tl.int32,
    inner: tl.int32,
    vectors: tl.int32,
    head_start: tl.int32,
    signature: tl.int32,
    timeout_ns: tl.int64,
    piece_rows: tl.constexpr,
    words: tl.constexpr,
    block_m: tl.constexpr,
    by_engine: tl.constexpr,
    hopper: tl.constexpr,
) -> None:
    """Offer this rank's rows, then pull the peers'. `shard` and `gathered` are addresses of rows of 16-byte vectors.

    The matmul is held back until the first `head_start` pieces are under way.
    """
    if head_start == 0:
        ptx.start_next_kernel(hopper)
    own_slot = flags.slot_address(state, rank)
    epoch = flags.current_epoch(state)
    piece = flags.claim(state)
    flags.await_free_slot(state, epoch, signature, timeout_ns)

    pieces = tl.cdiv(outer * inner, piece_rows)
    while piece < pieces:
        local = piece * piece_rows + tl.arange(0, piece_rows)
        valid = local < outer * inner
        rows = (local // inner * ranks + rank) * inner + local % inner
        _copy_rows(
            _row_pointers(shard, local, vectors),
            _row_pointers(own_slot, local, vectors),
            _row_pointers(gathered, rows, vectors),
            valid,
            vectors,
            words,
        )
        if flags.is_last(state + STAGED, pieces):
            flags.announce(state, epoch, signature)
        if not by_engine:
            _count_arrivals(state, rows, valid, block_m)
        piece = flags.claim(state)

    flags.await_announcements(state, epoch, signature, timeout_ns)
    if by_engine:
        tl.store(state + ARRIVED, inner.to(tl.int64))
    else:
        # Programs on SMs whose matmul is at work copy several times slower, so these pieces are claimed too.
        run = (ranks - 1) * inner  # the peers' rows between two runs of this rank's
        while (piece - pieces) * piece_rows < outer * run:
            if piece >= head_start:
                ptx.start_next_kernel(hopper)
            remote = (piece - pieces) * piece_rows + tl.arange(0, piece_rows)
            valid = remote < outer * run
            rows = (remote + (remote // run + rank + 1) * inner) % (outer * ranks * inner)
            segment = rows // inner
            source_rows = segment // ranks * inner + rows % inner
            _copy_rows(
                _row_pointers(flags.slot_address(state, segment % ranks), source_rows, vectors),
                _row_pointers(gathered, rows, vectors),
                None,
                valid,
                vectors,
                words,
            )
            piece = flags.claim(state)
            _count_arrivals(state, rows, valid, block_m)
        ptx.start_next_kernel(hopper)
        if flags.is_last(state + READERS_DONE, tl.num_programs(0)):
            flags.finish(state, epoch)


@triton.jit
def _await_rows(
    state: tl.tensor,
    block: tl.tensor,
    m: tl.tensor,
    own_row: tl.tensor,
    block_m: tl.constexpr,
    by_engine: tl.constexpr,
    hopper: tl.constexpr,
) -> tl.tensor:
    """The first row of a block, once all its rows have arrived."""
    row = block * block_m
    end = tl.minimum(row + block_m, m)
    if by_engine:
        distance = tl.where(row >= own_row, end - own_row, tl.minimum(end + m - own_row, m))
        return row + ptx.await_count(state + ARRIVED, distance, "sys", hopper)
    else:
        return row + ptx.await_count(state + ARRIVED + block, end - row, "gpu", hopper)


@triton.jit
def gather_matmul(
    state: tl.tensor,
    a: tl.tensor_descriptor,
    b0: tl.tensor_descriptor,
    b1: tl.tensor_descriptor | None,
    b2: tl.tensor_descriptor | None,
    c0: tl.tensor_descriptor,
    c1: tl.tensor_descriptor | None,
    c2: tl.tensor_descriptor | None,
    m: tl.int32,
    own_row: tl.int32,
    second_from: tl.int32,
    third_from: tl.int32,
    columns: tl.int32,
    steps: tl.int32,
    group: tl.int32,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    transposed: tl.constexpr,
    precision: tl.constexpr,
    by_engine: tl.constexpr,
    hopper: tl.constexpr,
) -> None:
    """`c_i = a @ b_i`, for up to three weights whose blocks of columns are counted end to end."""
    blocks = tl.cdiv(m, block_m)
    for tile in tl.range(tl.program_id(0), blocks * columns, tl.num_programs(0), flatten=True):
        position, column = tiles.grouped(tile, blocks, columns, group)
        block = (tl.cdiv(own_row, block_m) + position) % blocks
        row = _await_rows(state, block, m, own_row, block_m, by_engine, hopper)
        b, b_column = tiles.pick(column, second_from, third_from, b0, b1, b2)
        total = tl.zeros((block_m, block_n), tl.float32)
        for k in range(steps):
            total = tiles.step(total, a, b, row, b_column * block_n, k * block_k, transposed, precision)
        c, c_column = tiles.pick(column, second_from, third_from, c0, c1, c2)
        tiles.store(c, block * block_m, c_column * block_n, total)

    if flags.is_last(state + MATMULS_DONE, tl.num_programs(0)):
        # Whatever follows waits for this kernel alone, so this kernel must not end before the other.
        ptx.await_previous_kernel(hopper)
        tl.store(state + MATMULS_DONE, 0)
        flags.clear_counters(state, blocks)
        if by_engine:  # some tile has waited for the last copy
            flags.finish(state, flags.current_epoch(state))
