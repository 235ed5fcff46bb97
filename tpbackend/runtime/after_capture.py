"""Agree from memory, once some rank has captured a fused call in a CUDA graph.

No host sees a replay, so positions no longer show where the peers are. Each call then does what it did last. One that
has no past looks at the workspaces, where the kernels of replaying peers announce the call that they wait in.
"""

import time
from collections.abc import Callable

from .messages import Message, sign
from .peers import Peers

# How long to look for an announcement that has come before, and for one that may never come.
_PATIENCE_S, _DOUBT_S = 5.0, 1.0


class History:
    def __init__(self, peers: Peers, announced: Callable[[], int | None]) -> None:
        """`announced` waits for this rank's device, and gives the signature of a call in which a peer is waiting."""
        self._peers, self._announced = peers, announced
        self._messages: dict[int, Message] = {}  # those that have run fused, by signature
        self._fused: set[str] = set()  # their collectives
        self._followed: dict[str, Message | None] = {}  # the fused call that a plain one of those last joined

    def note_fused(self, message: Message, signature: int) -> None:
        self._messages[signature] = message
        self._fused.add(message.collective)

    def note_plain(self, collective: str, followed: Message | None) -> None:
        if collective in self._fused:
            self._followed[collective] = followed

    def last_followed(self, collective: str) -> Message | None:
        return self._followed.get(collective)

    def peers_fuse(self, message: Message, proposal: bytes) -> bool:
        """For a call that has not run before."""
        self._announced()  # so that no plain collective is in flight, which the peers may have fused
        if any(each.proposal == proposal for each in self._peers.page.ranks):
            return False
        return self._messages.get(sign(message)) == message or self._look(message.collective, _DOUBT_S) == sign(message)

    def fused_by_peers(self, collective: str) -> Message | None:
        """For a plain collective."""
        if collective not in self._fused or self._followed.get(collective, True) is None:
            return None
        signature = self._look(collective, _PATIENCE_S if collective in self._followed else _DOUBT_S)
        return None if signature is None else self._messages.get(signature)

    def _look(self, collective: str, patience_s: float) -> int | None:
        deadline, text = time.monotonic() + patience_s, collective.encode()
        while time.monotonic() < deadline:
            signature = self._announced()
            with self._peers as page:  # This comes second, since a peer that declined may be in its next call by now.
                if any(each.declined == text for each in page.ranks):
                    break
            if signature is not None:
                return signature
            time.sleep(0.002)
        with self._peers:
            self._peers.me.declined = text
        return None
