"""Describe matmuls, and tell whether a collective has one beside it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import fx

from ..compat.fx import CASTS, GROUPED_MMS, SCALED_MM, SCALED_MM_V2, argument, hint_of
from .chains import moves_elements, reachable
from .collectives import Collective, Kind, as_collective
from .editing import emit, reshape
from .refusals import Refusal, blame
from .sizes import Size, count_of, product, shape_of, strides_of

aten = torch.ops.aten

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)

_NEAR = 16  # nodes
FIX_SCALES = "scale by tensor or by row"

# The names of each operator's left operand, right operand and addend.
MATMULS: dict[object, tuple[str, str, str]] = {
    aten.mm.default: ("self", "mat2", ""),
    aten.mm.dtype: ("self", "mat2", ""),
    aten.bmm.default: ("self", "mat2", ""),
    aten.addmm.default: ("mat1", "mat2", "self"),
    aten.baddbmm.default: ("batch1", "batch2", "self"),
    SCALED_MM: ("self", "mat2", "bias"),
    SCALED_MM_V2: ("self", "mat2", "bias"),
    **dict.fromkeys(GROUPED_MMS, ("self", "mat2", "bias")),
}
# Those that a pass may fuse. The groups of the others follow from data.
_UNGROUPED = MATMULS.keys() - set(GROUPED_MMS)


class Blocks(NamedTuple):
    """One operand has a scale for each 128 elements along the contraction, and the other for each 128x128 block."""

    side: str  # of the first, "left" or "right"
    turned: bool  # both scales are the transposes of an operator's row scale and column scale


@dataclass(frozen=True)
class Matmul:
    """`alpha * (left @ right) * row_scale * column_scale + beta * addend`.

    A batch of left operands that share one right operand counts as one tall matrix.
    """

    node: fx.Node
    left: fx.Node
    right: fx.Node
    addend: fx.Node | None = None
    alpha: float = 1
    beta: float = 1
    row_scale: fx.Node | None = None
    column_scale: fx.Node | None = None
    fast_accumulation: bool = False
    blocks: Blocks | None = None  # if the scales are for blocks, which only `as_block_scaled` describes

    @property
    def shape(self) -> tuple[Size, Size, Size]:
        """m, k and n."""
        *rows, k = shape_of(self.left)
        return product(rows), k, shape_of(self.node)[-1]

    @property
    def groups(self) -> Size:
        """How many equal groups of rows have a right operand of their own. Zero if all share one."""
        return shape_of(self.left)[0] if len(shape_of(self.right)) == 3 and not _repeats_one_matrix(self.right) else 0

    @property
    def scales(self) -> list[fx.Node]:
        return [scale for scale in (self.row_scale, self.column_scale) if scale is not None]

    @property
    def is_plain(self) -> bool:
        return self.node.target in (aten.mm.default, aten.addmm.default) and self.alpha == self.beta == 1

    def left_matrix(self, before: fx.Node) -> fx.Node:
        return reshape(before, self.left, self.shape[:2])

    def right_matrix(self, before: fx.Node) -> fx.Node:
        repeats = len(shape_of(self.right)) == 3 and not self.groups
        return emit(before, aten.select.int, self.right, 0, 0) if repeats else self.right


def as_matmul(node: fx.Node, *, grouped: bool = False) -> Matmul | Refusal:
    """The description of a node whose target is in `MATMULS`, if the kernels can compute it."""
    left, right, addend = (argument(node, name) for name in MATMULS[node.target])
    if node.target in GROUPED_MMS:
        return refuse_grouped(node)
    alpha, beta = (1 if (factor := argument(node, name)) is None else factor for name in ("alpha", "beta"))
    scaled = node.target in (SCALED_MM, SCALED_MM_V2)
    operand_dtypes = FLOAT8S if scaled else FLOATS
    for each, allowed in ((left, operand_dtypes), (right, operand_dtypes), (node, FLOATS)):
        if (dtype := each.meta["val"].dtype) not in allowed:
            names = ", ".join(str(each).removeprefix("torch.") for each in allowed)
            return Refusal(f"its dtype is {dtype}; there, the kernels take {names}", f"multiply in one of {names}")
    # With an alpha or a beta of zero, BLAS does not read that term, NaNs and all.
    if not isinstance(alpha, int | float) or not isinstance(beta, int | float) or alpha == 0:
        fix = "give it constants, or scale the result yourself"
        return blame(node, "has an alpha or beta that is symbolic, or an alpha of zero", fix)
    if not grouped and len(shape_of(right)) == 3 and not _repeats_one_matrix(right):
        fix = "none: a batch fuses only if all its matrices share one weight"
        return blame(node, "has another right operand for each matrix of its batch", fix)
    if not scaled:
        return Matmul(node, left, right, addend if beta else None, alpha, beta)
    scales = [argument(node, name) for name in ("scale_a", "scale_b")]
    if node.target is SCALED_MM_V2:
        # Scaling types 0 and 1 are by tensor and by row.
        types = [*argument(node, "recipe_a"), *argument(node, "recipe_b")]
        usual = len(types) == 2 and set(types) <= {0, 1} and not argument(node, "contraction_dim")
        scales = [scale for pair in scales for scale in pair] if usual else []
    m, n = shape_of(node)
    if len(scales) != 2 or not all(map(_is_scale, scales, ((m, 1), (1, n)))):
        return refuse_blocks(node)
    return Matmul(node, left, right, addend, 1, 1, scales[0], scales[1], argument(node, "use_fast_accum"))


def refuse_blocks(node: fx.Node) -> Refusal:
    return blame(node, "has scales for blocks, which fuse only with a gather or a reduction", FIX_SCALES)


def refuse_grouped(node: fx.Node) -> Refusal:
    fix = "none: for experts, tpbackend.functional has dispatch_matmul and matmul_combine"
    return blame(node, "is a grouped matmul, which no pass overlaps with a collective", fix)


def _repeats_one_matrix(batch: fx.Node) -> bool:
    while batch.target is aten.clone.default:
        batch = batch.all_input_nodes[0]
    return shape_of(batch)[0] == 1 or (strides_of(batch)[0] == 0 and shape_of(batch)[0] != 0)


def _is_scale(scale: fx.Node, shape: tuple[Size, Size]) -> bool:
    return scale.meta["val"].dtype == torch.float32 and (count_of(scale) == 1 or shape_of(scale) == shape)


def _passes_through(node: fx.Node) -> bool:
    return moves_elements(node) or node.target in (*CASTS, aten.constant_pad_nd.default, aten.view.dtype)


def factors_of(matmul: fx.Node) -> list[fx.Node]:
    """The left and right operands of a node whose target is in `MATMULS`."""
    return [argument(matmul, name) for name in MATMULS[matmul.target][:2]]


def multiply_adds(matmul: fx.Node) -> int | None:
    """In the example inputs, and as if every row were in a group. None if data decides a size."""
    result, (left, _) = matmul.meta["val"], (factor.meta["val"] for factor in factors_of(matmul))
    # The groups of a weight gradient share out the contraction.
    sizes = [hint_of(size) for size in (*result.shape[-left.dim() :], left.shape[-1])]
    return None if None in sizes else math.prod(size or 0 for size in sizes)


def matmuls_after(node: fx.Node) -> list[fx.Node]:
    """The matmuls, but for grouped ones, that multiply `node`'s elements, however they are rearranged or cast."""
    chain = set(reachable(node, lambda parent: filter(_passes_through, parent.users)))
    matmuls = {user for parent in chain for user in parent.users if user.target in _UNGROUPED}
    return sorted(matmul for matmul in matmuls if not chain.isdisjoint(factors_of(matmul)))


