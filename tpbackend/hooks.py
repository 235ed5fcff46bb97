"""What a plugin implements."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING, Protocol

import pluggy

if TYPE_CHECKING:
    from torch import fx

    from .context import Context

hookimpl = pluggy.HookimplMarker("tpbackend")
hookspec = pluggy.HookspecMarker("tpbackend")


class Stage(IntEnum):
    """When a pass runs. The graph stays functional until `MUTATE`."""

    NORMALIZE = 1
    FUSE = 2
    SCHEDULE = 3
    MUTATE = 4


class Pass(Protocol):
    """A rewrite of one graph. It must decide alike on every rank and never communicate: a cache hit skips it."""

    @property
    def name(self) -> str: ...

    @property
    def stage(self) -> Stage: ...

    def apply(self, graph: fx.Graph, context: Context) -> None: ...


@hookspec
def tpbackend_passes() -> list[Pass]:
    """Return the passes that this plugin adds."""
    raise NotImplementedError
