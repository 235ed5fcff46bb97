"""Find runs of all-reduces of products that need fewer transfers, as those of low-rank adapters on one input do.

In backward, each adapter's narrow all-reduce lies between the wide ones of the layers that it adapts. The narrow ones
can travel side by side, and the wide ones merge. Only one operator for the whole run can also send each in its order.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..graph.chains import moves_after, reachable
from ..graph.collectives import Collective, Kind, as_collective
from ..graph.matmuls import factors_of, matmuls_after
from ..graph.placement import may_move
from ..graph.refusals import mutation_between
from ..graph.sizes import shape_of
from ..graph.wire import may_communicate, passed_by
from .merging import Term, as_term
from .sums import Partial
from .whole_products import prove_reduced_product

_LONGEST = 16  # all-reduces in a run, whose operands are all alive at once
_WIDEST = 256  # columns of a narrow product: one tile, so its own matmul is too short to hide its transfer


class Member(NamedTuple):
    partial: Partial
    transfer: Any  # equal for those that share one
    term: Term | None = None  # if they share it by being added up, and not side by side


@dataclass(frozen=True)
class Bundle:
    members: list[Member]  # in their order on the wire. None needs the result of another.

    @property
    def collectives(self) -> list[Collective]:
        return [member.partial.collective for member in self.members]


def prove_bundle(first: Collective) -> Bundle | None:
    """The run that starts with this all-reduce. None unless it shares a transfer with a later one."""
    run = _run_from(first)
    if not any(map(_is_narrow, run)):
        return None
    members = []
    for collective in run:
        partial = prove_reduced_product(collective)
        if not isinstance(partial, Partial) or not _is_simple(partial):
            break
        members.append(_as_member(partial))
    sharing = Counter(member.transfer for member in members)
    while members and sharing[members[-1].transfer] == 1:
        members.pop()
    return Bundle(members) if members and sharing[members[0].transfer] > 1 else None


def _run_from(first: Collective) -> list[Collective]:
    """The all-reduces that come next on the wire, for as long as all readers of their results can wait."""
    run, node = [first], first.node
    while len(run) < _LONGEST and (node := node.next).op != "output":
        if not may_communicate(node):
            continue
        other, last = as_collective(node), run[-1].node
        if not other or (other.kind, other.group, other.reduction) != (Kind.ALL_REDUCE, first.group, first.reduction):
            break
        readers = (reachable(each.node, lambda read, end=node: [u for u in read.users if u <= end]) for each in run)  # type: ignore[misc]
        can_wait = all(may_move(reader) for found in readers for reader in found[1:])
        if not can_wait or passed_by(first, last, node) or mutation_between(last, node):
            break
        run.append(other)
    return run


def _is_narrow(reduce: Collective) -> bool:
    """Whether it is the waist of a low-rank product: a matmul spreads its few columns over twice as many, or more."""
    width = (shape_of(reduce.node) or (None,))[-1]
    if not isinstance(width, int) or width > _WIDEST:
        return False
    ours = moves_after(reduce.node)
    pairs = map(factors_of, matmuls_after(reduce.node))
    others = [shape_of(left)[-2] if right in ours else shape_of(right)[-1] for left, right in pairs]
    return any(isinstance(other, int) and other >= 2 * width for other in others)


def _is_simple(partial: Partial) -> bool:
    """Whether each of its reductions has a matmul, and the product is sent as it is and read by nothing else."""
    multiplied = all(part.matmuls for part in partial.parts) and not partial.matmuls[0].fast_accumulation
    return multiplied and partial.kept is None and len(partial.held.map.flat) <= 1


def _as_member(partial: Partial) -> Member:
    reduce, operand = partial.collective, partial.matmuls[0].left.meta["val"]
    if _is_narrow(reduce):
        return Member(partial, (partial.held.shape[0], reduce.node.meta["val"].dtype, operand.device))
    # Merged products share an accumulator.
    if not partial.held.sum.is_scaled and (found := as_term(reduce)) and not mutation_between(reduce.node, found[1][0]):
        return Member(partial, (found[1], partial.held.shape, operand.dtype), found[0])
    return Member(partial, reduce.node)
