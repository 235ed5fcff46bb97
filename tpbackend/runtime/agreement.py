"""Let the ranks of a group compare notes through its store.

A collective would not do: it could pair with an unfused collective of a peer that reached another decision.
"""

import json
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..compat.distributed import store_of
from .faults import PeerError, name_ranks


class Agreement:
    def __init__(self, group: dist.ProcessGroup, call: str, timeout_s: float) -> None:
        self.group = group
        self.call = call
        self.timeout_s = timeout_s

    def exchange(self, note: Any) -> list[Any]:
        """Every rank's note, in rank order. No rank returns before all have called."""
        store, rank = store_of(self.group), self.group.rank()
        # The store counts the rounds, since it may outlive a group that is then made again under the same name.
        number = store.add(f"tpbackend/rounds/{rank}", 1)
        keys = [f"tpbackend/{number}/{peer}" for peer in range(self.group.size())]
        store.set(keys[rank], json.dumps(note))
        try:
            store.wait(keys, timedelta(seconds=self.timeout_s))
        except RuntimeError as error:
            missing = [peer for peer, key in enumerate(keys) if not store.check([key])]
            if missing:
                raise PeerError(
                    f"{self.call}: {name_ranks(missing)} did not join in setting up the workspace within"
                    f" {self.timeout_s:g} s; every rank must make the same fused calls, with the same shapes"
                ) from error
        return [json.loads(store.get(key)) for key in keys]

    def require(self, problem: str | None) -> None:
        """Raise on every rank if any has a problem."""
        for rank, text in enumerate(self.exchange(problem)):
            if text is not None:
                raise UnavailableError(f"rank {rank} {text}")


class UnavailableError(Exception):
    """The group cannot have the workspace. Raised on all its ranks together."""
