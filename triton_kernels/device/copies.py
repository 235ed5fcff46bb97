"""The primitives with which one warp moves data. `ptx.py` says how such code is written.

A warp's *buffer* in shared memory has a row of `width` bytes for each lane. On Hopper and later, each lane fills or
empties its row with one bulk copy. Unlike ordinary loads, those do not stall a matmul on the same SM while they queue
on a link. Earlier chips, where no matmul runs beside them, walk the rows with 16-byte copies.
"""

import triton
import triton.language as tl

from . import ptx

# The start of a walk over the rows of a buffer, whose operands are $1 to $5 of `fetch` and `put`.
_EACH_ROW = tl.constexpr("""{
    .reg .pred p;
    .reg .b32 rows, row, low, high, offset, near;
    .reg .b64 far, first, second;
    setp.ne.b32 p, $5, 0;
    vote.sync.ballot.b32 rows, p, -1;
    mov.u32 offset, %laneid;
    shl.b32 offset, offset, 4;
    bar.warp.sync -1;
    NEXT:
    setp.eq.b32 p, rows, 0;
    @p bra.uni DONE;
    bfind.u32 row, rows;
    bfi.b32 rows, 0, rows, row, 1;
    mov.b64 {low, high}, $3;
    shfl.sync.idx.b32 low, low, row, 31, -1;
    shfl.sync.idx.b32 high, high, row, 31, -1;
    mov.b64 far, {low, high};
    mad.wide.u32 far, offset, 1, far;
    mad.lo.u32 near, row, $2, $1;
    add.u32 near, near, offset;
    setp.lt.u32 p, offset, $4;
    """)
_END_OF_ROWS = tl.constexpr("bra.uni NEXT; DONE: } // $0")
# The same operands, for a bulk copy of each lane's own row.
_OWN_ROW = tl.constexpr("""{
    .reg .pred p, first;
    .reg .b32 lane, near, bytes;
    setp.ne.b32 p, $5, 0;
    mov.u32 lane, %laneid;
    mad.lo.u32 near, lane, $2, $1;
    """)


@triton.jit
def reserve(size: tl.constexpr) -> tl.tensor:
    """The address of this many bytes of shared memory. For a kernel's first lines, which the compiler never repeats."""
    # Triton's own shared memory follows, and its swizzled blocks must start on a kilobyte.
    declaration: tl.constexpr = f".shared .align 1024 .b8 reserved[{(size + 1023) // 1024 * 1024}];"
    code: tl.constexpr = "{" + declaration + "mov.u32 $0, reserved; }"
    return ptx.asm(code, "=r", ())


@triton.jit
def set_up(barrier: tl.tensor, hopper: tl.constexpr) -> None:
    """Ready the eight bytes by which a warp learns that a `fetch` is complete."""
    if hopper:
        code: tl.constexpr = """{
            .reg .pred p;
            mov.u32 $0, %laneid;
            setp.eq.u32 p, $0, 0;
            @p mbarrier.init.shared::cta.b64 [$1], 1;
            fence.proxy.async.shared::cta;
            bar.warp.sync -1;
            }"""
        ptx.asm(code, "=&r,r,~{memory}", (barrier,))


@triton.jit
def follow_acquires(hopper: tl.constexpr) -> None:
    """Keep later bulk copies and TMA, which are another proxy, behind what this warp has acquired."""
    ptx.on_hopper("fence.proxy.async.global;", hopper)


@triton.jit
def fetch(
    buffer: tl.tensor,
    width: tl.constexpr,
    sources: tl.tensor,
    size: tl.tensor,
    mask: tl.tensor,
    barrier: tl.tensor,
    hopper: tl.constexpr,
) -> None:
    """Start to copy `size` bytes from each lane's source to its row. Neither kind of copy is served from L1."""
    bulk: tl.constexpr = """
        vote.sync.ballot.b32 bytes, p, -1;
        popc.b32 bytes, bytes;
        mul.lo.u32 bytes, bytes, $4;
        setp.eq.u32 first, lane, 0;
        @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$6], bytes;
        bar.warp.sync -1;
        @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [near], [$3], $4, [$6];
        } // $0"""
    walk: tl.constexpr = "@p cp.async.cg.shared.global [near], [far], 16;"
    code: tl.constexpr = _OWN_ROW + bulk if hopper else _EACH_ROW + walk + _END_OF_ROWS
    ptx.asm(code, "=r,r,r,l,r,r,r,~{memory}", (buffer, width, sources, size, mask.to(tl.int32), barrier))


