"""Prove that matmuls read an all-gather's result as rows that are sharded by rank."""

import operator
from dataclasses import dataclass

import torch
from torch import fx

from ..compat.fx import schema_of, tags_of
from .aliases import base_of, mutates
from .chains import follow, moves_elements, reachable
from .collectives import WAIT, WAIT_MANY, Collective
from .editing import can_emit_sizes, erase_unused, laid_out_like, rearrange, replace
from .index_map import Axis, Factor, IndexMap
from .matmuls import Matmul, as_matmul, matmuls_after
from .refusals import Refusal, describe, mutation_between, refuse_unsupported
from .sizes import divide, product, shape_of


@dataclass(frozen=True)
class Consumers:
    """Matmuls whose left operand is the shards, each seen as `[outer, inner, k]`, joined on `inner`."""

    gather: Collective
    matmuls: list[Matmul]
    shard: IndexMap  # of `[outer, inner, k]`, into the gather's input
    maps: dict[fx.Node, IndexMap]  # of the nodes between the gather and its readers, into the gather's result
    late: list[fx.Node]  # nodes after the gather that the weights need
    owner: fx.Node  # of the memory that the first matmul's operand views

    @property
    def read_elsewhere(self) -> bool:
        fused = {matmul.node for matmul in self.matmuls}
        return any(matmul.addend in self.maps for matmul in self.matmuls) or any(
            user not in self.maps and user not in fused for node in self.maps for user in node.users
        )

    def prepare(self) -> fx.Node:
        """Make the weights available where the gather is, and return its input as `[outer, inner, k]`."""
        at, source = self.gather.node, self.gather.inputs[0]
        for node in self.late:
            at.prepend(node)
        return rearrange(at, source, IndexMap.identity(shape_of(source)).flat, self.shard.flat, self.shard.shape)

    def remove_gather(self, gathered: fx.Node | None) -> None:
        """Once the matmuls are gone, serve the gather's other readers from the `gathered` matrix."""
        root, have = self.gather.node, self.maps[self.matmuls[0].left].flat
        rebuilt = list(dict.fromkeys((self.owner, root)))
        chain = [node for node in self.maps if node not in rebuilt]
        for wait in [node for node in chain if node.target is WAIT]:
            chain.remove(wait)
            replace(wait, wait.all_input_nodes[0])
        # The matrix becomes the memory that the operand viewed. Tensors that had other memory still get their own.
        for node in rebuilt:
            chain = erase_unused(chain)
            if node.users:
                assert gathered is not None
                same = rearrange(root, gathered, have, self.maps[node].flat, shape_of(node))
                node.replace_all_uses_with(laid_out_like(root, same, node, copy=node is not self.owner))
            node.graph.erase_node(node)


def prove_consumers(gather: Collective) -> Consumers | Refusal:
    nearby = matmuls_after(gather.node)
    if not nearby:
        return Refusal("no matmul reads its result directly")
    if refusal := refuse_unsupported(gather):
        return refusal
    chain = reachable(gather.node, lambda node: filter(moves_elements, node.users))
    maps = {gather.node: IndexMap.identity(shape_of(gather.node))}
    for node in chain[1:]:
        if (moved := follow(node, maps)) is not None:
            maps[node] = moved

    matmuls: list[Matmul] = []
    shards: list[IndexMap] = []
    late: set[fx.Node] = set()
    refusals = []
    for node in nearby:
        match _prove_consumer(gather, node, maps):
            case Refusal() as refusal:
                refusals.append(refusal)
            # A matmul that reads the rows in another order keeps reading the gathered tensor.
            case (matmul, shard, needed) if not matmuls or maps[matmul.left] == maps[matmuls[0].left]:
                matmuls.append(matmul)
                shards.append(shard)
                late.update(needed)
    if not matmuls:
        return refusals[0]
    return Consumers(gather, matmuls, shards[0], maps, sorted(late), base_of(matmuls[0].left))


