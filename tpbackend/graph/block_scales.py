"""Describe float8 matmuls with scales for each 1x128 block of one operand, and each 128x128 block of the other."""

from dataclasses import replace

import torch
from torch import fx
from torch.nn.functional import ScalingType

from ..compat.fx import SCALED_MM_V2, argument
from .editing import emit, expand, reshape, transpose
from .matmuls import FIX_SCALES, Blocks, Matmul, as_matmul, factors_of
from .refusals import Refusal, blame
from .sizes import Size, shape_of

aten = torch.ops.aten

BLOCK = 128
_BY_ROW, _SQUARE = ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value
_FIX_KIND = "scale one operand by 1x128 blocks and the other by 128x128, with fixed sizes, or by tensor or by row"


def _count(size: Size) -> int | None:
    return -(-size // BLOCK) if isinstance(size, int) and size else None


def as_block_scaled(node: fx.Node) -> Matmul | Refusal | None:
    """None unless only its scales keep `as_matmul` from describing the node. A caller must check `blocks.side`."""
    refusal = as_matmul(node)
    if not isinstance(refusal, Refusal) or refusal.fix != FIX_SCALES:
        return None
    (left, right), (m, n) = factors_of(node), shape_of(node)
    scales, depth = [argument(node, name) for name in ("scale_a", "scale_b")], _count(shape_of(left)[1])
    # For each side that may have the scales by row: the shapes that the two scales then have.
    layouts = {
        Blocks("left", turned=False): [(m, depth), (depth, _count(n))],
        Blocks("right", turned=True): [(_count(m), depth), (depth, n)],
    }
    if node.target is SCALED_MM_V2:
        scales, padded = [scale for pair in scales for scale in pair], depth and depth + -depth % 4
        types = (*argument(node, "recipe_a"), *argument(node, "recipe_b"))
        unusual = any([*argument(node, "swizzle_a"), *argument(node, "swizzle_b")]) or argument(node, "contraction_dim")
        layouts = {
            (_BY_ROW, _SQUARE): {Blocks("left", turned=False): [(m, depth), (padded, _count(n))]},
            (_SQUARE, _BY_ROW): {Blocks("right", turned=False): [(padded, _count(m)), (n, depth)]},
        }.get(() if unusual else types, {})  # type: ignore[arg-type]
    blocks = next((each for each, shapes in layouts.items() if shapes == [*map(shape_of, scales)]), None)
    if blocks is None or any(scale.meta["val"].dtype != torch.float32 for scale in scales):
        why = "has scales for blocks that are not provably 1x128 on one operand and 128x128 on the other, in float32"
        return blame(node, why, _FIX_KIND)
    if any(scale.meta["val"].device != node.meta["val"].device for scale in scales):
        return blame(node, "has a scale on another device", "put the scale on the matmul's device")
    matmul = Matmul(node, left, right, argument(node, "bias"), 1, 1, *scales)
    return replace(matmul, fast_accumulation=argument(node, "use_fast_accum"), blocks=blocks)


def emit_block_rows(at: fx.Node, matmul: Matmul) -> fx.Node:
    """An operator's row scale, for the product that has the operand on `blocks.side` on its left."""
    assert matmul.blocks is not None
    scale = matmul.scales[matmul.blocks.side == "right"]
    return transpose(at, scale) if matmul.blocks.turned else scale


def emit_block_columns(at: fx.Node, matmul: Matmul) -> fx.Node:
    """Its column scale."""
    assert matmul.blocks is not None
    (m, k, n), (side, turned) = matmul.shape, matmul.blocks
    scale = transpose(at, matmul.scales[side == "left"]) if turned else matmul.scales[side == "left"]
    depth, (padded, width) = _count(k), shape_of(scale)
    if padded != depth:
        scale = emit(at, aten.slice.Tensor, scale, 0, 0, depth)
    if depth != 1:
        return scale
    # With one scale in each row, an operator takes one for each column.
    spread = reshape(at, expand(at, reshape(at, scale, (width, 1)), (width, BLOCK)), (1, width * BLOCK))
    return emit(at, aten.slice.Tensor, spread, 1, 0, n if side == "left" else m)
