"""A group's notes, in its store.

A collective would not do to carry them: it could pair with an unfused collective of a peer that decided otherwise.
"""

import json
import secrets
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ..compat.distributed import store_of


class Board:
    """It does not hold its group, so it goes when the group does."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._store, self.rank, self.ranks = store_of(group), group.rank(), group.size()
        # A store may outlive a group that is then made again under the same name. Tokens tell the lives apart.
        self.token = secrets.token_hex(8)
        self.tokens = {self.rank: self.token}
        self.rounds = 0
        self.failure: str | None = None
        self.plain_gathers: list[tuple[int, int, int]] = []  # see `routes`
        self.left: list[str] = []  # see `diagnosis`
        self._greeted: set[str] = set()

    @property
    def peers(self) -> list[int]:
        return [peer for peer in range(self.ranks) if peer != self.rank]

    def post(self, topic: str, note: Any) -> None:
        self._store.set(f"tpbackend/{topic}/{self.rank}", json.dumps([note]))

    def read(self, topic: str, rank: int) -> list[Any]:
        """A list of that rank's last note, or an empty one."""
        key = f"tpbackend/{topic}/{rank}"
        return json.loads(self._store.get(key)) if self._store.check([key]) else []

    def knows(self, peer: int) -> bool:
        """Whether the peer has shown its token, by answering ours. Its own greeting may be of an earlier life."""
        if peer not in self.tokens:
            answer = self.read(f"answer to {self.token}", peer)
            for token in {*answer, *self.read("greeting", peer)} - self._greeted:
                self.post(f"answer to {token}", self.token)
                self._greeted.add(token)
            if answer:
                self.tokens[peer] = answer[0]
        return peer in self.tokens


_boards: weakref.WeakKeyDictionary[dist.ProcessGroup, Board] = weakref.WeakKeyDictionary()


def board_of(group: dist.ProcessGroup) -> Board:
    if group not in _boards:
        _boards[group] = Board(group)
    return _boards[group]


def polls(timeout_s: float) -> Iterator[float]:
    """Yield the time so far, until it is up. A store's own wait is deaf to Ctrl-C, and holds up other threads."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout_s:
        yield waited
        time.sleep(min(0.0002 + waited / 10, 0.2, timeout_s - waited))
    yield waited
