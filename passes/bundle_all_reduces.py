from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage, ops, proofs

from .merge_collectives import drop_from_sum
from .products import emit_operands, remove_product


class BundleAllReduces:
    """Send the narrow all-reduces of low-rank adapters together, and merge the wide ones that they kept apart."""

    name = "merge_collectives.bundles"
    stage = Stage.FUSE
    switch = "merge_collectives"

    def apply(self, graph: fx.Graph, context: Context) -> None:
        bundled: set[tg.Collective] = set()
        for first in tg.collectives(graph, tg.Kind.ALL_REDUCE) if context.options.is_on("matmul_all_reduce") else ():
            if first in bundled or context.obstacle(first) or (bundle := proofs.prove_bundle(first)) is None:
                continue
            if [each for each, _ in context.fusable(bundle.collectives, lambda _: bundle)] == bundle.collectives:
                bundled.update(bundle.collectives)
                _fuse(context, bundle)


def _fuse(context: Context, bundle: proofs.Bundle) -> None:
    members, last = bundle.members, bundle.collectives[-1]
    # The last term of each sum gets its result, and the others leave the sum.
    sums = {member.transfer: member for member in members if member.term}
    owners = [sums.get(member.transfer, member).partial.collective for member in members]
    served = [member for member, owner in zip(members, owners, strict=True) if member.partial.collective == owner]
    places = {member.partial.collective: place for place, member in enumerate(served)}
    transfers = [member.transfer for member in served]
    for member in members:
        count = sum(len(each.partial.parts) for each in members if each.transfer == member.transfer)
        how = f"in one transfer for {count} all-reduces" if count > 1 else ""
        context.fused(member.partial.collective, how, member.partial.matmuls)

    at = last.node
    lefts, rights, epilogues = zip(*(emit_operands(at, member.partial) for member in members), strict=True)
    totals = context.emit(
        ops.MatmulAllReduceBundle,
        last,
        inputs=[left for each in lefts for left in each],
        weights=[right for each in rights for right in each],
        epilogue=[tensor for each in epilogues for tensor in each],
        matmuls=[len(part.matmuls) for member in members for part in member.partial.parts],
        results=[places[owner] for member, owner in zip(members, owners, strict=True) for _ in member.partial.parts],
        transfers=[transfers.index(transfer) for transfer in transfers],
        dtypes=" ".join(str(each.node.meta["val"].dtype) for each in places),
        reduction=last.reduction,
    )
    # The earlier all-reduces, and all that reads them, go behind the operator.
    early = (
        tg.reachable(each.node, lambda node: [u for u in node.users if u < at]) for each in bundle.collectives[:-1]
    )
    for node in sorted({node for nodes in early for node in nodes}):
        at.prepend(node)
    for member in members:
        if member.term and member.partial.collective not in places:
            drop_from_sum(member.term.path)
    for member, total in zip(served, totals, strict=True):
        tg.replace_reduction(member.partial.collective.node, total, member.partial.held.map.flat)
    for member in members:
        remove_product(member.partial, [])