@triton.jit
def await_fetch(barrier: tl.tensor, fetched: tl.tensor, hopper: tl.constexpr) -> None:
    """Wait for the last `fetch`, before which there were `fetched` others."""
    bulk: tl.constexpr = """{
        .reg .pred p;
        SPIN:
        mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;
        @!p bra SPIN;
        }"""
    code: tl.constexpr = (bulk if hopper else "cp.async.wait_all;") + "bar.warp.sync -1; // $0"
    ptx.asm(code, "=r,r,r,~{memory}", (barrier, fetched & 1))


@triton.jit
def put(
    buffer: tl.tensor, width: tl.constexpr, targets: tl.tensor, size: tl.tensor, mask: tl.tensor, hopper: tl.constexpr
) -> None:
    """Start to copy `size` bytes from each lane's row to its target, and wait until the buffer has been read."""
    bulk: tl.constexpr = """
        @p cp.async.bulk.global.shared::cta.bulk_group [$3], [near], $4;
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0;
        } // $0"""
    walk: tl.constexpr = "@p ld.shared.v2.b64 {first, second}, [near]; @p st.global.v2.b64 [far], {first, second};"
    code: tl.constexpr = _OWN_ROW + bulk if hopper else _EACH_ROW + walk + _END_OF_ROWS
    ptx.asm(code, "=r,r,r,l,r,r,~{memory}", (buffer, width, targets, size, mask.to(tl.int32)))


@triton.jit
def complete_stores(hopper: tl.constexpr) -> None:
    """Wait until this thread's bulk and TMA stores are written, and not just read from shared memory.

    Completion includes a proxy fence, so the writes then count as this thread's own, and a later release covers them.
    """
    ptx.on_hopper("cp.async.bulk.wait_group 0;", hopper)


@triton.jit
def load_vector(address: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Sixteen bytes of this device's memory, as two words."""
    code: tl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.b64 $0, 0; mov.b64 $1, 0; @p ld.global.cg.v2.b64 {$0, $1}, [$2]; }"
    )
    return ptx.asm(code, "=&l,=&l,l,r,~{memory}", (address, mask.to(tl.int32)), (tl.int64, tl.int64))


@triton.jit
def store_vector(address: tl.tensor, mask: tl.tensor, vector: tl.tuple) -> None:
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p st.global.v2.b64 [$1], {$3, $4}; } // $0"
    ptx.asm(code, "=r,l,r,l,l,~{memory}", (address, mask.to(tl.int32), vector[0], vector[1]))


@triton.jit
def read_words(address: tl.tensor) -> tl.tuple:
    """Four 32-bit words of shared memory."""
    code: tl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return ptx.asm(code, "=r,=r,=r,=r,r,~{memory}", (address,), (tl.int32, tl.int32, tl.int32, tl.int32))


@triton.jit
def write_words(address: tl.tensor, words: tl.tuple) -> None:
    """The same four words from every lane."""
    code: tl.constexpr = "st.shared.v4.b32 [$1], {$2, $3, $4, $5}; // $0"
    ptx.asm(code, "=r,r,r,r,r,r,~{memory}", (address, words[0], words[1], words[2], words[3]))


@triton.jit
def read_numbers(address: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """The numbers in sixteen bytes of shared memory, in float32."""
    words, numbers = read_words(address), ()
    for index in tl.static_range(4):
        word = words[index]
        if dtype == tl.float32:
            numbers += (word.to(dtype, bitcast=True),)  # type: ignore[assignment]
        elif dtype == tl.bfloat16:
            numbers += ((word << 16).to(tl.float32, bitcast=True), (word & -65536).to(tl.float32, bitcast=True))  # type: ignore[assignment]
        else:
            for half in tl.static_range(2):
                numbers += ((word >> 16 * half).to(tl.int16).to(dtype, bitcast=True).to(tl.float32),)  # type: ignore[assignment]
    return numbers


@triton.jit
def as_vector(numbers: tl.tuple, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What `read_numbers` gave, rounded and packed for `store_vector`."""
    if dtype == tl.float32:
        code: tl.constexpr = "mov.b64 $0, {$2, $3}; mov.b64 $1, {$4, $5};"
        constraints: tl.constexpr = "=&l,=&l,f,f,f,f"
    else:
        pair: tl.constexpr = "cvt.rn.bf16x2.f32 " if dtype == tl.bfloat16 else "cvt.rn.f16x2.f32 "
        rounding: tl.constexpr = f"{pair}a, $3, $2; {pair}b, $5, $4; {pair}c, $7, $6; {pair}d, $9, $8;"
        code: tl.constexpr = "{ .reg .b32 a, b, c, d;" + rounding + "mov.b64 $0, {a, b}; mov.b64 $1, {c, d}; }"  # type: ignore[no-redef]
        constraints: tl.constexpr = "=l,=l,f,f,f,f,f,f,f,f"  # type: ignore[no-redef]
    return tl.inline_asm_elementwise(code, constraints, numbers, dtype=(tl.int64, tl.int64), is_pure=True, pack=1)
