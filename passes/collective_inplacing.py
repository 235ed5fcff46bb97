from dataclasses import dataclass

from torch import fx

from tpbackend import Context, Pass, Stage, hookimpl
from tpbackend.graph import (
    Collective,
    Kind,
    Refusal,
    collectives,
    has_known_size,
    is_contiguous,
    mutates,
    run_in_place,
    why_not_overwritable,
)


@dataclass(frozen=True)
class CollectiveInplacing:
    """Spare collectives their own allocations and copies."""

    name = "collective_inplacing"
    stage = Stage.MUTATE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        kinds = (Kind.ALL_REDUCE, Kind.ALL_REDUCE_COALESCED, Kind.BROADCAST, Kind.ALL_GATHER)
        for collective in collectives(graph, *kinds):
            if mutates(collective.node):
                context.in_place(collective, "it already was")
            elif refusal := _refuse(collective, context):
                context.left(collective, refusal)
            else:
                run_in_place(collective)
                target = "a planned buffer" if collective.kind is Kind.ALL_GATHER else "its input"
                context.in_place(collective, f"it writes into {target}")


def _refuse(collective: Collective, context: Context) -> Refusal | None:
    if context.functional_for:
        return Refusal(f"Inductor's {context.functional_for} needs a graph without mutation")
    if collective.configured:
        return Refusal("it has a config for its backend")
    if collective.kind is Kind.ALL_GATHER:
        return None if has_known_size(collective.node) else Refusal("its size is known only at run time")
    if len(set(collective.inputs)) < len(collective.inputs):
        return Refusal("it is given the same tensor twice")
    for source in collective.inputs:
        if reason := why_not_overwritable(source):
            return Refusal(f"its input {source.name} {reason}")
        if not is_contiguous(source):
            return Refusal(f"its input {source.name} is not contiguous")
    return None


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [CollectiveInplacing()]
