"""Prove that several matmuls by one weight are chunks of one matmul's rows, as in a loss that is computed in chunks.

After a gather, they read pieces of one tensor. Before a reduction, their products are joined into one.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from ..compat.fx import CASTS, argument, bytes_of
from ..graph.chains import Piece, as_piece, before_views, keeps_order, moves_elements, only_reader, operands
from ..graph.collectives import Collective
from ..graph.index_map import is_dense
from ..graph.matmuls import FLOATS, MATMULS, Matmul, as_matmul, matmuls_after
from ..graph.refusals import Refusal, mutation_between, refuse_unsupported
from ..graph.sizes import Size, can_emit_sizes, count_of, divide, is_negative, normal, product, shape_of, size_of
from ..graph.wire import merged_sum
from .gathers import follow_gather, prove_use
from .sums import linear_sources

aten = torch.ops.aten
T = TypeVar("T")
_Placed = tuple[Piece, fx.Node]  # a place in a tensor, and the part that is put there

# These put a part among zeros, or into a copy of their `self`: the names of that part, and of its place.
_PLACING: dict[object, tuple[str, str]] = {
    aten.slice_backward.default: ("grad_output", "start"),
    aten.select_backward.default: ("grad_output", "index"),
    aten.slice_scatter.default: ("src", "start"),
    aten.select_scatter.default: ("src", "index"),
}


@dataclass(frozen=True)
class Chunks:
    """Matmuls with one weight and one bias. Their rows, each seen as `[outer, length]`, join on the second axis."""

    matmuls: list[Matmul]
    outer: Size
    lengths: list[Size]

    @property
    def first(self) -> Matmul:
        """The earliest in the graph."""
        return min(self.matmuls, key=lambda matmul: matmul.node)

    @property
    def bounds(self) -> list[Size]:
        """Where each starts on the joined axis, and where the last ends."""
        return [normal(bound) for bound in accumulate(self.lengths, initial=0)]

    @property
    def rows(self) -> Size:
        return product((self.outer, self.bounds[-1]))


@dataclass(frozen=True)
class SplitRows:
    """Chunks whose left operands are the pieces of `whole`, which a fused gather can multiply."""

    whole: fx.Node
    chunks: Chunks
    casts: list[list[fx.Node]]  # for each chunk, those between its piece and its matmul, in order

    @property
    def extra_bytes(self) -> int:
        """How much more is alive at once as one matmul, in the example inputs."""
        return _all_but_largest(matmul.node for matmul in self.chunks.matmuls)


@dataclass(frozen=True)
class JoinedProducts:
    """A node that holds the sum of these chunks' joined products."""

    node: fx.Node
    terms: list[Chunks]

    @property
    def extra_bytes(self) -> int:
        return sum(_all_but_largest(matmul.left for matmul in chunks.matmuls) for chunks in self.terms)


class _Reader(NamedTuple):
    matmul: Matmul
    piece: Piece
    casts: list[fx.Node]

    @property
    def kind(self) -> tuple[object, ...]:
        whole, dim, *_ = self.piece
        return before_views(whole), shape_of(whole), dim, [_dtype(cast) for cast in self.casts]


def prove_split_rows(gather: Collective) -> SplitRows | Refusal | None:
    """None unless matmuls by one weight read every piece of one tensor."""
    readers = [reader for node in matmuls_after(gather.node) if (reader := _as_reader(node))]
    if len(readers) < 2 or refuse_unsupported(gather):
        return None
    (maps, placement), refusal = follow_gather(gather), None
    while readers:
        first = readers[0]
        alike = [each for each in readers if each.kind == first.kind and _same_weights(first.matmul, each.matmul)]
        readers = [each for each in readers if each not in alike]
        whole, dim = min(each.piece.whole for each in alike), first.piece.dim
        tiles = _tiling([(each.piece, each) for each in alike], shape_of(whole)[dim])
        chunks = _as_chunks([each.matmul for each in tiles], product(shape_of(whole)[:dim]))
        source = whole
        while source not in placement.chain and (keeps_order(source) or _is_cast(source)):
            source = operands(source)[0]
        if chunks is None or source not in placement.chain or shape_of(source)[-1:] != first.matmul.shape[1:2]:
            continue
        use = prove_use(dataclasses.replace(chunks.first, left=source), maps, placement, rows_only=True)
        if isinstance(use, Refusal):
            refusal = refusal or use
        elif use.bias is chunks.first.addend and not mutation_between(gather.node, alike[-1].matmul.node):
            return SplitRows(whole, chunks, [each.casts for each in tiles])
    return refusal


