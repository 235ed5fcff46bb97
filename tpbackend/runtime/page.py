"""The page of host memory that a group's ranks share, and the rules by which they agree on it.

Each function is one step, taken under the page's lock. `docs/protocol.md` gives the argument, and
`tests/runtime/test_agreement_model.py` runs these very functions in every interleaving.

A *position* names a collective alike on all ranks: the number of the group's next fused call, then how many plain
collectives have started since the last one.
"""

import ctypes
from enum import Enum, auto
from typing import Any

from ..triton_kernels.device.state import MAX_RANKS
from . import semaphores
from .messages import decode

MESSAGE_BYTES, TEXT_BYTES = 496, 2048

Position = list[int]

_Semaphore = ctypes.c_int64 * (semaphores.BYTES // 8)
_Position, _Message, _Text = ctypes.c_int64 * 2, ctypes.c_char * MESSAGE_BYTES, ctypes.c_char * TEXT_BYTES


class Rank(ctypes.Structure):
    _fields_ = (
        ("wake", _Semaphore),
        ("position", _Position),  # of `waiting` or `proposal`
        ("waiting", _Message),  # what it will run once all ranks wait with the same
        ("proposal", _Message),  # what it would fuse in place of the plain collective that it is running
        ("declined", _Message),  # after a capture: the last collective that it ran plainly, having seen no peer fuse it
        ("complete", ctypes.c_bool),  # whether the collective of its proposal is
        ("accepted", ctypes.c_bool),
        ("joined", ctypes.c_bool),
        ("round", ctypes.c_int64),  # of its latest note. A peer is one round ahead at most, so two notes are enough.
        ("notes", _Text * 2),
        ("failure", _Text),
    )


class FusedCall(ctypes.Structure):
    _fields_ = (("position", _Position), ("message", _Message))


class Page(ctypes.Structure):
    _fields_ = (
        ("lock", _Semaphore),
        ("size", ctypes.c_int64),
        ("plain", _Position),  # the latest at which some rank has started a plain collective
        ("captured", ctypes.c_bool),  # a CUDA graph may replay calls that no host counts, so positions are void
        ("ranks", Rank * MAX_RANKS.value),
        ("calls", FusedCall * 8192),  # the latest: more than CUDA lets one host run ahead of another
    )


class Mode(Enum):
    NEW = auto()  # the ranks have not agreed on this call yet
    WAITS = auto()  # it is fused only if every rank arrives with the same message
    COMMITS = auto()  # it is fused unless a rank has already started the plain collective


class Verdict(Enum):
    FUSED = auto()
    PLAIN = auto()
    PROPOSED = auto()  # plain, and then `confirm`
    WAIT = auto()  # arrive again
    CLASH = auto()  # the ranks' programs have different collectives here
    CAPTURED = auto()  # the page no longer knows


def committed(page: Any, position: Position) -> Any:
    """The fused call that this rank makes next, if a peer has got to it already."""
    call = page.calls[position[0] % len(page.calls)]
    return call if call.position[0] == position[0] else None


def is_void(page: Any, position: Position) -> bool:
    """Whether a capture came before anything was decided here."""
    return page.captured and page.plain[:] < position and committed(page, position) is None


def start_plain(page: Any, position: Position) -> Any:
    """Keep peers from fusing this collective. Returns their fused call, if they have fused it or an earlier one."""
    if (call := committed(page, position)) is not None:
        return call if call.position[1] <= position[1] else None
    if not page.captured:
        page.plain[:] = max(page.plain[:], position)
    return None


def arrive(page: Any, rank: int, position: Position, message: bytes, proposal: bytes, mode: Mode) -> Verdict:
    """Decide a collective that this rank's graph has fused. The first rank to decide does so for all."""
    me = page.ranks[rank]
    me.waiting = b""
    if (call := committed(page, position)) is not None:
        return Verdict.FUSED if call.position[:] == position and call.message == message else Verdict.PLAIN
    if is_void(page, position):
        return Verdict.CAPTURED
    if mode is Mode.COMMITS and page.plain[:] < position:
        return _commit(page, position, message)
    ranks = page.ranks[: page.size]
    # gloo counts sends too, so positions can drift. A proposal anywhere ends the wait, and its acceptance the drift.
    if mode is Mode.WAITS and page.plain[:] < position and not any(each.proposal for each in ranks):
        me.position[:], me.waiting = position, message
        waiting = [each.waiting for each in ranks if each.waiting and each.position[:] == position]
        alike = set(waiting) == {message}
        if alike and len(waiting) < page.size:
            return Verdict.WAIT
        if not alike and len({decode(each).collective for each in waiting}) > 1:
            return Verdict.CLASH
        me.waiting = b""
        if alike:
            return _commit(page, position, message)
    start_plain(page, position)
    # Confirming makes the host wait for its GPU, which is worth it only if a peer is there to agree with.
    if mode is Mode.COMMITS and not any(each.proposal == proposal for each in ranks):
        return Verdict.PLAIN
    me.position[:], me.proposal = position, proposal
    return Verdict.PROPOSED


def _commit(page: Any, position: Position, message: bytes) -> Verdict:
    call = page.calls[position[0] % len(page.calls)]
    call.position[:], call.message = position, message
    return Verdict.FUSED


def confirm(page: Any, rank: int) -> Verdict:
    """Once this rank's plain collective is complete, every proposal that will come for it has come.

    If all ranks have completed one and none has gone on, it is the same collective, whatever their positions say.
    """
    me, ranks = page.ranks[rank], page.ranks[: page.size]
    if not me.accepted:
        me.complete = True
        if any(each.joined and each.proposal != me.proposal for each in ranks):
            return Verdict.PLAIN
        if not all(each.complete for each in ranks):
            return Verdict.WAIT
        for each in ranks:
            withdraw(each)
            each.accepted, each.declined = True, b""
    me.accepted = False
    return Verdict.FUSED


def withdraw(rank: Any) -> None:
    rank.waiting, rank.proposal, rank.complete = b"", b"", False
