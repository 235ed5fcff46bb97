"""What became of each collective."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass

_PREFIX = "tpbackend decisions "


@dataclass(frozen=True)
class Decision:
    phase: str  # "forward", "backward" or "inference"
    collective: str  # its node's name in the graph
    kind: str  # such as "all_gather"
    group: str | None
    outcome: str  # "fused", "in place" or "left"
    reason: str  # what each pass that looked at it had to say

    def __str__(self) -> str:
        return f"{self.phase} {self.kind}: {self.outcome} ({self.reason})"


def record(made: Sequence[Decision]) -> None:
    """Keep one graph's decisions where they travel with Inductor's cache entry, since a hit skips the passes."""
    from ..compat.inductor import replayed_counter

    if made:
        # The token keeps equal graphs apart, and so in order.
        replayed_counter()[_PREFIX + json.dumps([uuid.uuid4().hex, [asdict(decision) for decision in made]])] += 1


def decisions(*, clear: bool = False) -> list[Decision]:
    """A decision for each collective of each graph that this process has compiled or loaded from the cache.

    Layers that share compiled code count once, and a backward graph appears once it has run. With `clear`, the next
    call returns only newer decisions.
    """
    from ..compat.inductor import replayed_counter

    counter = replayed_counter()
    found = []
    for key in [key for key in counter if key.startswith(_PREFIX)]:
        count = counter.pop(key) if clear else counter[key]
        found += [Decision(**fields) for fields in json.loads(key.removeprefix(_PREFIX))[1]] * count
    return found
