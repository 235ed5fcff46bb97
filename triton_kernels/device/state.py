"""The memory through which the kernels keep in step, in 64-bit words.

A rank's *state* is private. Its workspace, which peers address, holds one *slot* of data, and one *mailbox* for each
rank, written only by that rank. A mailbox's flags hold the epoch of the call that wrote them, so none is ever reset.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
import triton.language as tl

MAX_RANKS = tl.constexpr(8)

# The state. Each counter has a cache line to itself.
EPOCH = tl.constexpr(0)  # calls finished so far
SPARE = tl.constexpr(1)  # never read: for a step that must only be there
RECORD = tl.constexpr(2)  # address of host words: what went wrong with each peer, then which peers the host has lost
SLOTS = tl.constexpr(8)  # address of each rank's slot
INBOXES = tl.constexpr(16)  # address of each rank's mailbox here
OUTBOXES = tl.constexpr(24)  # address of this rank's mailbox at each rank
RECEIVED = tl.constexpr(32)  # 16-byte vectors that bulk copies have brought from peers, in all calls so far
# The rest of its cache line is for the benchmarks' clock readings.
# These six are 32 bits wide, and zero between kernels.
TILES_CLAIMED = tl.constexpr(48)
FIRST_CLAIMED = tl.constexpr(64)  # pieces of a shard to stage, or warps that have offered to announce the call
SUMS_CLAIMED = tl.constexpr(80)
COPIES_CLAIMED = tl.constexpr(96)
STAGED = tl.constexpr(112)  # pieces of the shard that are in the slot
WARPS_DONE = tl.constexpr(128)
SHARES_DONE = tl.constexpr(144)  # 32 bits for each half of a tile that several programs share: how many have done
TICKETS = tl.constexpr(304)  # of the low-latency kernel: its calls so far, above 32 bits of pieces handed out
ARRIVED = tl.constexpr(320)  # from here on: 32-bit counters of what has arrived, or may leave
BLOCK_WORDS = tl.constexpr(16)  # for each block of a gather's rows: a counter for each of 32 parts of a row

# A mailbox.
MAILBOX_BYTES = 1024
# These three hold the epoch of the sender's current call, and below it SIGNATURE_BITS of:
READY = tl.constexpr(0)  # the call's signature
COMPUTED = tl.constexpr(1)  # how many parts of the product, from the first on, are in the sender's slot
SUMMED = tl.constexpr(2)  # in how many of those its share of the sums is
DONE = tl.constexpr(3)  # the last call in which the sender has finished reading slots

SIGNATURE_BITS = tl.constexpr(23)  # the epoch above them wraps around, so flags are compared by difference


class Fault(IntEnum):
    """What a peer did. A record holds this in its low byte, and the call's signature above it."""

    ABSENT = 1
    DIFFERENT_CALL = 2
    STALLED = 3


ABSENT = tl.constexpr(Fault.ABSENT.value)
DIFFERENT_CALL = tl.constexpr(Fault.DIFFERENT_CALL.value)
STALLED = tl.constexpr(Fault.STALLED.value)


class TrapError(RuntimeError):
    """A kernel in the interpreter gave up on a peer, and wrote the cause to its record."""


class Need(NamedTuple):
    """What a call needs of a workspace. It is the same on every rank."""

    slot_bytes: int
    counters: int = 0  # words of the state, from `ARRIVED` on
    length: int = 0  # the most rows or columns that a kernel counts


class Call(NamedTuple):
    """What a launcher needs of the workspace, for one call."""

    state: torch.Tensor
    slot: torch.Tensor  # this rank's, as bytes
    slots: Sequence[int]  # the address of every rank's
    rank: int
    ranks: int
    fast_link: bool  # the same on every rank
    mirrored: bool  # no peer exists, and what is sent to one stands for what it sends
    signature: int
    timeout_ns: int
    stream: int
    engine_bytes: float = math.inf  # the smallest message that the copy engine moves, in place of bulk copies

    def address(self, word: int) -> int:
        return self.state.data_ptr() + 8 * word


def new_state(
    slots: Sequence[int], inboxes: Sequence[int], outboxes: Sequence[int], record: int, counters: int
) -> torch.Tensor:
    """A rank's state before its first call, on the host, with this many words of counters."""
    state = torch.zeros(ARRIVED.value + counters, dtype=torch.int64)
    state[RECORD.value] = record
    for start, addresses in ((SLOTS, slots), (INBOXES, inboxes), (OUTBOXES, outboxes)):
        # Spare lanes repeat real ranks, so that the kernels need no masks.
        lanes = [addresses[lane % len(addresses)] for lane in range(MAX_RANKS.value)]
        state[start.value : start.value + len(lanes)] = torch.tensor(lanes)
    return state
