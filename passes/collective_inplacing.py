from dataclasses import dataclass

from torch import fx

from tpbackend import Context, Pass, Stage, hookimpl
from tpbackend.graph import (
    Collective,
    Kind,
    Refusal,
    collectives,
    emit_empty_like,
    is_contiguous,
    mutates,
    why_not_overwritable,
    writing_form,
)


@dataclass(frozen=True)
class CollectiveInplacing:
    """Spare collectives their own allocations and copies."""

    name = "collective_inplacing"
    stage = Stage.MUTATE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        kinds = (Kind.ALL_REDUCE, Kind.ALL_REDUCE_COALESCED, Kind.BROADCAST, Kind.ALL_GATHER)
        for collective in collectives(graph, *kinds):
            node = collective.node
            if mutates(node):
                context.in_place(collective, "it already was")
            elif refusal := _refuse(collective, context):
                context.left(collective, refusal)
            elif collective.kind is Kind.ALL_GATHER:
                node.target = writing_form(collective.kind)
                node.update_kwarg("out", emit_empty_like(node))
                context.in_place(collective, "it writes into a planned buffer")
            else:
                node.target = writing_form(collective.kind)
                context.in_place(collective, "it overwrites its input")


def _refuse(collective: Collective, context: Context) -> Refusal | None:
    if context.functional_for:
        return Refusal(f"Inductor's {context.functional_for} needs a graph without mutation")
    if collective.configured:
        return Refusal("it has a config for its backend")
    if collective.kind is Kind.ALL_GATHER:
        return None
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
