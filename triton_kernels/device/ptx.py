"""The primitives that keep warps and ranks in step, which need PTX, and those that Triton's interpreter gets wrong.

Most are for one warp, whose lanes each hold their own value of what Triton takes for a scalar. Code that uses them may
branch only on what all lanes agree on. It runs alike in a warp of the matmul's kernel and in a kernel of its own.

Each has a stand-in of the same name in `interpreter/`, so the code above them is the same on a GPU and a CPU.
"""

from typing import Any

import triton
import triton.language as tl

from .state import MAX_RANKS


@tl.core.builtin
def asm(code: str, constraints: str, operands: Any, dtype: Any = tl.int32, _semantic: Any = None) -> tl.tensor:
    """PTX that the compiler must neither move nor drop. As a builtin, it serves both Triton and Gluon."""
    return tl.inline_asm_elementwise(code, constraints, list(operands), dtype, False, 1, _semantic=_semantic)


@triton.jit
def lane() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def warp() -> tl.tensor:
    """The warp's number in its program. Warps with the same role have consecutive numbers."""
    code: tl.constexpr = "mov.u32 $0, %tid.x; shr.u32 $0, $0, 5; shfl.sync.idx.b32 $0, $0, 0, 31, -1;"
    return asm(code, "=r", ())


@triton.jit
def from_lane(address: tl.tensor, source: tl.tensor) -> tl.tensor:
    """The 64 bits that lane `source` holds."""
    code: tl.constexpr = """{
        .reg .b32 low, high;
        mov.b64 {low, high}, $1;
        shfl.sync.idx.b32 low, low, $2, 31, -1;
        shfl.sync.idx.b32 high, high, $2, 31, -1;
        mov.b64 $0, {low, high};
        }"""
    return asm(code, "=l,l,r", (address, source), tl.int64)


@triton.jit
def spin_until(flags: tl.tensor, least: tl.tensor, timeout_ns: tl.tensor, record: tl.tensor) -> tl.tensor:
    """Poll a flag of rank `lane % 8` until it reaches `least`, modulo 64 bits, or the wait is hopeless.

    It is hopeless once time runs out, or the host has lost that rank. The host says so in words whose address is at
    `record`. Reading them crosses PCIe, so only a wait of over a millisecond does.

    Returns what was last seen. Another device wrote the flags and the data behind them, and only system scope holds
    both devices, so only there does an acquire pair with its release. The flags are in this device's memory, so
    polling does not load the link.
    """
    code: tl.constexpr = """{
        .reg .pred p, late;
        .reg .b64 seen, ahead, start, waited, lost;
        ld.acquire.sys.global.b64 seen, [$1];
        sub.s64 ahead, seen, $2;
        setp.ge.s64 p, ahead, 0;
        @p bra DONE;
        mov.u64 start, %globaltimer;
        SPIN:
        nanosleep.u32 100;
        mov.u64 waited, %globaltimer;
        sub.s64 waited, waited, start;
        setp.gt.s64 late, waited, 1000000;
        mov.b64 lost, 0;
        @late ld.global.b64 lost, [$4];
        @late mad.wide.s32 lost, $5, 8, lost;
        @late ld.relaxed.sys.global.b64 lost, [lost];
        ld.acquire.sys.global.b64 seen, [$1];
        sub.s64 ahead, seen, $2;
        setp.lt.s64 p, ahead, 0;
        setp.lt.and.s64 p, waited, $3, p;
        setp.eq.and.s64 p, lost, 0, p;
        @p bra SPIN;
        DONE:
        bar.warp.sync -1;
        mov.b64 $0, seen;
        }"""
    operands = (flags, least, timeout_ns, record, MAX_RANKS + lane() % MAX_RANKS)
    return asm(code, "=l,l,l,l,l,r,~{memory}", operands, tl.int64)


@triton.jit
def have_reached(flags: tl.tensor, least: tl.tensor) -> tl.tensor:
    """One look of `spin_until`: whether every lane's flag has reached `least`."""
    code: tl.constexpr = """{
        .reg .pred p;
        .reg .b64 seen;
        ld.acquire.sys.global.b64 seen, [$1];
        sub.s64 seen, seen, $2;
        setp.ge.s64 p, seen, 0;
        vote.sync.all.pred p, p, -1;
        bar.warp.sync -1;
        selp.b32 $0, 1, 0, p;
        }"""
    return asm(code, "=r,l,l,~{memory}", (flags, least)) != 0


