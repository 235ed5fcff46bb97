"""The vocabulary in which passes read and edit FX graphs."""

import importlib
from typing import Any

from ..compat.fusion import start_early
from ..compat.fx import CASTS, argument, bytes_of, hint_of, may_write_inputs_later, schema_of, tags_of
from ..compat.scheduler import Kernels, inductors_own_scheduling, order_kernels_later
from .aliases import base_of, mutates, shares_with_operand, viewed, why_not_overwritable
from .all_to_alls import contiguous, expand_dtensor_all_to_alls, guard_even_splits
from .block_scales import emit_block_columns, emit_block_rows
from .chains import moves_after, operands, reachable
from .collectives import WAIT, WAIT_MANY, Collective, Kind, as_collective, collectives
from .editing import cast, emit, emit_known, emit_size, erase_unused, expand, replace, reshape, run_in_place, transpose
from .index_map import is_contiguous, is_dense
from .matmuls import MATMULS, is_fused, matmuls_after, multiply_adds
from .placement import may_move
from .refusals import Refusal, mutation_between, refuse_unsupported
from .sizes import Size, count_of, has_known_size, shape_of, size_of
from .views import emit_layout, laid_out_like, rearrange, rearrange_as, replace_gather, replace_reduction, view_as_dtype
from .waits import drop_waits, first_overwrite, readers, wait_before
from .wire import add_merged, merged_sum, merged_terms, note_in_flight, passed_by, started_beside, take_place_on_wire

# fmt: off
__all__ = [
    "CASTS", "MATMULS", "WAIT", "WAIT_MANY", "Collective", "Kernels", "Kind", "Refusal", "Size", "add_merged",
    "argument", "as_collective", "base_of", "bytes_of", "cast", "collectives", "contiguous", "count_of", "drop_waits",
    "emit", "emit_block_columns", "emit_block_rows", "emit_known", "emit_layout", "emit_size", "erase_unused", "expand",
    "expand_dtensor_all_to_alls", "first_overwrite", "guard_even_splits", "has_known_size", "hint_of",
    "inductors_own_scheduling", "is_contiguous", "is_dense", "is_fused", "laid_out_like", "matmuls_after", "may_move",
    "may_write_inputs_later", "merged_sum", "merged_terms", "moves_after", "multiply_adds", "mutates",
    "mutation_between", "note_in_flight", "operands", "order_kernels_later", "passed_by", "reachable", "readers",
    "rearrange", "rearrange_as", "refuse_unsupported", "replace", "replace_gather", "replace_reduction", "reshape",
    "run_in_place", "schema_of", "shape_of", "shares_with_operand", "size_of", "start_early", "started_beside",
    "tags_of", "take_place_on_wire", "transpose", "view_as_dtype", "viewed", "wait_before", "why_not_overwritable",
]
# fmt: on


def __getattr__(name: str) -> Any:
    """The proofs, and two rewrites of the built-in passes, are here too. They build on this package, so load later."""
    homes = {"bypass_buffers": "passes.all_gather_matmul", "overlap_collectives": "passes.overlap_scheduling"}
    if name in homes or name.startswith("prove_") or name in ("hidden_gathers", "mergers"):
        return getattr(importlib.import_module(f"tpbackend.{homes.get(name, 'proofs')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
