"""Find out why code is in another graph than its neighbour, or in none."""

import os
import re
import sys
from itertools import takewhile
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import fx

from ..compat import dynamo
from ..pipeline.locations import Location, is_users, users_line
from .rows import Cause, Origin

_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*?)_at_(\d+)$")
_LONGEST_CAUSE = 300
_FSDP_FOLDER = os.path.join(os.path.dirname(torch.__file__), "distributed", "fsdp", "")


class Stack(NamedTuple):
    frames: list[tuple[CodeType, int]]  # from the innermost out, as far as autograd's engine
    module: torch.nn.Module | None  # the innermost that is running
    under_backward: bool  # this very thread has started a backward

    @property
    def location(self) -> Location:
        return users_line((code.co_filename, line, None) for code, line in self.frames)


_HOOKS = Cause(
    "the hooks of the module that is given to torch.compile, which Dynamo traces apart from its forward",
    "compile the module's parent, or call torch.compile(module, backend='tpbackend') after sharding and before FSDP",
)
_NOT_COMPILED = Cause(
    "it runs in code that is not compiled", "if a matmul is beside it, compile the two together", False
)
_FSDP = Cause("FSDP runs it", "none: FSDP overlaps its own collectives with other layers", False)
_DISABLED = Cause("Dynamo is switched off", "unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE", False)
_SKIPPED = Cause("Dynamo did not trace the code that runs it", "TORCH_LOGS=graph_breaks,dynamo says why", False)


def live_stack() -> Stack:
    frames, module = [], None
    frame: FrameType | None = sys._getframe(1)
    while frame and not dynamo.starts_backward(frame.f_code):
        frames.append((frame.f_code, frame.f_lineno))
        if module is None and dynamo.calls_module(frame.f_code):
            module = dynamo.unwrapped(frame.f_locals["self"])
        frame = frame.f_back
    return Stack(frames, module, frame is not None)


def _cause(found: dynamo.Break) -> Cause:
    """Dynamo's message is a title, an explanation, hints and a link."""
    title, *lines = [line.strip() for line in found.message.strip().splitlines()] or [""]
    explanation = next((line.partition(" ")[2] for line in lines if line.startswith("Explanation: ")), "")
    text = f"{title}: {explanation}" if explanation else title
    text = re.sub(r" at 0x[0-9a-f]+", "", text)
    text = text if len(text) <= _LONGEST_CAUSE else text[: _LONGEST_CAUSE - 3] + "..."
    file, line, _ = next((frame for frame in reversed(found.frames) if is_users(frame[0])), found.frames[0])
    place = Location(file=file, line=line).place
    fix = f"remove the graph break at {place}, if a matmul lies beyond it"
    return Cause(f"a graph break at {place} ({text.rstrip('.')})", fix)


def _function(name: str) -> str:
    while resumed := _RESUMED.match(name):
        name = resumed[1]
    return name


def _break_in(code: CodeType, line: int, known: list[dynamo.Break]) -> Cause | None:
    """The break that stopped the trace of this function nearest before a line, or else after it."""
    function = (code.co_filename, _function(code.co_name))
    ours = [each for each in reversed(known) if (each.frames[0][0], _function(each.frames[0][2])) == function]
    found = min(ours, key=lambda each: (each.frames[0][1] > line, abs(each.frames[0][1] - line)), default=None)
    return found and _cause(found)


def _cause_on(stack: Stack, known: list[dynamo.Break]) -> Cause | None:
    """The graph break, or else the hooks, in the frames between the innermost and `torch.compile`."""
    frames = list(takewhile(lambda frame: not dynamo.enters_compiled(frame[0]), stack.frames))
    for code, line in frames:
        if cause := _break_in(code, line, known):
            return cause
    return _HOOKS if any(dynamo.runs_hooks(code) for code, _ in frames) else None


def origin_of(module: fx.GraphModule) -> Origin:
    """Call this while Dynamo waits for its backend."""
    stack, (code, variables), ending = live_stack(), dynamo.traced_frame(), dynamo.ending_break(module)
    owner = variables["self"] if isinstance(variables.get("self"), torch.nn.Module) else stack.module
    # A decorator's wrapper has the module among its `*args`.
    firsts = {f"{key}.0": value[0] for key, value in variables.items() if type(value) is tuple and value}
    root = next((key for key, value in {**variables, **firsts}.items() if value is owner is not None), "self")
    function, name = code and (code.co_filename, code.co_firstlineno), "" if owner is None else type(owner).__name__
    return Origin(function, stack.location, name, root, code and _why_apart(code, stack), ending and _cause(ending))


def _why_apart(code: CodeType, stack: Stack) -> Cause | None:
    """Why Dynamo is compiling this code by itself. None if it is what the user gave to `torch.compile`."""
    if resumed := _RESUMED.match(code.co_name):
        return _break_in(code, int(resumed[2]), dynamo.breaks())
    return _cause_on(stack, dynamo.breaks())


def why_eager(live: Stack, stack: Stack, skipped: list[dynamo.Break]) -> Cause:
    """`stack` is that of the forward call which the `live` one belongs to."""
    inside_torch = takewhile(lambda frame: not is_users(frame[0].co_filename), live.frames)
    if any(code.co_filename.startswith(_FSDP_FOLDER) and code.co_name != "forward" for code, _ in inside_torch):
        return _FSDP
    if dynamo.is_disabled():
        return _DISABLED
    if not any(dynamo.enters_compiled(code) for code, _ in stack.frames):
        return _NOT_COMPILED
    return _cause_on(stack, [*dynamo.breaks(), *skipped]) or _SKIPPED


def why_nothing(skipped: list[dynamo.Break]) -> str:
    if dynamo.is_disabled():
        return _DISABLED.text
    return f"Dynamo gave up at {_cause(skipped[0]).text}" if skipped else "Dynamo traced no operator"