def _prove_consumer(
    gather: Collective, node: fx.Node, maps: dict[fx.Node, IndexMap]
) -> tuple[Matmul, IndexMap, list[fx.Node]] | Refusal:
    matmul = as_matmul(node)
    if matmul is None:
        return Refusal(f"{describe(node)} is not a plain product of two matrices")
    if matmul.left not in maps:
        if matmul.right in maps or matmul.addend in maps:
            return Refusal(f"it is not the left operand of {node.name}")
        return Refusal(f"{describe(_break_in_chain(matmul, maps))} does more than regroup the shards in rank order")
    shard = _shard_map(gather, maps[matmul.left])
    if isinstance(shard, Refusal):
        return Refusal(f"{node.name} {shard.reason}")
    owner = maps[base_of(matmul.left)]
    if not owner.covers(product(shape_of(gather.node))):
        return Refusal(f"{node.name} reads part of a tensor that repeats gathered elements")
    if not can_emit_sizes(node.graph, [factor.size for factor in (*shard.flat, *owner.flat, *maps[matmul.left].flat)]):
        return Refusal(f"the sizes of {node.name} do not follow from the sizes of the graph's inputs")
    # The fused operator takes the gather's place, so that collectives keep their order on every rank.
    late = reachable(node, lambda user: [matmul.right] if user is node else _inputs_after(user, gather.node))
    late = [needed for needed in late if needed is not node and needed >= gather.node]
    blocker = next((needed for needed in late if not _may_move_up(needed)), None)
    if blocker := blocker or mutation_between(gather.node, node) or _overtaken_wait(gather.node, matmul, late):
        return Refusal(f"the weight of {node.name} is not ready when the gather starts: it follows {describe(blocker)}")
    return matmul, shard, late


def _overtaken_wait(gather: fx.Node, matmul: Matmul, late: list[fx.Node]) -> fx.Node | None:
    """A wait that guards a read only by standing before it, and that the read would pass on its way up."""
    read = {base_of(source) for source in (matmul.right, *(each for node in late for each in node.all_input_nodes))}
    node = gather
    while (node := node.next) is not matmul.node:
        if node.target in (WAIT, WAIT_MANY) and node not in late and read & set(map(base_of, node.all_input_nodes)):
            return node
    return None


def _inputs_after(node: fx.Node, gather: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes if node > gather else []


def _may_move_up(node: fx.Node) -> bool:
    if (schema := schema_of(node)) is None:
        # Constants, parts of tuples and arithmetic on sizes.
        return (
            node.op == "get_attr" or node.target is operator.getitem or isinstance(node.meta.get("val"), torch.SymInt)
        )
    # Another library's operator might communicate.
    pure = schema.name.startswith(("aten::", "prims::")) and torch.Tag.nondeterministic_seeded not in tags_of(node)
    return node.target is WAIT or (pure and not mutates(node))


def _break_in_chain(matmul: Matmul, maps: dict[fx.Node, IndexMap]) -> fx.Node:
    """The first node on the way to a matmul that has no index map."""
    first = next(iter(maps))
    upstream = reachable(matmul.node, lambda node: [] if node in maps else _inputs_after(node, first))
    return next(
        node for node in upstream if node not in maps and any(parent in maps for parent in node.all_input_nodes)
    )


def _shard_map(gather: Collective, operand: IndexMap) -> IndexMap | Refusal:
    """Split the operand's rows into `outer`, the rank and `inner`, and leave the rank out."""
    total = product(shape_of(gather.node))
    if not operand.covers(total):
        return Refusal("reads only part of the gathered tensor")
    rows, columns = operand.axes
    if gather.ranks == 1:
        return IndexMap(((), rows, columns))
    # The rank is the slowest digit of a position in the gather's result.
    for index, factor in enumerate(rows):
        if product(factor) == total and (rest := divide(factor.size, gather.ranks)) is not None:
            inner: Axis = (Factor(rest, factor.stride), *rows[index + 1 :])
            return IndexMap((rows[:index], inner, columns))
    if any(product(factor) == total for factor in columns):
        return Refusal("contracts over the gathered dimension")
    return Refusal("reads the shards out of rank order")
