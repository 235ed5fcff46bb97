"""Convert each shard before it is gathered, so that the matmuls read the gather's result directly."""

from collections.abc import Callable

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import proofs

from .defer import Written

aten = torch.ops.aten


def cast_first(
    conversion: proofs.Conversion, prove: Callable[[tg.Collective], proofs.Consumers | tg.Refusal]
) -> tuple[proofs.Consumers, Written] | tg.Refusal:
    """Add a gather of the converted shards, and `prove` its consumers.

    After a refusal the graph is as it was. After a proof, the caller must fuse the new gather, and the old one remains
    only if something still reads its result.
    """
    gather, graph = conversion.gather, conversion.gather.node.graph
    old, shard = set(graph.nodes), gather.inputs[0]
    moved = _OnShard(conversion)
    users = {node: list(node.users) for node in moved.stand_ins}
    for node, stand_in in moved.stand_ins.items():
        node.replace_all_uses_with(stand_in)
    proof = prove(moved.gather)
    if isinstance(proof, tg.Refusal):
        for node, stand_in in moved.stand_ins.items():
            for user in users[node]:
                user.replace_input_with(stand_in, node)
        tg.erase_unused([node for node in graph.nodes if node not in old])
        return proof
    tg.erase_unused(conversion.steps)
    chain = tg.moves_after(gather.node)
    if {user for node in chain for user in node.users} <= set(chain):
        tg.erase_unused(chain)
    else:
        tg.erase_unused([node for node in chain[1:] if node.target is not tg.WAIT])
        tg.wait_before(min([*tg.readers(gather.node), tg.first_overwrite(gather) or graph.output_node()]), gather.node)
    return proof, Written(shard, (*moved.scale_gathers, gather.node))


class _OnShard:
    """The steps of a conversion on this rank's shard, and what then stands in for their results."""

    def __init__(self, conversion: proofs.Conversion) -> None:
        self.conversion, self.old = conversion, conversion.gather.node
        shard = conversion.gather.inputs[0]
        *leading, k = tg.shape_of(shard)
        if conversion.width != k:  # with no fixed length, since the steps may run on all shards at once
            shard = tg.emit(self.old, aten.reshape.default, shard, [-1, *[1] * len(leading[1:]), conversion.width])
        self.local: dict[str, fx.Node] = {"shard": shard}
        self.stand_ins: dict[fx.Node, fx.Node] = {}
        self.scale_gathers: list[fx.Node] = []
        scales: dict[str, fx.Node] = {}
        for node, step in conversion.steps.items():
            if step.digest not in self.local:
                self.local[step.digest] = self._step(node)
            # The rows of another entry are in another order. Those who read them keep the old gather.
            our_rows = step.per is proofs.Per.ROW and step.entry is conversion.entry and tg.is_dense(node)
            if not (step.per is proofs.Per.TENSOR or our_rows) or all(user in conversion.steps for user in node.users):
                continue
            scale = self.local[step.digest]
            if step.per is proofs.Per.ROW:
                assert conversion.rows is not None
                scales[step.digest] = scale = scales.get(step.digest) or self._gathered(scale)
                scale = tg.rearrange(node, scale, tg.shape_of(node), want=conversion.rows)
            # Nodes that had their own memory keep it, since the caller may write to one that is returned.
            self.stand_ins[node] = tg.laid_out_like(node, tg.reshape(node, scale, tg.shape_of(node)), node, copy=True)
        # The scales go first, as they would queue behind the old gather. That goes next, to overlap the new one.
        converted = self.local[conversion.steps[conversion.targets[0]].digest]
        self.gather = tg.Collective(self._start_gather(self.old.next, converted), tg.Kind.ALL_GATHER)
        tg.take_place_on_wire(self.gather.node, conversion.gather)
        entry = self._regrouped(conversion.targets[0])
        for index, target in enumerate(conversion.targets):
            same = tg.reshape(target, entry, tg.shape_of(target))
            self.stand_ins[target] = tg.laid_out_like(target, same, target, copy=index > 0)

    def _start_gather(self, before: fx.Node, shard: fx.Node) -> fx.Node:
        if not tg.is_contiguous(shard):
            shard = tg.emit(before, aten.clone.default, shard, memory_format=torch.contiguous_format)
        return tg.emit(before, self.old.target, shard, *self.old.args[1:], **self.old.kwargs)  # type: ignore[arg-type]

    def _gathered(self, shard: fx.Node) -> fx.Node:
        self.scale_gathers.append(self._start_gather(self.old, shard))
        return tg.emit(self.old, tg.WAIT, self.scale_gathers[-1])

    def _local(self, node: fx.Node) -> fx.Node:
        step = self.conversion.steps.get(node)
        value = self.local[step.digest if step else "shard"]
        return tg.reshape(self.old, value, tg.shape_of(node)) if step and step.per is proofs.Per.TENSOR else value

    def _step(self, node: fx.Node) -> fx.Node:
        if node.target not in proofs.EXTREMES:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._local)
            return tg.emit(self.old, node.target, *args, **kwargs)  # type: ignore[arg-type, misc]
        extreme, source = proofs.EXTREMES[node.target], self._local(tg.operands(node)[0])
        if self.conversion.steps[node].per is proofs.Per.ROW:
            return tg.emit(self.old, extreme, source, [-1], True)
        # A gather and not an all-reduce, whose maximum need not pass a NaN on.
        dims = list(range(len(tg.shape_of(source))))
        return tg.emit(self.old, extreme, self._gathered(tg.emit(self.old, extreme, source, dims, True)), dims)

    def _regrouped(self, before: fx.Node) -> fx.Node:
        """The moves from the gather to the entry, once more, on the converted shards."""
        copies = {self.old: tg.reshape(before, self.gather.node, tg.shape_of(self.old))}
        for node in tg.reachable(self.conversion.entry, lambda user: [] if user is self.old else tg.operands(user))[1:]:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda value: copies.get(value, value))
            if node.target is aten.copy.default:
                source = tg.reshape(before, copies[tg.operands(node)[0]], tg.shape_of(node))
                copies[node] = tg.laid_out_like(before, source, node)
            else:
                copies[node] = tg.emit(before, node.target, *args, **kwargs)  # type: ignore[arg-type, misc]
        return copies[self.conversion.entry]
