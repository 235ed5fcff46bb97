"""Reading and editing FX graphs, for the built-in passes and for plugins."""

from .aliases import mutates, why_not_overwritable
from .collectives import Collective, Kind, collectives, writing_form
from .editing import emit, emit_empty_like, is_contiguous, replace
from .gathers import Consumers, prove_consumers
from .refusals import Refusal
from .scatters import Producers, prove_producers
from .waits import awaited_inputs, first_overwrite, readers, results, split_joint_waits, wait_before

__all__ = [
    "Collective",
    "Consumers",
    "Kind",
    "Producers",
    "Refusal",
    "awaited_inputs",
    "collectives",
    "emit",
    "emit_empty_like",
    "first_overwrite",
    "is_contiguous",
    "mutates",
    "prove_consumers",
    "prove_producers",
    "readers",
    "replace",
    "results",
    "split_joint_waits",
    "wait_before",
    "why_not_overwritable",
    "writing_form",
]