@triton.jit
def trap_where(failed: tl.tensor, record: tl.tensor, lane: tl.tensor, fault: tl.tensor, rank: tl.tensor) -> None:
    """Leave `fault` in the host's words, whose address is at `record`, and kill the context: no result can be read."""
    # A quarter of a second lets the host print the cause first: NCCL's watchdog aborts a process whose context is dead.
    # Each rank waits longer than the last: of two processes that trap at once on one GPU, the driver may tell only one.
    code: tl.constexpr = """{
        .reg .pred p;
        .reg .b64 word, start;
        mov.b32 $0, 0;
        setp.eq.b32 p, $1, 0;
        @p bra FINE;
        ld.global.b64 word, [$2];
        mad.wide.s32 word, $3, 8, word;
        st.relaxed.sys.global.b64 [word], $4;
        fence.acq_rel.sys;
        mov.u64 start, %globaltimer;
        PAUSE:
        nanosleep.u32 1000000;
        mov.u64 word, %globaltimer;
        sub.s64 word, word, start;
        setp.lt.s64 p, word, $5;
        @p bra PAUSE;
        trap;
        FINE:
        }"""
    pause_ns = 250000000 + 700000000 * tl.cast(rank, tl.int64)
    asm(code, "=&r,r,l,r,l,l,~{memory}", (failed.to(tl.int32), record, lane, fault.to(tl.int64), pause_ns))


