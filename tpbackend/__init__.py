"""A `torch.compile` backend that fuses tensor-parallel collectives with the matmuls beside them.

This module imports no PyTorch: `TORCH_LOGS=+tpbackend` makes PyTorch import it while PyTorch itself is starting.
"""

from .context import Context
from .export import inductor_configs, optimize
from .hooks import Pass, Stage, hookimpl
from .plugins import register_pass, unregister_pass
from .report import Decision, decisions
from .report.asking import explain, last_report
from .report.model import Report

__all__ = [
    "Context",
    "Decision",
    "Pass",
    "Report",
    "Stage",
    "decisions",
    "explain",
    "hookimpl",
    "inductor_configs",
    "last_report",
    "optimize",
    "register_pass",
    "unregister_pass",
]
