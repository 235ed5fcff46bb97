"""Find the user's module and line behind a node, or behind a running call."""

import functools
import linecache
import os
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import fx

from ..compat.inductor import graph_modules

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?! *File ") +(.*))?')
_PLUMBING = {"L", "G", "getattr", "_modules", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_TORCH, _OURS = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))
_NOT_THE_USERS = (_TORCH + os.sep, _OURS + os.sep, "<eval_with_key>", "<frozen ")
_LONGEST_LINE = 200


class Location(NamedTuple):
    module: str = ""  # from a variable of the compiled function on, as in `self.mlp.up_proj`
    module_class: str = ""
    file: str = ""
    line: int = 0
    code: str = ""

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else ""


def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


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
    return ".".join(part for part in re.findall(r"\w+", path) if part not in _PLUMBING)


@functools.lru_cache(maxsize=4096)
def _location(trace: str, path: str, module_class: str) -> Location:
    frames = [(file, int(line), code) for file, line, code in reversed(_FRAME.findall(trace))]
    return users_line(frames)._replace(module=plain_path(path), module_class=module_class)


def location_of(node: fx.Node) -> Location:
    """A backward node has the location of the forward call that it differentiates."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    path, owner = next(reversed(stack.values())) if stack else ("", "")
    return _location(node.meta.get("stack_trace") or "", path, getattr(owner, "__name__", str(owner)))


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
