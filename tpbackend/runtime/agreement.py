"""Decide, together with the peers, whether a collective runs fused or as the program wrote it.

The same source can give each rank another graph, or none. So each call in each graph first runs the program's own
collective, which pairs with any peer, and is fused once every rank has proposed the same message there. After that, the
call still looks at the shared page each time, since a peer may come with a new graph at any step.
"""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from ..compat.distributed import Backend
from . import page as rules
from .after_capture import History
from .faults import PeerError, UnavailableError
from .messages import Message, decode, encode
from .page import MESSAGE_BYTES, Mode, Position, Verdict
from .peers import Peers

R = TypeVar("R")
Request = tuple[Message, Message, str, float]  # a call's message, its proposal, its id and its timeout

# A call stays plain once the peers have missed its first run, or this many in a row.
_MOST_MISSES = 16
# How long to wait for a peer that should be at the same collective, and for one that only may be.
_PATIENCE_S, _DOUBT_S = 5.0, 1.0


class Agreement:
    def __init__(self, peers: Peers, history: History, device: torch.device, backend: Backend) -> None:
        self.peers, self.history, self._device, self._count = peers, history, device, backend.started
        # A rank that commits does not wait for its peers' hosts: it launches the fused call, and they must join in.
        self.commits = backend.is_nccl
        self.connected = False  # the ranks have met on the page
        self.refusal = ""  # why they never will
        self._next_call, self._counted = 1, 0
        self._misses = {"": 0}  # by the id of a call. One without an id is made by every rank.
        self._captured = False  # from then on, the history stands in for positions

    def is_new(self, call_id: str) -> bool:
        return call_id not in self._misses

    def is_plain(self, call_id: str) -> bool:
        return self._misses.get(call_id, 0) >= _MOST_MISSES

    def run(self, request: Request, plain: Callable[[], R], fused: Callable[[], R | None]) -> R | None:
        """Run `fused` on all ranks or on none, and else `plain`."""
        message, proposal, call_id, timeout_s = request
        if len(offer := encode(proposal)) >= MESSAGE_BYTES:
            return plain()
        if self._is_capturing():
            if not self.connected or self._misses.get(call_id) != 0:  # a capture repeats what the call last did
                return plain()
        elif (verdict := self._guarded(self._arrive, message, offer, call_id, timeout_s)) is not Verdict.FUSED:
            position = self._position()
            try:
                result = plain()
                if verdict is Verdict.PROPOSED:
                    self._synchronize()
                    verdict = self._confirm(offer, position)
            finally:
                self._withdraw()
            if verdict is not Verdict.FUSED:
                self._misses[call_id] = self._misses.get(call_id, _MOST_MISSES) + bool(call_id)
                return result
            del result  # The call runs again, so that it gives the bits that all later ones will.
        self._misses[call_id] = 0
        return self._guarded(fused)

    def fused_by_peers(self, collective: str) -> Message | None:
        """Call this before starting a plain collective. If it returns a message, make that fused call instead."""
        if self._is_capturing():
            return self.history.last_followed(collective)
        if self.peers.me.failure:
            return None
        message = self._guarded(self._start_plain, collective)
        if not self.peers.me.proposal:
            self.history.note_plain(collective, message)
        return message

    def poll(self) -> None:
        """For the watchdog: own up to the plain collectives that did not pass through `fused_by_peers`."""
        if not self.connected or self._captured or self.peers.me.failure:
            return
        with contextlib.suppress(PeerError), self.peers as page:
            number, plain = self._position()
            if plain and (call := rules.start_plain(page, [number, plain - 1])):
                self.peers.fail(cause := self._missed(decode(call.message)))
                print(f"tpbackend: {cause}", file=sys.stderr, flush=True)
        self.peers.wake()

    def _position(self) -> Position:
        return [self._next_call, self._count() - self._counted]

    def _advance(self) -> None:
        self._next_call, self._counted = self._next_call + 1, self._count()

    def _is_capturing(self) -> bool:
        capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if capturing and self.connected and not self._captured:
            with self.peers as page:
                self._captured = page.captured = True
        return capturing

    def _synchronize(self) -> None:
        if (device := self._device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()

    def _guarded(self, step: Callable[..., R], *arguments: object) -> R:
        """A step that breaks off leaves the ranks out of step for good."""
        if self.connected and (failure := self.peers.me.failure):
            raise PeerError(f"this group cannot run fused collectives since one broke off: {failure.decode()}")
        try:
            return step(*arguments)
        except BaseException as error:
            if self.connected:
                self.peers.fail(str(error) or type(error).__name__)
            self._withdraw()
            raise

    def _withdraw(self) -> None:
        if self.peers.page is not None and self.peers.me.proposal:
            with self.peers:
                rules.withdraw(self.peers.me)

    def _arrive(self, message: Message, proposal: bytes, call_id: str, timeout_s: float) -> Verdict:
        peers = self.peers
        if not self.connected:
            self._in_store(lambda: peers.introduce(self._position()))
            if not call_id:
                peers.wait(self._unconnected, peers.describe(message), "did not make the call within", timeout_s, False)
            if self.refusal or peers.page is None:
                return Verdict.PLAIN if self.refusal else Verdict.PROPOSED
        commits = self.commits and message.joinable
        mode = Mode.NEW if self.is_new(call_id) else Mode.COMMITS if commits else Mode.WAITS
        verdict = Verdict.CAPTURED if self._captured else self._step(message, proposal, mode)
        if verdict is Verdict.WAIT:
            start = time.monotonic()

            def missing() -> list[int]:
                nonlocal verdict
                peers.sleep()
                # Where positions have drifted, a peer that seems to be behind may be in this very collective.
                doubts = peers.page.plain[0] == self._next_call and time.monotonic() - start > _PATIENCE_S
                verdict = self._step(message, proposal, Mode.NEW if doubts else mode)
                with peers as page:  # each step of a waiting peer clears its message for a moment
                    absent = [rank for rank in range(peers.size) if page.ranks[rank].waiting != encode(message)]
                return (absent or [peers.rank]) if verdict is Verdict.WAIT else []

            peers.wait(missing, self.peers.describe(message), "did not make the call within", timeout_s)
        elif mode is not Mode.COMMITS or verdict is not Verdict.FUSED:
            peers.wake()
        return self._from_history(message, proposal, call_id) if verdict is Verdict.CAPTURED else verdict

    def _step(self, message: Message, proposal: bytes, mode: Mode) -> Verdict:
        with self.peers as page:
            verdict = rules.arrive(page, self.peers.rank, self._position(), encode(message), proposal, mode)
            if verdict is Verdict.FUSED:
                self._advance()
            elif verdict is Verdict.CLASH:
                theirs = {rank: decode(each.waiting) for rank, each in enumerate(page.ranks) if each.waiting}
                rank = next(rank for rank, other in theirs.items() if other.collective != message.collective)
                raise PeerError(f"{self.peers.describe(message)}: rank {rank} made a different call: {theirs[rank]}")
        return verdict

    def _in_store(self, step: Callable[[], R]) -> R | None:
        try:
            return step()
        except UnavailableError as reason:
            self.refusal = str(reason)
        except dist.DistError:
            self.refusal = "its store is gone, as when the process that hosts it (rank 0, or torchrun) has died"
        return None

    def _unconnected(self) -> list[int]:
        if self.refusal or self._confirm(b"every rank calls", None) is Verdict.FUSED or self.refusal:
            return []
        time.sleep(0.002)
        page = self.peers.page
        late = [rank for rank in range(self.peers.size) if not (page and page.ranks[rank].complete)]
        return self._in_store(self.peers.strangers) or late or [self.peers.rank]

    def _confirm(self, proposal: bytes, position: Position | None) -> Verdict:
        """Without the collective's position, it looks only once, and the proposal stands."""
        peers, start = self.peers, time.monotonic()
        if not (self.connected or self._in_store(peers.find_page)):
            return Verdict.PLAIN
        while True:
            with peers as page:
                if not peers.me.accepted:
                    peers.me.joined, peers.me.proposal, peers.me.position[:] = True, proposal, position or [0, 0]
                verdict = rules.confirm(page, peers.rank)
                places = zip(page.ranks, peers.introduced_at, strict=False)
                elsewhere = any((each.position[:] if each.joined else first) != position for each, first in places)
                if verdict is Verdict.FUSED:
                    self._advance()
                    self.connected = True
                elif position and time.monotonic() - start > (_DOUBT_S if elsewhere else 4 * _PATIENCE_S):
                    rules.withdraw(peers.me)
                    verdict = Verdict.PLAIN
            if verdict is not Verdict.WAIT or not position:
                peers.wake()
                return verdict
            peers.sleep()

    def _start_plain(self, collective: str) -> Message | None:
        message = None
        if not self._captured:
            with self.peers as page:
                self._captured = rules.is_void(page, position := self._position())
                if call := rules.start_plain(page, position):
                    message = decode(call.message)
                    if call.position[:] != position:
                        raise PeerError(self._missed(message))
            self.peers.wake()
        if self._captured:
            message = self.history.fused_by_peers(collective)
        if message and message.collective != collective:
            raise PeerError(f"{collective} in group {self.peers.group!r}: a peer made a different call: {message}")
        if message and not message.joinable:
            raise PeerError(self._missed(message))
        return message

    def _from_history(self, message: Message, proposal: bytes, call_id: str) -> Verdict:
        self._captured = True
        if not self.is_new(call_id):
            return Verdict.PLAIN if self._misses[call_id] else Verdict.FUSED
        if self.history.peers_fuse(message, proposal):
            return Verdict.FUSED
        with self.peers:
            self.peers.me.position[:], self.peers.me.proposal = self._position(), proposal
        return Verdict.PROPOSED

    def _missed(self, message: Message) -> str:
        return (
            f"rank {self.peers.rank} of group {self.peers.group!r} ran a plain collective where its peers had already"
            f" launched {message}. It has probably left compiled code, as at Dynamo's recompile limit, or compiled that"
            " part anew; run it with TORCH_LOGS=recompiles,graph_breaks to see why"
        )
