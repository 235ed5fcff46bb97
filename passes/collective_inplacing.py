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
        return Refusal(
            f"Inductor's {context.functional_for} needs a graph without mutation",
            f"to run it in place, do without {context.functional_for}",
        )
    if collective.configured:
        return Refusal("it has a config for its backend", "to run it in place, call it without a config")
    if collective.kind is Kind.ALL_GATHER:
        if collective.has_custom_group:  # c10d would look for a backend, and pass the group's own methods by
            return Refusal("its group cannot gather into a given buffer", "use a group that torch.distributed makes")
        if not has_known_size(collective.node):
            return Refusal("its size is known only at run time", "to run it in place, pad it to a known size")
        return None
    if len(set(collective.inputs)) < len(collective.inputs):
        return Refusal("it is given the same tensor twice", "to run it in place, pass each tensor once")
    for source in collective.inputs:
        if reason := why_not_overwritable(source):
            return Refusal(
                f"its input {source.name} {reason}", "to run it in place, give it a new tensor that nothing else reads"
            )
        if not is_contiguous(source):
            return Refusal(
                f"its input {source.name} is not contiguous", "to run it in place, make its input contiguous"
            )
    return None


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [CollectiveInplacing()]
