"""Tell the user when `strict` has had nothing to check.

One graph with no collective beside a matmul means nothing, since a loss or a mask is often compiled by itself. So the
question is asked of the whole process: when a backward graph shows that a forward pass is over, and at exit.
"""

import atexit
import functools
import warnings

from torch import fx

from ..compat.inductor import replayed_counter
from ..graph.collectives import collectives
from ..graph.matmuls import beside_matmul
from .records import Record

_SEEN = "tpbackend has seen a collective"  # in a counter, so that a hit in Inductor's cache counts too


def note_collective() -> None:
    replayed_counter()[_SEEN] += 1


def note_graph(graph: fx.Graph, record: Record) -> None:
    """Call this after the fusions. A collective with no matmul, such as a loss's, gives `strict` nothing to check."""
    if any(each.outcome == "fused" for each in record.entries.values()) or any(map(beside_matmul, collectives(graph))):
        note_collective()


def warn() -> None:
    warnings.warn(
        "strict=True, but tpbackend has seen no collective beside a matmul, so it has fused nothing. Compile the"
        " tensor-parallel layers. Or, under a framework that does not, such as torchtitan's Trainer, switch its"
        " async-TP on and call tpbackend.replace_async_tp()",
        stacklevel=1,
    )


def warn_if_none_seen() -> None:
    if not replayed_counter()[_SEEN]:
        warn()


@functools.cache
def check_at_exit() -> None:
    atexit.register(warn_if_none_seen)
