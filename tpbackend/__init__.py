"""A `torch.compile` backend that fuses tensor-parallel collectives with the matmuls beside them.

Names load when they are first used: `TORCH_LOGS=+tpbackend` makes PyTorch import this while PyTorch itself is starting.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .async_tp import replace_async_tp
    from .export import inductor_configs, optimize
    from .pipeline.context import Context
    from .pipeline.hooks import Pass, Stage, hookimpl
    from .pipeline.plugins import register_pass, unregister_pass
    from .pipeline.store import Decision, decisions
    from .report.explain import explain
    from .report.report import Report, last_report

_HOMES = {
    "async_tp": ("replace_async_tp",),
    "export": ("inductor_configs", "optimize"),
    "pipeline.context": ("Context",),
    "pipeline.hooks": ("Pass", "Stage", "hookimpl"),
    "pipeline.plugins": ("register_pass", "unregister_pass"),
    "pipeline.store": ("Decision", "decisions"),
    "report.explain": ("explain",),
    "report.report": ("Report", "last_report"),
}
# fmt: off
__all__ = [
    "Context", "Decision", "Pass", "Report", "Stage", "decisions", "explain", "hookimpl", "inductor_configs",
    "last_report", "optimize", "register_pass", "replace_async_tp", "unregister_pass",
]
# fmt: on


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
