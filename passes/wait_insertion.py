import operator

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage


class WaitInsertion:
    """Wait for each collective exactly once, as late as is safe."""

    name = "wait_insertion"
    stage = Stage.NORMALIZE

    def apply(self, graph: fx.Graph, context: Context) -> None:
        _split_joint_waits(graph)
        # A result that nothing reads is waited for at the end, or its work would stay in c10d's registry.
        end = graph.output_node()
        # An input that the graph waits for may still be in flight when the graph starts.
        awaited = map(tg.base_of, graph.find_nodes(op="call_function", target=tg.WAIT))
        for source in sorted({base for base in awaited if base.op == "placeholder"}):
            tg.wait_before(min(tg.readers(source), default=end), source)
        for collective in tg.collectives(graph):
            if tg.mutates(collective.node):
                continue  # its buffer has readers that do not go through its result
            limit = tg.first_overwrite(collective) or end
            for result in _results(collective):
                tg.wait_before(min([*tg.readers(result), limit]), result)


def _split_joint_waits(graph: fx.Graph) -> None:
    """Turn each `wait_tensors` into a wait for each tensor."""
    for joint in graph.find_nodes(op="call_function", target=tg.WAIT_MANY) if tg.WAIT_MANY else ():
        waits = [tg.emit(joint, tg.WAIT, tensor) for tensor in joint.args[0]]
        for part in list(joint.users):
            tg.replace(part, waits[part.args[1]])
        graph.erase_node(joint)


def _results(collective: tg.Collective) -> list[fx.Node]:
    """One node for each tensor that a collective returns. Adds those that are missing, and merges repeated ones."""
    node = collective.node
    if isinstance(node.meta["val"], torch.Tensor):
        return [node]
    old = [user for user in node.users if user.target is operator.getitem]
    after = node.next
    parts = [tg.emit(after, operator.getitem, node, index) for index in range(len(node.meta["val"]))]
    for user in old:
        tg.replace(user, parts[user.args[1]])  # type: ignore[index]
    return parts
