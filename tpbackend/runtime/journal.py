"""What the fused operators have decided while running, for the report."""

from typing import NamedTuple

_MOST = 1000  # with dynamic shapes, each size is another call


class Event(NamedTuple):
    group: str
    call: str  # the operator, with its shape and dtype
    path: str  # "overlapped", "serial", "low latency" or "plain"
    reason: str
    fallback: bool  # the path was forced on the call, and not chosen for its speed


_events: dict[Event, None] = {}


def note(event: Event) -> None:
    if event not in _events:
        _events[event] = None
        if len(_events) > _MOST:
            _events.pop(min(events(), key=lambda each: each.fallback), None)


def forget() -> None:
    _events.clear()


def events() -> list[Event]:
    """Each once, the oldest first."""
    return list(_events)
