"""The steps of the protocol, as device functions. `docs/architecture.md` gives their order."""

import triton
import triton.language as tl

from . import ptx
from .state import (
    ABSENT,
    ARRIVED,
    CLAIMED,
    DIFFERENT_CALL,
    DONE,
    EPOCH,
    INBOXES,
    MAX_RANKS,
    OUTBOXES,
    READERS_DONE,
    READY,
    RECORD,
    SIGNATURE_BITS,
    SLOTS,
    STAGED,
    STALLED,
)


@triton.jit
def current_epoch(state: tl.tensor) -> tl.tensor:
    return tl.load(state + EPOCH) + 1


@triton.jit
def _mailboxes(state: tl.tensor, table: tl.constexpr) -> tl.tensor:
    return tl.load(state + table + tl.arange(0, MAX_RANKS)).to(tl.pointer_type(tl.int64))


@triton.jit
def inboxes(state: tl.tensor) -> tl.tensor:
    return _mailboxes(state, INBOXES)


@triton.jit
def outboxes(state: tl.tensor) -> tl.tensor:
    return _mailboxes(state, OUTBOXES)


@triton.jit
def slot_address(state: tl.tensor, rank: tl.tensor) -> tl.tensor:
    return tl.load(state + SLOTS + rank)


@triton.jit
def _fail_where(failed: tl.tensor, state: tl.tensor, signature: tl.tensor, fault: tl.constexpr) -> None:
    record = tl.load(state + RECORD).to(tl.pointer_type(tl.int64)) + tl.arange(0, MAX_RANKS)
    ptx.trap_where(failed, record, signature * 256 + fault)


@triton.jit
def await_all(
    flags: tl.tensor, epoch: tl.tensor, state: tl.tensor, signature: tl.tensor, timeout_ns: tl.tensor
) -> None:
    """Wait until every rank's flag shows `epoch`."""
    _fail_where(ptx.spin_until(flags, epoch, timeout_ns) < epoch, state, signature, STALLED)
    # Each thread acquired one flag. The barrier orders every thread's later accesses after all of them.
    tl.debug_barrier()


@triton.jit
def await_free_slot(state: tl.tensor, epoch: tl.tensor, signature: tl.tensor, timeout_ns: tl.tensor) -> None:
    """Wait until no rank still reads what the previous call left in any slot."""
    await_all(inboxes(state) + DONE, epoch - 1, state, signature, timeout_ns)


@triton.jit
def announce(state: tl.tensor, epoch: tl.tensor, signature: tl.tensor) -> None:
    """Tell every rank which call this one is in, and release what it has written to its slot so far."""
    ptx.release(outboxes(state) + READY, (epoch << SIGNATURE_BITS) + signature)


@triton.jit
def await_announcements(state: tl.tensor, epoch: tl.tensor, signature: tl.tensor, timeout_ns: tl.tensor) -> None:
    """Wait until every rank is in this call, and check that they mean the same by it."""
    least = epoch << SIGNATURE_BITS
    seen = ptx.spin_until(inboxes(state) + READY, least, timeout_ns)
    _fail_where(seen < least, state, signature, ABSENT)
    _fail_where((seen >= least) & (seen != least + signature), state, signature, DIFFERENT_CALL)
    tl.debug_barrier()


@triton.jit
def claim(state: tl.tensor) -> tl.tensor:
    """The next piece of work. Only running programs claim, so no piece waits for a program to be scheduled."""
    return tl.atomic_add(state + CLAIMED, 1, sem="relaxed").to(tl.int32)


@triton.jit
def is_last(counter: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Count one of `total` arrivals. The last one is ordered after all that the others did before theirs."""
    tl.debug_barrier()
    return tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == total - 1


@triton.jit
def clear_counters(state: tl.tensor, count: tl.tensor) -> None:
    for start in range(0, count, 256):
        counters = start + tl.arange(0, 256)
        tl.store(state + ARRIVED + counters, 0, counters < count)


@triton.jit
def finish(state: tl.tensor, epoch: tl.tensor) -> None:
    """End the call, in the last program that read a slot: free the peers' slots and ready the state for the next."""
    ptx.release(outboxes(state) + DONE, epoch)
    tl.store(state + CLAIMED, 0)
    tl.store(state + STAGED, 0)
    tl.store(state + READERS_DONE, 0)
    tl.store(state + EPOCH, epoch)
