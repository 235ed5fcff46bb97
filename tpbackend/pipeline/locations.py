"""Find the user's module and line behind a node, or behind a running call."""

import functools
import linecache
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import fx

from ..compat.inductor import graph_modules
from ..graph.matmuls import MATMULS, factors_of

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?! *File ") +(.*))?')
_ACCESSORS = {"L", "G", "getattr", "_modules", "cell_contents"}
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_TORCH, _OURS = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))
_NOT_THE_USERS = (_TORCH + os.sep, _OURS + os.sep, "<eval_with_key>", "<frozen ")
_LONGEST_LINE = 200


class Location(NamedTuple):
    module: str = ""  # from a variable of the compiled function on, as in `self.mlp.up_proj`
    module_class: str = ""
    file: str = ""
    line: int = 0
    code: str = ""
    linear: str = ""  # a short name for the module if it is a linear layer, as in `up_proj` or `q_proj.lora_A.default`

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else ""


def is_users(file: str) -> bool:
    """torchtitan calls its collectives through the package spmd_types."""
    return not file.startswith(_NOT_THE_USERS) and f"{os.sep}spmd_types{os.sep}" not in file


def users_line(frames: Iterable[tuple[str, int, str | None]]) -> Location:
    """Of frames from the innermost out, the first of the user's that does more than pass its arguments on."""
    first = Location()
    for file, line, code in frames:
        if is_users(file):
            text = (linecache.getline(file, line) if code is None else code).strip()
            location = Location(file=file, line=line, code=text[:_LONGEST_LINE])
            if "*args, **kwargs)" not in text:
                return location
            first = first if first.file else location
    return first


def plain_path(path: str) -> str:
    """Without the steps, such as `__dict__`, by which Dynamo reached a module."""
    parts = re.findall(r"\w+", re.sub(r"__closure__\[\d+]", "", path))
    return ".".join(part for part in parts if not (part in _ACCESSORS or part in _WRAPPERS or part.startswith("__")))


def _linear_name(modules: Sequence[tuple[str, str]]) -> str:
    """The path from the nearest module that is no linear layer. An adapter is a linear layer inside another."""
    path, kind = plain_path(modules[-1][0]), modules[-1][1]
    if "Linear" not in kind or "." not in path:
        return ""
    holders = [plain_path(outer) for outer, outer_kind in modules if "Linear" not in outer_kind]
    holder = next((each for each in reversed(holders) if path.startswith(f"{each}.")), path.partition(".")[0])
    parts = path.removeprefix(f"{holder}.").split(".")
    own = list(takewhile(lambda part: not part.isdigit(), reversed(parts)))  # layers differ in their numbers
    return ".".join(reversed(own)) if own else f"{kind}.{parts[-1]}"


@functools.lru_cache(maxsize=4096)
def _location(trace: str, modules: tuple[tuple[str, str], ...]) -> Location:
    """`modules` are paths with the names of their classes, from the outermost in."""
    frames = [(file, int(line), code) for file, line, code in reversed(_FRAME.findall(trace))]
    path, kind = modules[-1]
    return users_line(frames)._replace(module=plain_path(path), module_class=kind, linear=_linear_name(modules))


def location_of(node: fx.Node) -> Location:
    """A backward node has the location of the forward call that it differentiates."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack and node.target in MATMULS:
        # Where Inductor folds a linear layer and an add into one addmm, only the weight's transpose names the layer.
        weight = factors_of(node)[1]
        if weight and weight.name.startswith("permute") and (layer := location_of(weight)).linear:
            return layer
    calls = stack.values() if stack else [("", "")]
    modules = tuple((path, getattr(kind, "__name__", str(kind))) for path, kind in calls)
    return _location(node.meta.get("stack_trace") or "", modules)


class Program:
    """The locations of a graph from Dynamo.

    Inductor's cache keys ignore names and lines, so a hit may bring a record that was made before an edit, or for
    another module. A record therefore says which of the program's calls each of its locations belongs to.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        calls = [node for each in graph_modules(module) for node in each.graph.nodes if node.op.startswith("call_")]
        targets = (node.target for node in calls)
        names = (target if isinstance(target, str) else getattr(target, "__name__", "") for target in targets)
        self.digest = zlib.crc32(" ".join(names).encode())
        self.locations = [location_of(node) for node in calls]
        self.positions = {location: position for position, location in reversed(list(enumerate(self.locations)))}

    def present(self, location: Location, position: int | None, digest: int | None) -> Location:
        """What a recorded location is in this program. One that cannot be placed is dropped, not shown wrong."""
        if digest == self.digest:
            return location if position is None else self.locations[position]
        return location if location in self.positions else Location()
