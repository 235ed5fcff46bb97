"""What the fused operators have decided while running, for the report."""

from typing import NamedTuple

_MOST = 1000  # with dynamic shapes, each size is another call


class Event(NamedTuple):
    group: str
    operator: str
    call: str  # the operator, with its shape and dtype
    path: str  # "overlapped", "serial", "low latency" or "plain"
    reason: str
    fallback: str = ""  # the kind of trouble that forced the path, unless it was chosen for its speed


events: dict[Event, None] = {}  # each once, the oldest first


def note(event: Event) -> None:
    if event not in events:
        events[event] = None
        if len(events) > _MOST:
            events.pop(min(list(events), key=lambda each: bool(each.fallback)), None)
