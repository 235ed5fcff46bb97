"""Stand-ins for the functions of `device/ptx.py`. What differs between a warp's lanes is a tensor of 32 here."""

import ctypes
import time
from collections.abc import Callable

import numpy as np
import triton.language as tl

from ..state import MAX_RANKS, TrapError
from . import program
from .values import LANES, array, by_lane, number, rounded, tensor


def lane() -> tl.tensor:
    return tensor(np.arange(LANES), tl.int32)


def warp() -> tl.tensor:
    return tensor(program.current.warp.number, tl.int32)


def from_lane(address: tl.tensor, source: tl.tensor) -> tl.tensor:
    return tensor(np.array(by_lane(address))[by_lane(source)], tl.int64)


def _acquire(flags: tl.tensor) -> np.ndarray:
    # A compare-and-swap that never matches is the interpreter's only acquiring load that writes nothing.
    never = tensor(np.full(LANES, -1), tl.int64)
    return array(tl.atomic_cas(flags, never, never, sem="acquire", scope="sys"))


def spin_until(flags: tl.tensor, least: tl.tensor, timeout_ns: tl.tensor, record: tl.tensor) -> tl.tensor:
    deadline, ranks = time.monotonic_ns() + number(timeout_ns), MAX_RANKS.value
    lost = np.ctypeslib.as_array((ctypes.c_int64 * ranks).from_address(number(tl.load(record)) + 8 * ranks))

    def is_over() -> bool:
        hopeful = np.tile(lost == 0, LANES // ranks)
        return not (hopeful & (_acquire(flags) - array(least) < 0)).any() or time.monotonic_ns() >= deadline

    program.current.wait(is_over, for_peer=True)
    return tensor(_acquire(flags), tl.int64)


def have_reached(flags: tl.tensor, least: tl.tensor) -> tl.tensor:
    return tensor(bool((_acquire(flags) - array(least) >= 0).all()), tl.int1)


def trap_where(failed: tl.tensor, record: tl.tensor, lane: tl.tensor, fault: tl.tensor, rank: tl.tensor) -> None:
    where, ranks, faults = np.broadcast_arrays(array(failed), array(lane), array(fault))
    for peer, each in zip(ranks[where], faults[where], strict=True):
        ctypes.c_int64.from_address(number(tl.load(record)) + 8 * int(peer)).value = int(each)
    if where.any():
        raise TrapError


def release(flags: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_xchg(flags, value, mask, sem="release", scope="sys")
    program.current.wait()


def echo(sent: tl.tensor, flags: tl.tensor, value: tl.tensor, mask: tl.tensor, awaited: bool) -> None:
    release(flags, value, mask)


def add(counter: tl.tensor, amount: tl.tensor, semantics: str) -> tl.tensor:
    word = ctypes.c_int32.from_address(number(counter))
    old, word.value = word.value, word.value + number(amount)
    program.current.wait()
    return tensor(old, tl.int32)


def count(counter: tl.tensor, scope: str) -> None:
    add(counter, 1, "release")


def tally(word: tl.tensor, amount: tl.tensor) -> None:
    ctypes.c_int64.from_address(number(word)).value += sum(by_lane(amount))


def _first_short(counters: tl.tensor, counts: tl.tensor, lanes: slice) -> Callable[[], int]:
    words = list(zip(map(ctypes.c_int32.from_address, by_lane(counters)), by_lane(counts), strict=True))[lanes]
    return lambda: next((lane for lane, (word, least) in enumerate(words) if word.value < least), len(words))


def await_counts(counters: tl.tensor, counts: tl.tensor, last: tl.tensor, scope: str) -> tl.tensor:
    first_short = _first_short(counters, counts, slice(LANES))
    program.current.wait(lambda: first_short() > number(last))
    return tensor(first_short(), tl.int32)


def read_count(counters: tl.tensor) -> tl.tensor:
    return tensor([ctypes.c_int32.from_address(each).value for each in by_lane(counters)], tl.int32)


def await_either(counters: tl.tensor, counts: tl.tensor, waits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low, high = (_first_short(counters, counts, slice(start, start + LANES // 2)) for start in (0, LANES // 2))
    program.current.wait(lambda: low() or high() or not number(waits))
    return tensor(low(), tl.int32), tensor(high(), tl.int32)


def store_pair(addresses: tl.tensor, mask: tl.tensor, low: tl.tensor, high: tl.tensor) -> None:
    words = addresses.to(tl.pointer_type(tl.int64))
    tl.atomic_xchg(words, low, mask, sem="release", scope="sys")
    tl.atomic_xchg(words + 1, high, mask, sem="release", scope="sys")


def load_pair(addresses: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    words = addresses.to(tl.pointer_type(tl.int64))
    low, high = (tl.atomic_or(at, 0, mask, sem="acquire", scope="sys") for at in (words, words + 1))
    return tl.where(mask, low, other), tl.where(mask, high, other)


def pause(like: tl.tensor) -> tl.tensor:
    time.sleep(0.0005)
    return tensor(np.full(array(like).shape, time.monotonic_ns()), tl.int64)


def on_hopper(instruction: str, hopper: bool) -> None:
    """Fences, and the order of kernels, which run one after another here."""


def round_to(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    return tensor(rounded(array(x), dtype), dtype)
