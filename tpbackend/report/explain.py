"""`tpbackend.explain`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ..compat.distributed import find_group
from ..compat.dynamo import unwrapped
from ..pipeline.locations import plain_path
from ..runtime.journal import Event
from ..runtime.obstacles import why_never_fused
from . import breaks
from .dry_run import DryRun, GraphRun
from .folding import Folding
from .report import Report


def explain(
    model: Callable[..., Any], /, *inputs: Any, options: Mapping[str, Any] | None = None, **keyword_inputs: Any
) -> Report:
    """What tpbackend makes of each collective of `model(*inputs, **keyword_inputs)`, and of its backward.

    This runs the model once, collectives and all, so every rank must call it. Weights, buffers, gradients, inputs,
    random state and compiled code stay as they were. A model with compiled parts is explained as it is, and any other
    as `torch.compile(model)`. `options` are the backend's, and override those that the model was compiled with.
    """
    if not callable(model):
        raise TypeError(f"explain takes a module or a function, not {type(model).__name__}")
    dry_run, folding = DryRun(options), Folding()
    dry_run.run(model, inputs, keyword_inputs)
    names = _module_names(dry_run.modules)
    for number, event in enumerate(dry_run.events):
        name = names.get(id(event.module), type(event.module).__name__) if event.module is not None else ""
        if isinstance(event, GraphRun):
            # The compiled method may be of another module than the one that was called.
            origin = event.compilation.origin
            module = name if type(event.module).__name__ == origin.owner else origin.owner
            folding.add_graph(origin, event.record, [number], module)
        else:
            phase = event.row.phase if dry_run.differentiated else "inference"
            folding.add_row(replace(event.row, phase=phase, module=name), [number])

    notes = []
    if not dry_run.compilations:
        notes.append(f"Nothing was compiled: {breaks.why_nothing(dry_run.skipped)}.")
    for backend in sorted(dry_run.backends - {"tpbackend"}):
        notes.append(f"Code that is compiled with {backend!r} is shown as it would be with backend='tpbackend'.")
    if not dry_run.differentiated:
        notes.append("There is no backward, since no output needs a gradient.")
    notes += folding.break_notes(each.origin for each in dry_run.compilations)
    # The fallbacks that follow from a group alone, without asking its other ranks.
    events = []
    for name in folding.fused_groups():
        if (group := find_group(name)) and (reason := why_never_fused(group)):
            events.append(Event(name, "", f"every fused call in group {name!r}", "plain", reason, "group"))
    return folding.result(Report, events, notes)


def _module_names(modules: Iterable[nn.Module]) -> dict[int, str]:
    """By identity, from the class of the outermost module on."""
    names: dict[int, str] = {}
    for root in modules:
        if id(root) not in names:
            for path, module in root.named_modules():
                names.setdefault(id(module), plain_path(f"{type(unwrapped(root)).__name__}.{path}"))
    return names
