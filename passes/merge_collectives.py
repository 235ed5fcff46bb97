from dataclasses import dataclass

from torch import fx

from tpbackend import Context, Pass, Stage, hookimpl
from tpbackend.graph import mergers


@dataclass(frozen=True)
class MergeCollectives:
    """Reduce a sum once, rather than each of its terms."""

    name = "merge_collectives"
    stage = Stage.NORMALIZE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for merger in mergers(graph):
            for collective in merger.merged:
                context.merged(collective, merger.into)
            merger.merge()


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [MergeCollectives()]
