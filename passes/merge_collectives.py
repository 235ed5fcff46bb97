import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage, ops, proofs

aten = torch.ops.aten


class MergeCollectives:
    """Reduce a sum once, rather than each of its terms."""

    name = "merge_collectives"
    stage = Stage.NORMALIZE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for terms in proofs.mergers(graph):
            into = terms[-1].collective  # all the inputs are ready there
            if context.obstacle(into):
                continue
            total, *others = (term.collective.inputs[0] for term in terms)
            for other in others:
                total = tg.add_merged(into.node, total, other)
            into.node.replace_input_with(into.inputs[0], total)
            for term in terms[:-1]:
                context.merged(term.collective, into)
                drop_from_sum(term.path)


def drop_from_sum(path: list[fx.Node]) -> None:
    """Remove a reduction, and the path from it to the sum of which it is a term.

    Only the outermost add has readers that may rely on its strides, but each add takes them from its operands.
    """
    (add,) = path[-1].users
    (rest,) = (operand for operand in add.all_input_nodes if operand is not path[-1])
    outermost = proofs.outermost_add(add)
    while add is not outermost:
        (reader,) = add.users
        tg.replace(add, rest)
        add, rest = reader, tg.emit(reader, aten.add.Tensor, *reader.args)
    tg.replace(add, tg.laid_out_like(add, rest, add))
    tg.erase_unused(path)


class GuardMergedCollectives:
    """Let merged reductions that nothing has fused run apart, should a peer not have merged them."""

    name = "merge_collectives.guard"
    stage = Stage.MUTATE
    switch = "merge_collectives"

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for reduce in tg.collectives(graph, tg.Kind.ALL_REDUCE, tg.Kind.REDUCE_SCATTER):
            if additions := tg.merged_sum(reduce):
                how = {"kind": reduce.kind.name.lower(), "reduction": reduce.reduction}
                (total,) = context.emit(ops.MergedReduction, reduce, inputs=tg.merged_terms(reduce), **how)
                tg.drop_waits(reduce.node)
                tg.replace(reduce.node, total)
                tg.erase_unused(additions)
