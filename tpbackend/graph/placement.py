"""Where a gather's fused operator can stand, given what its weights need."""

import operator
from dataclasses import dataclass

import torch
from torch import fx

from ..compat.fx import schema_of, tags_of
from .aliases import base_of, mutates
from .chains import needed_since
from .collectives import WAIT, WAIT_MANY, Collective, as_collective
from .refusals import mutation_between
from .wire import between, must_follow, passed_by


@dataclass(frozen=True)
class Placement:
    """The operator takes the gather's place if it can, so that the collectives keep their order.

    If a weight waits for something that cannot move, the gather is put off until it is first read. Beyond that point,
    only collectives of the gather's own group move ahead of it, and only in their order.
    """

    gather: Collective
    chain: list[fx.Node]  # the gather, and the nodes that only move its elements

    @property
    def first_reader(self) -> fx.Node:
        inside = set(self.chain)
        return min(user for node in self.chain for user in node.users if user not in inside)

    def blocker(self, inputs: list[fx.Node], matmul: fx.Node) -> fx.Node | None:
        """What keeps these inputs of a matmul from being ready in time."""
        needs, deadline = needed_since(self.gather.node, inputs), self.first_reader
        for node in needs:
            other = as_collective(node) if node >= deadline and not mutates(node) else None
            ours = other and other.group == self.gather.group and {*passed_by(other, deadline.prev, node)} <= {*needs}
            if node is self.gather.node or (node >= deadline and not ours and not may_move(node)):
                return node
        return mutation_between(self.gather.node, matmul) or self._overtaken_wait(inputs, needs, matmul)

    def delays_gather(self, inputs: list[fx.Node]) -> bool:
        """Whether these inputs need something that cannot simply move ahead of the gather."""
        return not all(may_precede(node, self.gather) for node in needed_since(self.gather.node, inputs))

    def _overtaken_wait(self, inputs: list[fx.Node], needs: list[fx.Node], matmul: fx.Node) -> fx.Node | None:
        """A wait that a hoisted node would pass, though it reads the awaited memory through another view."""
        read = {base_of(source) for source in (*inputs, *(each for node in needs for each in node.all_input_nodes))}
        waits = (node for node in between(self.gather.node, matmul) if node.target in (WAIT, WAIT_MANY))
        guards = (wait for wait in waits if not read.isdisjoint(map(base_of, wait.all_input_nodes)))
        return next((wait for wait in guards if wait not in needs), None)

    def make_ready(self, inputs: list[fx.Node]) -> None:
        """Reorder the graph so that `inputs`, which have no blocker, come before the gather."""
        if self.delays_gather(inputs):
            deadline = self.first_reader
            for node in [node for node in self.chain if node < deadline]:
                deadline.prepend(node)
        for node in needed_since(self.gather.node, inputs):
            self.gather.node.prepend(node)


def may_precede(node: fx.Node, collective: Collective) -> bool:
    """Whether a later node can move ahead of the collective's fused operator."""
    return may_move(node) and not must_follow(node, collective)


def may_move(node: fx.Node) -> bool:
    """Whether `node` gives the same result anywhere after its inputs, as long as nothing writes to memory."""
    if (schema := schema_of(node)) is None:
        # Constants, parts of tuples and arithmetic on sizes.
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        return node.op == "get_attr" or node.target is operator.getitem or is_size
    # Another library's operator might communicate.
    pure = schema.name.startswith(("aten::", "prims::")) and torch.Tag.nondeterministic_seeded not in tags_of(node)
    return node.target is WAIT or (pure and not mutates(node))
