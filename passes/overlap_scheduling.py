from dataclasses import dataclass

from torch import fx

from tpbackend import Context, Pass, Stage, hookimpl
from tpbackend.graph import collectives, overlap_collectives


@dataclass(frozen=True)
class OverlapScheduling:
    """Run independent work while unfused collectives and fused reduce-scatters are in flight."""

    name = "overlap_scheduling"
    stage = Stage.SCHEDULE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        # Whoever switches `wait_insertion` off wants the waits as written, unless they also ask for this pass.
        if not context.options.passes.get(self.name, context.options.passes.get("wait_insertion", True)):
            return
        budget = int(context.options.overlap_memory_mib * 2**20)
        if refusal := overlap_collectives(graph, budget, inductor=context.options.codegen == "inductor"):
            for collective in collectives(graph):
                context.left(collective, refusal)


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [OverlapScheduling()]
