"""The graphs that this process has compiled, or loaded from a cache."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ..compat.inductor import stand_in_for
from ..compat.tensors import storage_of
from ..pipeline import store
from ..pipeline.locations import Program
from ..pipeline.records import Record
from .rows import Origin

_MOST_LAYERS = 4096

log = logging.getLogger(__name__)


def _place_of(weight: torch.Tensor) -> int:
    """Not its address, which FSDP changes in each step."""
    return hash((storage_of(weight), weight.storage_offset()))


@dataclass(eq=False)
class Compilation:
    """One graph from Dynamo, and the forward and backward graphs that come of it."""

    program: Program | None = None
    origin: Origin = field(default_factory=Origin)
    records: list[Record] = field(default_factory=list)
    layers: set[int] = field(default_factory=set)  # that have run it, each by the identity of a weight

    @classmethod
    def of(cls, module: fx.GraphModule) -> "Compilation":
        """Call this while Dynamo waits for its backend."""
        try:
            from .breaks import origin_of

            return cls(Program(module), origin_of(module))
        except (ImportError, AttributeError) as error:  # Dynamo's internals have changed, which must not stop a compile
            log.warning("the report will lack graph breaks under this torch: %r", error)
            return cls(Program(module))

    def counting_layers(self, compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
        """Layers that share compiled code differ only in the weights that they pass to it."""
        position = next((at for at, value in enumerate(inputs) if isinstance(value, torch.nn.Parameter)), None)
        if position is None:
            return compiled
        layers = self.layers
        # In torch 2.16 the local part of a DTensor weight passes for a parameter, and each call makes a new one.
        identity = _place_of if type(inputs[position]) is torch.Tensor else id

        def run(*arguments: Any) -> Any:
            if len(layers) < _MOST_LAYERS:
                layers.add(identity(arguments[position]))  # not a weak reference, which would make swap_tensors fail
            return compiled(*arguments)

        return stand_in_for(compiled, run)


_compilations: deque[Compilation] = deque(maxlen=store.MOST_GRAPHS)


def compilations() -> deque[Compilation]:
    """The latest ones, the oldest first."""
    store.collect()
    while store.unclaimed:
        _compilations.append(Compilation(records=[store.unclaimed.popleft()]))
    return _compilations
