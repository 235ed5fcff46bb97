import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage

aten = torch.ops.aten


class FillEmptyPads:
    """Make the padding of an empty shard a constant, whose zeros a proof can see in backward.

    The partitioner recomputes a constant there, and would save a pad. Only a pad of a constant may change: a collective
    that no longer depended on the graph's inputs would move, on one rank alone.
    """

    name = "fill_empty_pads"
    stage = Stage.JOINT

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for pad in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
            tensor, shape, (source,) = pad.meta["val"], tg.shape_of(pad), tg.operands(pad)
            empty = source.target is aten.full.default and 0 in tg.shape_of(source)
            if empty and tg.is_contiguous(pad) and all(isinstance(size, int) for size in shape):
                pad.args, pad.target = (list(shape), tg.argument(pad, "value")), aten.full.default
                pad.kwargs = {"dtype": tensor.dtype, "device": tensor.device}
