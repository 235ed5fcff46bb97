"""Prove that an all-reduce's input is a whole sum of matmuls."""

from ..compat.distributed import find_group
from ..graph.collectives import Collective
from ..graph.editing import is_dense
from ..graph.refusals import FIX_WHOLE, Refusal, refuse_reduction
from .sums import Partial, prove_partial


def prove_reduced_product(reduce: Collective) -> Partial | Refusal:
    partial = prove_partial(reduce)
    if isinstance(partial, Refusal):
        return partial
    if refusal := refuse_reduction(reduce):
        return refusal
    if not partial.held.is_whole or not is_dense(reduce.node):
        return Refusal("its input is not the matmul's whole result", FIX_WHOLE)
    if find_group(reduce.group) is None:
        reason = f"its process group {reduce.group!r} does not exist in this process"
        return Refusal(reason, "make the process group before compiling")
    return partial
