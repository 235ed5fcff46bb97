"""Float8 rows that carry their scales, so that one transfer moves both.

A row's float32 scales come first, since a matmul needs them first. They are padded to whole cache lines of 128 bytes.
"""

from collections.abc import Sequence

import torch

from . import ceil_div
from .products import Epilogue


def head_bytes(scales: int) -> int:
    return ceil_div(4 * scales, 128) * 128


def packed(rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """From `[..., k]` float8 and `[..., count]` float32."""
    missing = head_bytes(scales.shape[-1]) // 4 - scales.shape[-1]
    head = torch.nn.functional.pad(scales, (0, missing)) if missing else scales
    return torch.cat([head.contiguous().view(torch.uint8), rows.view(torch.uint8)], -1).view(rows.dtype)


def unpacked(
    matrix: torch.Tensor, scales: int, epilogues: Sequence[Epilogue]
) -> tuple[torch.Tensor, Sequence[Epilogue]]:
    """A view of the matrix's numbers, and the epilogues with a view of its `scales`, if it has any."""
    if not scales:
        return matrix, epilogues
    head = matrix[:, : 4 * scales]
    if matrix.stride(0) % 4:  # never while rows arrive, since a transport pads them
        head = head.clone(memory_format=torch.contiguous_format)
    row_scale = head.view(torch.float32)
    return matrix[:, head_bytes(scales) :], [epilogue._replace(row_scale=row_scale) for epilogue in epilogues]
