"""Reading and editing FX graphs, for the built-in passes and for plugins."""

from .aliases import mutates, why_not_overwritable
from .all_reduces import prove_reduced_product
from .buffers import bypass_buffers
from .collectives import Collective, Kind, collectives
from .converting import prove_converted
from .editing import emit, has_known_size, is_contiguous, replace, run_in_place
from .gathers import Consumers, prove_consumers
from .hiding import hidden_gathers
from .merging import mergers
from .norms import prove_norm
from .overlap import overlap_collectives
from .product_gathers import prove_gathered_product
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
    "bypass_buffers",
    "collectives",
    "emit",
    "first_overwrite",
    "has_known_size",
    "hidden_gathers",
    "is_contiguous",
    "mergers",
    "mutates",
    "overlap_collectives",
    "prove_consumers",
    "prove_converted",
    "prove_gathered_product",
    "prove_norm",
    "prove_producers",
    "prove_reduced_product",
    "readers",
    "replace",
    "results",
    "run_in_place",
    "split_joint_waits",
    "wait_before",
    "why_not_overwritable",
]
