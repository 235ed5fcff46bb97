"""Gathers and scatters in float8 with scales for blocks, which async-TP does not take."""

import torch
from torch.nn.functional import ScalingType, pad, scaled_mm

from tpbackend import ops
from tpbackend.triton_kernels.launch import scaled_rows
from tpbackend.triton_kernels.launch.products import Epilogue, unscaled

from .operators import FLOAT8, Problem, as_compiled, settings_of, transfer
from .rigs import DTYPE, Rig, random
from .shapes import Shape
from .timing import Run


def _scales(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device="cuda") + 0.5


def _by_cublas(a: torch.Tensor, b: torch.Tensor, columns: torch.Tensor) -> Run:
    """Its scales are in the layouts that it asks for already."""
    rows, columns = _scales(len(columns), len(a)).T, pad(columns.T, (0, -len(columns) % 4)).contiguous().T
    kinds = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
    return lambda left=a: scaled_mm(left, b, rows, kinds[0], columns, kinds[1], output_dtype=DTYPE)


def _exact(a: torch.Tensor, b: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    (term,), _ = unscaled([(a, b)], Epilogue(DTYPE, rows, columns))
    return torch.mm(*term)


def problem(rig: Rig, shape: Shape) -> Problem:
    rig.hold(FLOAT8 if shape.kind == "gather" else DTYPE)
    m, (k,), n, inner = shape.tokens, shape.depths, sum(shape.widths), shape.tokens // rig.ranks
    settings = settings_of(rig.group)._replace(path="auto", profile=rig.profile)
    a, b, rows, columns = (
        random(m, k).to(FLOAT8),
        random(n, k).to(FLOAT8).T,
        _scales(m, k // 128),
        _scales(k // 128, n // 128) * k**-0.5,
    )
    matmul = _by_cublas(a, b, columns)
    if shape.kind == "scatter":
        runs: dict[str, Run] = {
            "tpbackend": as_compiled(
                ops.MatmulReduceScatter(settings, [a], [b], DTYPE, [rows, columns, None], inner=inner)
            ),
            "no fusion": lambda: rig.reduce_scatter(a.new_empty(inner, n, dtype=DTYPE), matmul(), spent=True),
            "matmul": matmul,
            "transfer": transfer(rig, inner * n * DTYPE.itemsize * (rig.ranks - 1)),
        }
        return Problem(runs, lambda: [rig.exact_sum(_exact(a, b, rows, columns))])

    shard, weights = (a[:inner], rows[:inner]), b.split(shape.widths, 1)
    epilogue = [x for each in columns.split([width // 128 for width in shape.widths], 1) for x in (None, each, None)]

    def fused() -> object:
        return ops.call(
            ops.AllGatherMatmul(settings, ops.pack_scales(*shard)[None], weights, DTYPE, epilogue, scales=k // 128)
        )

    def unfused() -> object:
        rig.gathered(shard[1])
        return matmul(rig.gathered(shard[0].view(torch.uint8)).view(FLOAT8).flatten(0, 1))

    def expected() -> list[torch.Tensor]:
        left, (scaled,) = scaled_rows.unpacked(rig.exact_gather(ops.pack_scales(*shard)), k // 128, [Epilogue(DTYPE)])
        return list(_exact(left, b, scaled.row_scale, columns).split(shape.widths, 1))

    moved = transfer(rig, sum(each.nbytes for each in shard) * (rig.ranks - 1))
    return Problem({"tpbackend": fused, "no fusion": unfused, "matmul": matmul, "transfer": moved}, expected)
