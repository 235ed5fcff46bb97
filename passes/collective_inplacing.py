import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage


class CollectiveInplacing:
    """Spare collectives their own allocations and copies."""

    name = "collective_inplacing"
    stage = Stage.MUTATE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        kinds = (tg.Kind.ALL_REDUCE, tg.Kind.ALL_REDUCE_COALESCED, tg.Kind.BROADCAST, tg.Kind.ALL_GATHER)
        for collective in tg.collectives(graph, *kinds):
            if tg.mutates(collective.node):
                context.in_place(collective, "it already was")
            elif refusal := _refuse(collective, context):
                context.left(collective, refusal)
            else:
                tg.run_in_place(collective)
                target = "a planned buffer" if collective.kind is tg.Kind.ALL_GATHER else "its input"
                context.in_place(collective, f"it writes into {target}")


def _refuse(collective: tg.Collective, context: Context) -> tg.Refusal | None:
    if context.functional_for:
        fix = f"to run it in place, do without {context.functional_for}"
        return tg.Refusal(f"Inductor's {context.functional_for} needs a graph without mutation", fix)
    if collective.configured:
        return tg.Refusal("it has a config for its backend", "to run it in place, call it without a config")
    if collective.kind is tg.Kind.ALL_GATHER:
        if collective.has_custom_group:  # c10d would look for a backend, and pass the group's own methods by
            fix = "to run it in place, use a group that torch.distributed makes"
            return tg.Refusal("its group cannot gather into a given buffer", fix)
        if not tg.has_known_size(collective.node):
            return tg.Refusal("its size is known only at run time", "to run it in place, pad it to a known size")
        return None
    if len(set(collective.inputs)) < len(collective.inputs):
        return tg.Refusal("it is given the same tensor twice", "to run it in place, pass each tensor once")
    for source in collective.inputs:
        if reason := tg.why_not_overwritable(source):
            fix = "to run it in place, give it a new tensor that nothing else reads"
            return tg.Refusal(f"its input {source.name} {reason}", fix, [source])
        if not tg.is_contiguous(source):
            fix = "to run it in place, make its input contiguous"
            return tg.Refusal(f"its input {source.name} is not contiguous", fix, [source])
    return None


class CopySharedInputs:
    """Give an all-reduce a copy of a cat whose operands others read, since Inductor would overwrite those."""

    name = "copy_shared_inputs"
    stage = Stage.MUTATE
    switch = None

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for reduce in tg.collectives(graph, tg.Kind.ALL_REDUCE, tg.Kind.ALL_REDUCE_COALESCED):
            if context.options.codegen == "inductor" and not tg.mutates(reduce.node):
                for source in filter(tg.shares_with_operand, reduce.inputs):
                    reduce.node.replace_input_with(source, tg.emit(reduce.node, torch.ops.aten.clone.default, source))
