"""The steps of the protocol, as device functions of one warp. `docs/protocol.md` gives their order."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import copies, ptx
from .state import (
    ABSENT,
    ARRIVED,
    COMPUTED,
    DIFFERENT_CALL,
    DONE,
    EPOCH,
    INBOXES,
    MAX_RANKS,
    OUTBOXES,
    READY,
    RECORD,
    SIGNATURE_BITS,
    SLOTS,
    STALLED,
    TILES_CLAIMED,
    WARPS_DONE,
)


class CallInfo(NamedTuple):
    """What the host tells a kernel of its call."""

    state: tl.tensor
    signature: tl.int32
    timeout_ns: tl.int64
    rank: tl.int32
    mirrored: tl.int32
    counted_words: tl.int32  # from `ARRIVED` on, which the kernel clears as it ends


class Warp(NamedTuple):
    """What a warp needs for the protocol. It is read once, since every acquire empties the L1 cache."""

    call: CallInfo
    epoch: tl.tensor
    slot: tl.tensor  # this and the next two are the addresses for rank `lane % 8`
    inbox: tl.tensor
    outbox: tl.tensor


@triton.jit
def begin(call: CallInfo) -> Warp:
    lanes = call.state + ptx.lane() % MAX_RANKS
    epoch = tl.load(call.state + EPOCH) + 1
    return Warp(call, epoch, tl.load(lanes + SLOTS), tl.load(lanes + INBOXES), tl.load(lanes + OUTBOXES))


@triton.jit
def slot_of(warp: Warp, rank: tl.tensor) -> tl.tensor:
    return ptx.from_lane(warp.slot, rank)


@triton.jit
def counter(warp: Warp, word: tl.constexpr, index: tl.tensor = 0) -> tl.tensor:
    """One of the state's 32-bit counters."""
    return (warp.call.state + word).to(tl.pointer_type(tl.int32)) + index


@triton.jit
def _flag(mailbox: tl.tensor, flag: tl.tensor) -> tl.tensor:
    return mailbox.to(tl.pointer_type(tl.int64)) + flag


@triton.jit
def _spin(warp: Warp, flag: tl.tensor, least: tl.tensor) -> tl.tensor:
    return ptx.spin_until(_flag(warp.inbox, flag), least, warp.call.timeout_ns, warp.call.state + RECORD)


@triton.jit
def _fail_where(failed: tl.tensor, warp: Warp, fault: tl.tensor) -> None:
    call = warp.call
    ptx.trap_where(failed, call.state + RECORD, ptx.lane() % MAX_RANKS, call.signature * 256 + fault, call.rank)


@triton.jit
def _stamped(warp: Warp, value: tl.tensor) -> tl.tensor:
    return (warp.epoch << SIGNATURE_BITS) + value


@triton.jit
def _await_all(warp: Warp, flag: tl.constexpr, least: tl.tensor) -> None:
    _fail_where(_spin(warp, flag, least) - least < 0, warp, STALLED)


@triton.jit
def await_progress(warp: Warp, flag: tl.constexpr, parts: tl.tensor) -> None:
    """Wait until every rank has `COMPUTED`, or `SUMMED`, this many parts in this call."""
    _await_all(warp, flag, _stamped(warp, parts))


@triton.jit
def has_progressed(warp: Warp, flag: tl.constexpr, parts: tl.tensor) -> tl.tensor:
    """Whether `await_progress` would return at once. If so, this has acquired as much."""
    return ptx.have_reached(_flag(warp.inbox, flag), _stamped(warp, parts))


@triton.jit
def _tell_all(warp: Warp, flag: tl.tensor, value: tl.tensor, count: tl.tensor, awaited: tl.constexpr = True) -> None:
    """Write `count` adjacent flags at every rank, four at most.

    Where no peer exists, a flag goes to the memory that stands for one, and then comes back as that peer's. An
    `awaited` flag is read from there first, so it pays for the link's latency.
    """
    flag, mask = flag + ptx.lane() // MAX_RANKS, ptx.lane() < count * MAX_RANKS
    if warp.call.mirrored == 0:
        ptx.release(_flag(warp.outbox, flag), value, mask)
    else:
        far = warp.slot + ptx.from_lane(warp.inbox - warp.slot, warp.call.rank)
        ptx.release(_flag(far, flag), value, mask)
        ptx.echo(_flag(far, flag), _flag(warp.inbox, flag), value, mask, awaited)


@triton.jit
def await_free_slot(warp: Warp) -> None:
    """Wait until no rank still reads what the previous call left in any slot, or its announcement."""
    _await_all(warp, DONE, warp.epoch - 1)


@triton.jit
def announce(warp: Warp, computed: tl.tensor) -> None:
    """Tell every rank which call this one is in, and release what it has written to slots so far.

    Every call renews the flags of progress too, so none grows so old that its epoch wraps around.
    """
    flag = ptx.lane() // MAX_RANKS + READY
    value = tl.where(flag == READY, warp.call.signature, tl.where(flag == COMPUTED, computed, 0))
    _tell_all(warp, READY, _stamped(warp, value), 3)


@triton.jit
def tell_progress(warp: Warp, computed: tl.tensor, summed: tl.tensor) -> None:
    """Send the counts, after `announce`. Only one warp may do so, or an older count could overwrite a newer."""
    _tell_all(warp, COMPUTED, _stamped(warp, tl.where(ptx.lane() < MAX_RANKS, computed, summed)), 2)


@triton.jit
def await_announcements(warp: Warp) -> None:
    """Wait until every rank is in this call, and check that they mean the same by it."""
    least = _stamped(warp, 0)
    ahead = _spin(warp, READY, least) - least
    _fail_where(ahead != warp.call.signature, warp, tl.where(ahead < 0, ABSENT, DIFFERENT_CALL))


@triton.jit
def claim(warp: Warp, word: tl.constexpr) -> tl.tensor:
    """The number of the next piece of work. Only running warps claim, so no piece waits for an SM to come free."""
    return ptx.add(counter(warp, word), 1, "relaxed")


@triton.jit
def completes(count: tl.tensor, amount: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Count `amount` of `total` things as done. The warp that counts the last is ordered after all the others' work.

    GPU scope is enough, since all are on this device. Causality is transitive, so if that warp then releases at system
    scope, a peer that acquires its flag is ordered after all of them.
    """
    return ptx.add(count, amount, "acq_rel") + amount == total


@triton.jit
def leave(warp: Warp, warps: tl.constexpr, ends_call: tl.constexpr) -> None:
    """The last step of this many warps in each program. The very last readies the state for the next kernel."""
    if completes(counter(warp, WARPS_DONE), 1, tl.num_programs(0) * warps):
        state, lane, nothing = warp.call.state, ptx.lane(), (warp.epoch * 0, warp.epoch * 0)
        if ends_call:
            _tell_all(warp, DONE, warp.epoch, 1, awaited=False)
            copies.store_vector(state + EPOCH, lane == 0, (warp.epoch, warp.epoch))  # and `SPARE`
        copies.store_vector(state + TILES_CLAIMED + 16 * lane, TILES_CLAIMED + 16 * lane <= WARPS_DONE, nothing)
        for start in range(0, warp.call.counted_words, 64):
            copies.store_vector(state + ARRIVED + start + 2 * lane, start + 2 * lane < warp.call.counted_words, nothing)
