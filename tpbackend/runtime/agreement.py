"""Let the ranks of a group compare notes while they set up a workspace."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from .board import board_of, polls
from .diagnosis import differences
from .faults import PeerError, broken_off, name_ranks


class Agreement:
    def __init__(self, group: dist.ProcessGroup, call: str, timeout_s: float) -> None:
        self.group = group
        self.call = call
        self.timeout_s = timeout_s

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Around a wait for the peers' notes. One that breaks off leaves the ranks out of step for good."""
        board = board_of(self.group)
        if board.failure is not None:
            raise broken_off(board.failure)
        try:
            try:
                yield
            except dist.DistError as error:
                cause = "the group's store is gone, as when the process that hosts it (rank 0, or torchrun) has died"
                raise PeerError(f"{self.call}: {cause}") from error
        except BaseException as error:
            board.failure = str(error) or type(error).__name__
            raise

    def absence(self, missing: list[int], what: str) -> PeerError:
        details = differences(board_of(self.group), self.call, missing)
        return PeerError(f"{self.call}: {name_ranks(missing)} did not {what} within {self.timeout_s:g} s{details}")

    def exchange(self, note: Any, what: str = "join in setting up the workspace") -> list[Any]:
        """Every rank's note, in rank order. No rank returns before all have called."""
        board, notes = board_of(self.group), {self.group.rank(): note}
        with self.in_step():
            board.rounds += 1
            if board.rounds == 1:
                board.post("greeting", board.token)
            # A peer is one round ahead at most, so two keys are enough, and the store does not grow.
            board.post(f"{board.token}/{board.rounds % 2}", [board.rounds, note])
            missing = board.peers
            for _ in polls(self.timeout_s):
                for peer in filter(board.knows, missing):
                    for number, theirs in board.read(f"{board.tokens[peer]}/{board.rounds % 2}", peer):
                        if number == board.rounds:
                            notes[peer] = theirs
                if not (missing := [peer for peer in missing if peer not in notes]):
                    return [notes[rank] for rank in range(board.ranks)]
            raise self.absence(missing, what)

    def match(self, wish: str, what: str = "make the call") -> None:
        """Raise on every rank unless all have the same wish."""
        wishes = self.exchange(wish, what)
        with self.in_step():
            for rank, other in enumerate(wishes):
                if other != wish:
                    ours = f"rank {self.group.rank()} calls {wish}"
                    raise PeerError(f"ranks disagree: {ours}, but rank {rank} calls {other}")

    def require(self, problem: str | None) -> None:
        """Raise on every rank if any has a problem."""
        for rank, text in enumerate(self.exchange(problem)):
            if text is not None:
                raise UnavailableError(f"rank {rank} {text}")


class UnavailableError(Exception):
    """The group cannot have the workspace. Raised on all its ranks together."""
