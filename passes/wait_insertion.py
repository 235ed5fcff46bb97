from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage


class WaitInsertion:
    """Wait for each collective exactly once, as late as is safe."""

    name = "wait_insertion"
    stage = Stage.NORMALIZE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        tg.split_joint_waits(graph)
        # A result that nothing reads is waited for at the end, or its work would stay in c10d's registry.
        end = graph.output_node()
        for source in tg.awaited_inputs(graph):
            tg.wait_before(min(tg.readers(source), default=end), source)
        for collective in tg.collectives(graph):
            if tg.mutates(collective.node):
                continue  # its buffer has readers that do not go through its result
            limit = tg.first_overwrite(collective) or end
            for result in tg.results(collective):
                tg.wait_before(min([*tg.readers(result), limit]), result)
