"""The two ways to get a report. PyTorch is imported only once one of them is called."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .model import Report, Row

if TYPE_CHECKING:
    from torch import nn


def explain(
    model: Callable[..., Any], /, *inputs: Any, options: Mapping[str, Any] | None = None, **keyword_inputs: Any
) -> Report:
    """What tpbackend makes of each collective of `model(*inputs, **keyword_inputs)`, and of its backward.

    This runs the model once, collectives and all, so every rank must call it. Weights, buffers, gradients, inputs,
    random state and compiled code stay as they were. A model with compiled parts is explained as it is, and any other
    as `torch.compile(model)`. `options` are the backend's, and override those that the model was compiled with.
    """
    from . import breaks
    from .folding import Folder
    from .rehearsal import GraphRun, Rehearsal

    if not callable(model):
        raise TypeError(f"explain takes a module or a function, not {type(model).__name__}")
    rehearsal, folder = Rehearsal(options), Folder()
    rehearsal.run(model, inputs, keyword_inputs)
    names = _module_names(rehearsal.modules)
    for number, event in enumerate(rehearsal.events):
        name = names.get(id(event.module), type(event.module).__name__) if event.module is not None else ""
        if isinstance(event, GraphRun):
            # The compiled method may be of another module than the one that was called.
            owner = name if type(event.module).__name__ == event.compilation.owner else event.compilation.owner
            folder.add_graph(event.compilation, event.record, owner, [number])
        else:
            site, cause = event.site, event.cause
            phase = event.phase if rehearsal.differentiated else "inference"
            what = (phase, event.kind, 1, event.group, event.ranks, event.bytes, False)
            reason = f"it runs outside any graph, because of {cause.text}" if cause.is_break else cause.text
            outcome = ("outside", (), reason, cause.fix, cause.text if cause.is_break else "")
            folder.add_row(Row(*what, name, site.file, site.line, site.code, *outcome), [number])

    notes = []
    if not rehearsal.compilations:
        notes.append(f"Nothing was compiled: {breaks.why_nothing(rehearsal.skipped)}.")
    for backend in sorted(rehearsal.backends - {"tpbackend"}):
        notes.append(f"Code that is compiled with {backend!r} is shown as it would be with backend='tpbackend'.")
    if not rehearsal.differentiated:
        notes.append("There is no backward, since no output needs a gradient.")
    return folder.report(folder.foreseen_fallbacks(), [*notes, *folder.break_notes(rehearsal.compilations)])


def last_report() -> Report:
    """The report on what this process has compiled or loaded from a cache, and on what its fused calls then did.

    It runs nothing and waits for nobody, so one rank may ask alone. `torch.compiler.reset()` empties it.
    """
    from ..runtime import journal
    from . import history
    from .folding import Folder

    folder, compilations = Folder(), history.compilations()
    for compilation in compilations:
        layers = [*compilation.layers] or [hash(compilation.function if compilation.program else compilation)]
        for number, record in enumerate(compilation.records):
            # The branches of a cond, and the like, are several graphs of one phase.
            branch = sum(other.phase == record.phase for other in compilation.records[:number])
            folder.add_graph(compilation, record, compilation.owner, [(layer, branch) for layer in layers])
    notes = [] if compilations else ["Nothing was compiled with tpbackend in this process."]
    if len(compilations) == history.MOST_COMPILATIONS:
        notes.append(f"Only the last {len(compilations)} compilations are covered.")
    notes += [*folder.break_notes(compilations), "Only tpbackend.explain sees the collectives that run outside graphs."]
    return folder.report(journal.events(), notes)


def _module_names(modules: Iterable[nn.Module]) -> dict[int, str]:
    """By identity, from the class of the outermost module on."""
    from ..compat.dynamo import unwrapped
    from .sources import plain_path

    names: dict[int, str] = {}
    for root in modules:
        if id(root) not in names:
            for path, module in root.named_modules():
                names.setdefault(id(module), plain_path(f"{type(unwrapped(root)).__name__}.{path}"))
    return names
