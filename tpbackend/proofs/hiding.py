"""Tell which gathers the program already hides behind other work, by a rule on which all ranks agree.

A matmul's local sizes may differ between ranks, and a rank drops the work whose result it does not read. So the rule
looks only at the gathered tensor's own sizes, and at matmuls that the gather's first matmul needs. No such rule exists
for a reduction: where its wait stands depends on which ranks read its result.
"""

import math
from collections.abc import Iterator
from itertools import islice

from torch import fx

from ..graph.aliases import views_of
from ..graph.collectives import Collective, Kind, collectives
from ..graph.matmuls import MATMULS, factors_of, matmuls_after
from ..graph.refusals import Refusal
from ..graph.sizes import count_of, shape_of
from ..graph.waits import end_of_flight

_MATMULS_IN_A_LAYER = 4  # in a row: to and from attention, to and from the feed-forward width


def _needed(gather: Collective, matmuls: list[fx.Node]) -> int | None:
    """How many matmuls in a row hide more than the gather's own would. None if fusing would also spare a copy.

    Each is taken to cost half as much as one by a square matrix as wide as the gather's matmul is deep.
    """
    views, squares = set(views_of(gather.node)), 0.0
    for matmul in matmuls:
        left, right = factors_of(matmul)
        if (left in views) == (right in views):
            return None
        count, depth = count_of(gather.node), shape_of(left)[-1] if left in views else shape_of(right)[-2]
        if not (isinstance(count, int) and isinstance(depth, int) and depth):
            return None
        squares += count / depth**2
    return max(_MATMULS_IN_A_LAYER, math.ceil(2 * squares))


def _latest_matmuls(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the last matmul that it is computed from."""
    latest: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        found = [source if source.target in MATMULS else latest.get(source) for source in node.all_input_nodes]
        if matmul := max(filter(None, found), default=None):
            latest[node] = matmul
    return latest


def _chain_in_flight(
    gather: Collective, matmul: fx.Node, latest: dict[fx.Node, fx.Node], leaving: set[fx.Node]
) -> Iterator[fx.Node]:
    """Matmuls in a row that lead to `matmul` while the gather is in flight, from the last backwards."""
    end = end_of_flight(gather.node)
    while matmul in latest and gather.node < (matmul := latest[matmul]) < end and matmul not in leaving:
        yield matmul


def hidden_gathers(graph: fx.Graph, budget: float) -> dict[Collective, Refusal]:
    """The gathers that are in flight for whole layers before their matmuls, each with the reason to leave it.

    One whose result exceeds the schedule's `budget` of bytes may not stay in flight, and so does not count. Call
    this before anything is fused.
    """
    gathers = collectives(graph, Kind.ALL_GATHER)
    latest = _latest_matmuls(graph) if gathers else {}
    hidden: dict[Collective, Refusal] = {}
    # A fused matmul takes its gather's place, and so leaves the flight of any later gather.
    leaving: set[fx.Node] = set()
    for gather in gathers:
        matmuls = matmuls_after(gather.node)
        needed = _needed(gather, matmuls) if matmuls else None
        chain = list(islice(_chain_in_flight(gather, matmuls[0], latest, leaving), needed)) if needed else []
        if len(chain) == needed and count_of(gather.node) * gather.node.meta["val"].itemsize <= budget:
            reason = f"other work already hides it: {needed} matmuls in a row, up to {chain[0].name}"
            hidden[gather] = Refusal(reason, 'pass fuse="always" to fuse it all the same', chain[:1])
        else:
            leaving.update(matmuls)
    return hidden
