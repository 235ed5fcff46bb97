"""A tpbackend plugin, to use or to copy: `pip install ./examples/plugin`.

A plan that gives the q, k and v projections `ColwiseParallel(input_layouts=Shard(1))` each gathers the same input three
times. PyTorch removes such repeats when it splits a training graph, but not for inference. With this pass one gather
remains, which `all_gather_matmul` then fuses with all three matmuls. The price is that its result lives for longer.

The proof: two gathers over one group give the same result if each rank sends the same values both times. A rank does,
if it makes both shards from one tensor by the same copies, and has written to no memory yet. It can see only its own
graph, so the ranks must run the same program. They need not read the same results, or have shards of one length.
"""

from dataclasses import dataclass

import torch
from torch import fx

import tpbackend
from tpbackend.graph import (
    Collective,
    Kind,
    Refusal,
    collectives,
    emit,
    first_overwrite,
    mutates,
    readers,
    replace,
    wait_before,
)

aten = torch.ops.aten

# What lies between a tensor and its gather. Only some ranks pad an uneven shard, and each gather pads it afresh, so
# ranks that merely compared nodes would disagree, and hang.
COPIES = {
    aten.alias.default,
    aten.detach.default,
    aten.view.default,
    aten.reshape.default,
    aten.permute.default,
    aten.transpose.int,
    aten.t.default,
    aten.clone.default,
    aten.constant_pad_nd.default,
    aten._to_copy.default,
    torch.ops.prims.convert_element_type.default,
}


def derivation(node: fx.Node) -> str:
    """The same for nodes that must hold the same values."""
    if isinstance(size := node.meta.get("val"), torch.SymInt):
        return f"size {size}"
    if node.target in COPIES:
        return f"{node.target}{fx.map_arg((node.args, node.kwargs), derivation)}"
    return node.name


def reuse(first: Collective, repeat: Collective) -> None:
    # A copy, since the program may return both results, or go on to overwrite one. Fusion sees through it.
    copy = emit(repeat.node.next, aten.clone.default, first.node)
    wait_before(copy, repeat.node)  # now the repeat has one wait, just before the copy, and is read only through that
    replace(copy.prev, copy)
    replace(repeat.node, copy)
    wait_before(min([*readers(first.node), first_overwrite(first) or copy]), first.node)


@dataclass(frozen=True)
class ShareGathers:
    """Gather a tensor once, however many layers ask for it."""

    name = "share_gathers"
    stage = tpbackend.Stage.NORMALIZE

    def apply(self, graph: fx.Graph, context: tpbackend.Context) -> None:
        write = next(filter(mutates, graph.nodes), None)
        earlier: dict[tuple[str, str], Collective] = {}
        for gather in collectives(graph, Kind.ALL_GATHER):
            if gather.group is None or gather.configured or mutates(gather.node):
                continue
            first = earlier.setdefault((gather.group, derivation(gather.inputs[0])), gather)
            if first is gather:
                continue
            if write is not None and write < gather.node:
                context.left(gather, Refusal(f"{write.name} may have changed what {first.node.name} gathered"))
            else:
                context.merged(gather, into=first)
                reuse(first, gather)


@tpbackend.hookimpl
def tpbackend_passes() -> list[tpbackend.Pass]:
    return [ShareGathers()]