def matmuls_before(node: fx.Node, *, summed: bool) -> list[fx.Node]:
    """The matmuls, but for grouped ones, whose elements, or with `summed` whose sums, `node` holds."""

    def sources(child: fx.Node) -> list[fx.Node]:
        return child.all_input_nodes if _passes_through(child) or (summed and child.target is aten.add.Tensor) else []

    return [source for source in reachable(node, sources) if source.target in _UNGROUPED]


def is_fused(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "tpbackend"


def nearest(start: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]], count: int = _NEAR) -> list[fx.Node]:
    """`start` and the nodes that `neighbours` leads to first, nearest first."""
    nodes = [start]
    for node in islice(nodes, count):
        nodes += [each for each in islice(neighbours(node), count) if each not in nodes]
    return nodes[:count]


def matmul_near(start: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> bool:
    """Whether an unfused matmul is among the nodes nearest to `start`. It serves advice, and proves nothing."""
    nodes = nearest(start, lambda node: () if is_fused(node) or as_collective(node) else neighbours(node))
    return any(node.target in MATMULS for node in nodes)


def beside_matmul(collective: Collective) -> bool:
    source = collective.inputs[0]
    if collective.kind in (Kind.ALL_GATHER, Kind.ALL_TO_ALL):
        return bool(matmuls_after(collective.node) or matmuls_before(source, summed=collective.kind is Kind.ALL_TO_ALL))
    return collective.kind in (Kind.REDUCE_SCATTER, Kind.ALL_REDUCE) and bool(matmuls_before(source, summed=True))