def prove_joined_products(collective: Collective) -> JoinedProducts | None:
    """None unless the collective's input comes from chunks whose products nothing else reads."""
    merges = merged_sum(collective)  # they must stay, since a peer may run those reductions apart
    for node in reversed([node for node in linear_sources(collective.inputs[0]) if node not in merges]):
        outer, parts = _as_join(node)
        sums = [_summands(part) for part in parts]
        if len({len(each) for each in sums}) != 1 or not sums[0] or _dtype(node) not in FLOATS or not is_dense(node):
            continue
        terms = [_as_chunks(matmuls, outer) for matmuls in zip(*sums, strict=True)]
        start = min(matmul.node for each in sums for matmul in each)
        if all(terms) and len({each.shape[2] for each in sums[0]}) == 1 and not mutation_between(start, node):
            return JoinedProducts(node, list(filter(None, terms)))
    return None


def _dtype(node: fx.Node) -> torch.dtype:
    return node.meta["val"].dtype


def _all_but_largest(nodes: Iterable[fx.Node]) -> int:
    return sum(sorted(bytes_of([node.meta["val"]]) or 0 for node in nodes)[:-1])


def _is_cast(node: fx.Node) -> bool:
    same_device = node.target in CASTS and node.meta["val"].device == operands(node)[0].meta["val"].device
    return same_device and _dtype(node) in FLOATS


def _as_linear(node: fx.Node) -> Matmul | None:
    """`left @ right + addend` in one dtype."""
    matmul = as_matmul(node) if node.target in MATMULS else None
    if not isinstance(matmul, Matmul) or not matmul.alpha == matmul.beta == 1:
        return None
    return matmul if _dtype(matmul.left) == _dtype(node) else None


def _as_reader(node: fx.Node) -> _Reader | None:
    if (matmul := _as_linear(node)) is None:
        return None
    source, casts = before_views(matmul.left), list[fx.Node]()
    while _is_cast(source):
        source, casts = before_views(operands(source)[0]), [source, *casts]
    piece = as_piece(source)
    return _Reader(matmul, piece, casts) if piece and all(map(is_dense, casts)) else None