@triton.jit
def release(flags: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Store `value` to flags, releasing at system scope all that this warp has read, written and acquired.

    It is a plain store because PCIe peers need not support atomics.
    """
    code: tl.constexpr = """{
        .reg .pred p;
        bar.warp.sync -1;
        setp.ne.b32 p, $3, 0;
        @p st.release.sys.global.b64 [$1], $2;
        } // $0"""
    asm(code, "=r,l,l,r,~{memory}", (flags, value, mask.to(tl.int32)))


@triton.jit
def echo(sent: tl.tensor, flags: tl.tensor, value: tl.tensor, mask: tl.tensor, awaited: tl.constexpr) -> None:
    """Repeat in `flags` what was just released to `sent`. If it is `awaited`, only once it can be read from there."""
    read: tl.constexpr = "@p ld.relaxed.sys.global.b64 word, [$1];" if awaited else ""
    code: tl.constexpr = f"""{{
        .reg .pred p;
        .reg .b64 word;
        setp.ne.b32 p, $4, 0;
        mov.b64 word, $3;
        {read}
        @p st.relaxed.sys.global.b64 [$2], word;
        }} // $0"""
    asm(code, "=r,l,l,l,r,~{memory}", (sent, flags, value, mask.to(tl.int32)))


@triton.jit
def add(counter: tl.tensor, amount: tl.tensor, semantics: tl.constexpr) -> tl.tensor:
    """Add to a 32-bit counter once for the warp, and tell every lane what it held. All users are on this device."""
    code: tl.constexpr = f"""{{
        .reg .pred p;
        .reg .b32 lane, old;
        mov.u32 lane, %laneid;
        setp.eq.u32 p, lane, 0;
        mov.b32 old, 0;
        bar.warp.sync -1;
        @p atom.{semantics}.gpu.global.add.u32 old, [$1], $2;
        bar.warp.sync -1;
        shfl.sync.idx.b32 $0, old, 0, 31, -1;
        }}"""
    return asm(code, "=r,l,r,~{memory}", (counter, amount))


@triton.jit
def count(counter: tl.tensor, scope: tl.constexpr) -> None:
    """Add one to a 32-bit counter of this device, releasing the warp's writes, and do not wait for the answer.

    `scope` is "gpu" for a kernel to read them, and "sys" for the copy engine, which is no thread of the GPU.
    """
    code: tl.constexpr = f"""{{
        .reg .pred p;
        mov.u32 $0, %laneid;
        setp.eq.u32 p, $0, 0;
        bar.warp.sync -1;
        @p red.release.{scope}.global.add.u32 [$1], 1;
        }}"""
    asm(code, "=&r,l,~{memory}", (counter,))


@triton.jit
def tally(word: tl.tensor, amount: tl.tensor) -> None:
    """Add every lane's amount to a word that only the host reads."""
    code: tl.constexpr = """{
        .reg .pred p;
        .reg .b64 total;
        mov.u32 $0, %laneid;
        setp.eq.u32 p, $0, 0;
        redux.sync.add.u32 $0, $2, -1;
        cvt.u64.u32 total, $0;
        @p red.relaxed.gpu.global.add.u64 [$1], total;
        }"""
    asm(code, "=&r,l,r,~{memory}", (word, amount))


@triton.jit
def await_counts(counters: tl.tensor, counts: tl.tensor, last: tl.tensor, scope: tl.constexpr) -> tl.tensor:
    """Wait until the 32-bit counters of the lanes up to `last` show their counts. Returns the first lane that is short.

    Warps of this kernel raise them, and `scope` is "gpu": they have themselves acquired the peers' rows at system
    scope. Or a stream write does, which follows its copy with a barrier of scope "sys".

    No deadline is needed: copies wait for no peer, and the warps have one, whose trap ends the kernel.
    """
    code: tl.constexpr = f"""{{
        .reg .pred p;
        .reg .b32 seen;
        SPIN:
        ld.acquire.{scope}.global.b32 seen, [$1];
        setp.lt.s32 p, seen, $2;
        vote.sync.ballot.b32 seen, p, -1;
        brev.b32 seen, seen;
        clz.b32 $0, seen;
        setp.gt.s32 p, $0, $3;
        @p bra.uni DONE;
        nanosleep.u32 50;
        bra.uni SPIN;
        DONE:
        bar.warp.sync -1;
        }}"""
    return asm(code, "=&r,l,r,r,~{memory}", (counters, counts, last))


@triton.jit
def read_count(counters: tl.tensor) -> tl.tensor:
    """Each lane's 32-bit counter. Warps of this kernel raise them, as for `await_counts`."""
    return asm("ld.acquire.gpu.global.b32 $0, [$1];", "=r,l,~{memory}", (counters,))


@triton.jit
def await_either(counters: tl.tensor, counts: tl.tensor, waits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each half of the warp: how many of its lanes, from the first on, find their counts in their counters.

    If it `waits`, it looks again until one does. Warps of this kernel raise the counters, as for `await_counts`.
    """
    code: tl.constexpr = """{
        .reg .pred p;
        .reg .b32 seen, short;
        SPIN:
        ld.acquire.gpu.global.b32 seen, [$2];
        setp.lt.s32 p, seen, $3;
        vote.sync.ballot.b32 short, p, -1;
        and.b32 seen, short, 0x10001;
        setp.ne.b32 p, seen, 0x10001;
        setp.eq.or.b32 p, $4, 0, p;
        @p bra.uni DONE;
        nanosleep.u32 50;
        bra.uni SPIN;
        DONE:
        bar.warp.sync -1;
        brev.b32 short, short;
        clz.b32 seen, short;
        min.u32 $0, seen, 16;
        shl.b32 short, short, 16;
        clz.b32 seen, short;
        min.u32 $1, seen, 16;
        }"""
    return asm(code, "=&r,=&r,l,r,r,~{memory}", (counters, counts, waits.to(tl.int32)), (tl.int32, tl.int32))


@triton.jit
def store_pair(addresses: tl.tensor, mask: tl.tensor, low: tl.tensor, high: tl.tensor) -> None:
    """Store two adjacent words. A relaxed store at system scope reaches any device whole, each word by itself.

    That is enough for words that carry their own flags, since they publish no other memory.
    """
    code: tl.constexpr = """{
        .reg .pred p;
        mov.b32 $0, 0;
        setp.ne.b32 p, $2, 0;
        @p st.relaxed.sys.global.v2.b64 [$1], {$3, $4};
        }"""
    asm(code, "=&r,l,r,l,l,~{memory}", (addresses, mask.to(tl.int32), low, high))


@triton.jit
def load_pair(addresses: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The counterpart of `store_pair`. It is never served from L1, so polling sees a peer's store."""
    code: tl.constexpr = """{
        .reg .pred p;
        mov.b64 $0, $4;
        mov.b64 $1, $4;
        setp.ne.b32 p, $3, 0;
        @p ld.relaxed.sys.global.v2.b64 {$0, $1}, [$2];
        }"""
    return asm(code, "=&l,=&l,l,r,l,~{memory}", (addresses, mask.to(tl.int32), other), (tl.int64, tl.int64))


@triton.jit
def pause(like: tl.tensor) -> tl.tensor:
    """Give way for a moment, and return each lane's time in nanoseconds."""
    code: tl.constexpr = "nanosleep.u32 20; mov.u64 $0, %globaltimer; // $1"
    return asm(code, "=l,l", (like,), tl.int64)


@triton.jit
def on_hopper(instruction: tl.constexpr, hopper: tl.constexpr) -> None:
    if hopper:
        asm(instruction + " // $0", "=r,~{memory}", ())


@triton.jit
def start_next_kernel(hopper: tl.constexpr) -> None:
    """Let the stream's next kernel start once every program of this one has got here."""
    on_hopper("griddepcontrol.launch_dependents;", hopper)


@triton.jit
def await_previous_kernel(hopper: tl.constexpr) -> None:
    """Wait for the end of the kernel that let this one start early."""
    on_hopper("griddepcontrol.wait;", hopper)


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)
