"""What a plugin implements."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING, Protocol

import pluggy

if TYPE_CHECKING:
    from torch import fx

    from ..ops import FusedOp
    from .context import Context

hookimpl = pluggy.HookimplMarker("tpbackend")
hookspec = pluggy.HookspecMarker("tpbackend")


class Stage(IntEnum):
    """When a pass runs. The graph stays functional until `MUTATE`."""

    JOINT = 0  # on Inductor's joint graph, before it is cut into forward and backward
    NORMALIZE = 1
    FUSE = 2
    SCHEDULE = 3
    MUTATE = 4


class Pass(Protocol):
    """A rewrite of one graph. It must decide alike on every rank and never communicate: a cache hit skips it.

    It may also have a `switch`: the name under which the option `passes` turns it off, or None if nothing may.
    """

    @property
    def name(self) -> str: ...

    @property
    def stage(self) -> Stage: ...

    def apply(self, graph: fx.Graph, context: Context) -> None: ...


@hookspec
def tpbackend_passes() -> list[Pass]:
    """Return the passes that this plugin adds."""
    raise NotImplementedError


@hookspec
def tpbackend_ops() -> list[type[FusedOp]]:
    """Return the operators that this plugin's passes emit. A graph from Inductor's cache calls them too."""
    raise NotImplementedError
