from dataclasses import dataclass

from torch import fx

from tpbackend import Context, Pass, Stage, hookimpl
from tpbackend.graph import (
    awaited_inputs,
    collectives,
    first_overwrite,
    mutates,
    readers,
    results,
    split_joint_waits,
    wait_before,
)


@dataclass(frozen=True)
class WaitInsertion:
    """Wait for each collective exactly once, as late as is safe."""

    name = "wait_insertion"
    stage = Stage.NORMALIZE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        split_joint_waits(graph)
        # A result that nothing reads is waited for at the end, or its work would stay in c10d's registry.
        end = graph.output_node()
        for source in awaited_inputs(graph):
            wait_before(min(readers(source), default=end), source)
        for collective in collectives(graph):
            if mutates(collective.node):
                continue  # its buffer has readers that do not go through its result
            limit = first_overwrite(collective) or end
            for result in results(collective):
                wait_before(min([*readers(result), limit]), result)


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [WaitInsertion()]
