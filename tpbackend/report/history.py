"""The graphs that this process has compiled, or loaded from a cache."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ..compat import dynamo
from ..compat.inductor import replayed_counter
from . import breaks
from .breaks import Cause
from .records import Record
from .sources import Program, Site

_PREFIX = "tpbackend record "
MOST_COMPILATIONS = 256
_MOST_LAYERS = 4096


@dataclass(eq=False)
class Compilation:
    """One graph from Dynamo, and the forward and backward graphs that come of it."""

    program: Program | None = None
    function: tuple[str, int] = ("", 0)  # its file and first line
    caller: Site = field(default_factory=Site)  # stands in for a site with no line of the user's
    owner: str = ""  # the class of the module that was running
    root: str = "self"  # how the paths of the sites name that module
    start: Cause | None = None  # why it begins where it does, unless the user asked for that
    end: Cause | None = None
    records: list[Record] = field(default_factory=list)
    layers: set[int] = field(default_factory=set)  # that have run it, each by the identity of a weight

    @classmethod
    def of(cls, module: fx.GraphModule) -> "Compilation":
        """Call this while Dynamo waits for its backend."""
        stack = breaks.live_stack()
        code, variables = dynamo.traced_frame()
        owner = variables["self"] if isinstance(variables.get("self"), torch.nn.Module) else stack.module
        name = type(owner).__name__ if owner is not None else ""
        # A decorator's wrapper has it among its `*args`.
        firsts = {f"{key}.0": value[0] for key, value in variables.items() if type(value) is tuple and value}
        root = next((key for key, value in {**variables, **firsts}.items() if value is owner is not None), "self")
        function = (code.co_filename, code.co_firstlineno) if code else ("", 0)
        causes = breaks.why_apart(code, stack), breaks.why_ended(module)
        return cls(Program(module), function, stack.site, name, root, *causes)

    @contextlib.contextmanager
    def collecting(self, then: Callable[[Record], None] = lambda record: None) -> Iterator[None]:
        """Take the records of the graphs that are compiled or loaded meanwhile."""
        _collect()
        outer, _active.compilation = _active.compilation, self
        try:
            yield
        finally:
            arrived = _collect()
            _active.compilation = outer
        for record in arrived:
            then(record)

    def counting_layers(self, compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
        """Layers that share compiled code differ only in the weights that they pass to it."""
        position = next((at for at, value in enumerate(inputs) if isinstance(value, torch.nn.Parameter)), None)
        if position is None:
            return compiled
        layers = self.layers

        def run(*arguments: Any) -> Any:
            if len(layers) < _MOST_LAYERS:
                layers.add(id(arguments[position]))  # not a weak reference, which would make swap_tensors fail
            return compiled(*arguments)

        return dynamo.stand_in_for(compiled, run)


class _Active(threading.local):
    compilation: Compilation | None = None


_active = _Active()
_compilations: deque[Compilation] = deque(maxlen=MOST_COMPILATIONS)


def _collect() -> list[Record]:
    counter, compilation = replayed_counter(), _active.compilation
    keys = [key for key in list(counter) if key.startswith(_PREFIX) and counter.pop(key, 0)]
    arrived = [Record.loads(key.removeprefix(_PREFIX), compilation.program if compilation else None) for key in keys]
    if compilation:
        compilation.records += arrived
    else:  # from `optimize` or `inductor_configs`
        _compilations.extend(Compilation(records=[record]) for record in arrived)
    return arrived


def keep(record: Record, *, cached: bool) -> None:
    """A record that Inductor may cache stays in its counter until Inductor is done with the graph."""
    compilation = _active.compilation
    if compilation is None and not cached:
        _compilations.append(Compilation(records=[record]))
    else:
        replayed_counter()[_PREFIX + record.dumps(compilation.program if compilation else None)] += 1


def add(compilation: Compilation) -> None:
    _compilations.append(compilation)


def compilations() -> list[Compilation]:
    """The latest ones, the oldest first."""
    _collect()
    return list(_compilations)


def forget() -> None:
    _collect()
    _compilations.clear()