def _same(first: Any, second: Any) -> bool:
    """Whether two arguments have equal values. Each chunk may transpose, expand or cast the weight for itself."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if first is second or not (isinstance(first, fx.Node) and isinstance(second, fx.Node)):
        return first == second
    if isinstance(first.meta.get("val"), torch.SymInt) and isinstance(second.meta.get("val"), torch.SymInt):
        return size_of(first) == size_of(second)
    if (first.target, first.kwargs) != (second.target, second.kwargs):
        return False
    alike = (moves_elements(first) or first.target in CASTS) and _same(first.args, second.args)
    return alike and not mutation_between(*sorted((first, second)))


def _same_weights(first: Matmul, second: Matmul) -> bool:
    return _same((first.right, first.addend), (second.right, second.addend))


def _is_bias(matmul: Matmul) -> bool:
    n = matmul.shape[2]
    return matmul.addend is None or (shape_of(matmul.addend)[-1:] == (n,) and count_of(matmul.addend) == n)


def _as_chunks(matmuls: Sequence[Matmul], outer: Size) -> Chunks | None:
    lengths = [divide(matmul.shape[0], outer) for matmul in matmuls]
    if len(matmuls) < 2 or None in lengths or not all(_is_bias(m) and _same_weights(matmuls[0], m) for m in matmuls):
        return None
    sizes = [outer, *lengths, *(size for matmul in matmuls for size in (*matmul.shape, *shape_of(matmul.node)))]
    return Chunks(list(matmuls), outer, lengths) if can_emit_sizes(matmuls[0].node.graph, sizes) else None


def _tiling(pieces: Iterable[tuple[Piece, T]], length: Size) -> list[T]:
    """What goes with each of the pieces that follow one another from the start of an axis to its end, or nothing."""
    by_start, position, found = {piece.start: (piece.size, each) for piece, each in pieces}, 0, []
    while position in by_start:
        size, each = by_start.pop(position)
        position = normal(position + size)
        found.append(each)
    return found if position == length else []


def _is_plain_add(node: fx.Node) -> bool:
    if node.target is not aten.add.Tensor or argument(node, "alpha") != 1 or len(node.all_input_nodes) != 2:
        return False
    values = [each.meta.get("val") for each in node.all_input_nodes]
    are_tensors = all(isinstance(value, torch.Tensor) for value in values)
    return are_tensors and all(shape_of(each) == shape_of(node) for each in node.all_input_nodes)


def _as_join(node: fx.Node) -> tuple[Size, list[fx.Node]]:
    """The parts of a cat, of a buffer that they fill, or of their sum among zeros, as slicing becomes in backward.

    They follow one another in each of some stretches of its elements, whose number it returns first.
    """
    if node.target in (aten.cat.default, aten.stack.default):
        return product(shape_of(node)[: argument(node, "dim")]), operands(node)
    placed = _added_among_zeros(node) if _is_plain_add(node) else _written_in_turn(node)
    if len(axes := {(shape_of(piece.whole), piece.dim) for piece, _ in placed}) != 1:
        return 1, []
    ((shape, dim),) = axes
    parts = _tiling(placed, shape[dim])
    return product(shape[:dim]), parts if len(parts) == len(placed) else []


def _added_among_zeros(total: fx.Node) -> list[_Placed]:
    pending, placed = [total], []
    while pending:
        term = pending.pop()
        if term is not total and not only_reader(term):
            return []
        if _is_plain_add(term) or keeps_order(term):
            pending += term.all_input_nodes if _is_plain_add(term) else operands(term)
        elif (found := _as_placed(term)) and _is_zero(argument(term, "self")):
            placed.append(found)
        else:
            return []
    return placed


def _is_zero(rest: fx.Node | None) -> bool:
    return rest is None or (rest.target is aten.full.default and argument(rest, "fill_value") == 0)


def _written_in_turn(buffer: fx.Node) -> list[_Placed]:
    """The parts that are assigned to a buffer, if nothing reads it before the last."""
    placed, state = [], buffer
    while found := _as_placed(state):
        placed.append(found)
        before = argument(state, "self")
        if before is None or not all(user is state or _is_only_assigned(user) for user in before.users):
            break
        state = before
    return placed


def _is_only_assigned(node: fx.Node) -> bool:
    """Whether it is the left side of `buffer[part] = values`, whose elements nothing reads."""
    return moves_elements(node) and all(_is_assignment(user) and user.args[1] is not node for user in node.users)


def _as_placed(node: fx.Node) -> _Placed | None:
    if node.target not in _PLACING or _dtype(node) not in FLOATS or size_of(argument(node, "step") or 1) != 1:
        return None
    (part, start), shape = (argument(node, name) for name in _PLACING[node.target]), shape_of(node)
    dim, start = argument(node, "dim") % len(shape), size_of(start or 0)
    start = normal(start + shape[dim]) if is_negative(start) else start
    size = divide(count_of(part), product((*shape[:dim], *shape[dim + 1 :])))
    return None if size is None else (Piece(node, dim, start, size), part)


def _summands(node: fx.Node) -> list[Matmul]:
    """The matmuls whose sum `node` holds in their order, if only one node reads each step. Otherwise none."""
    matmuls, pending = [], [node]
    while pending:
        node = pending.pop()
        if not only_reader(node) or _dtype(node) not in FLOATS:
            return []
        if (matmul := _as_linear(node)) and _is_bias(matmul):
            matmuls.append(matmul)
        elif matmul and matmul.addend and shape_of(matmul.addend) == shape_of(node):
            matmuls.append(dataclasses.replace(matmul, addend=None))
            pending.append(matmul.addend)
        elif _is_plain_add(node):
            pending += node.all_input_nodes
        elif keeps_order(node) or _is_cast(node):
            pending += operands(node)
        elif _is_assignment(node):
            pending.append(argument(node, "src"))
        else:
            return []
    return matmuls


def _is_assignment(node: fx.Node) -> bool:
    """Of a tensor of the same shape, on the same device."""
    if node.target is not aten.copy.default or not isinstance(source := argument(node, "src"), fx.Node):
        return False
    value = source.meta["val"]
    is_here = isinstance(value, torch.Tensor) and value.device == node.meta["val"].device
    return is_here and shape_of(source) == shape_of(node)
