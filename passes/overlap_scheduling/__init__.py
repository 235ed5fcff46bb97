from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage, ops

from .tasks import overlap_collectives


class OverlapScheduling:
    """Run independent work while unfused collectives and fused reduce-scatters are in flight."""

    name = "overlap_scheduling"
    stage = Stage.SCHEDULE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        options = context.options
        # Whoever switches `wait_insertion` off wants the waits as written, unless they also ask for this pass.
        if not options.passes.get(self.name, options.is_on("wait_insertion")):
            return
        budget, inductor = int(options.overlap_memory_mib * 2**20), options.codegen == "inductor"
        if refusal := overlap_collectives(graph, budget, inductor=inductor, fast_link=context.fast_link):
            for collective in tg.collectives(graph):
                context.left(collective, refusal)
        for node in graph.nodes:
            if isinstance(scatter := ops.operator_of(node), ops.MatmulReduceScatter) and scatter.independent:
                context.note(node, f"{len(scatter.independent) // 2} more may run while it travels")
