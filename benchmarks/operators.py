"""One fused operator beside its rivals."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from tpbackend import functional, ops
from tpbackend.ops.dispatch import register

from .rigs import DTYPE, Rig, random
from .shapes import Shape
from .timing import Run

FLOAT8 = torch.float8_e4m3fn
FUNCTIONS: dict[str, Any] = {
    "gather": functional.all_gather_matmul,
    "scatter": functional.matmul_reduce_scatter,
    "all-reduce": functional.matmul_all_reduce,
}


@dataclass(frozen=True)
class Problem:
    runs: dict[str, Run]  # tpbackend, async-TP, no fusion, and the floor's two parts: matmul and transfer
    expected: Run  # tpbackend's results, in float32
    actual: Run | None = None  # what to check, if not all results
    repeated_bytes: int = 0  # of the transfer, which need not cross the link again

    def check(self) -> None:
        self.runs["tpbackend"]()  # makes the workspace
        with torch.backends.flags(fp32_precision="tf32"):  # which holds every operand exactly, and sums in float32
            references = self.expected()
        for expected, actual in zip(references, (self.actual or self.runs["tpbackend"])(), strict=True):
            # Row by row, so that one misplaced tile cannot hide in the norm of the whole.
            error = (actual.float().view_as(expected) - expected).norm(dim=1) / expected.norm(dim=1)
            if not error.max() < 6e-3:
                raise AssertionError(f"row {error.argmax()} has a relative error of {error.max():.3g}")


def settings_of(group: dist.ProcessGroup) -> ops.Settings:
    return ops.Settings(group.group_name, group.size(), timeout_s=60.0)


def as_compiled(op: ops.FusedOp) -> Run:
    """The call that compiled code makes."""
    return functools.partial(register(type(op)), *op.arguments)


def operator_for(shape: Shape, group: dist.ProcessGroup, device: str = "cuda", dtype: torch.dtype = DTYPE) -> Any:
    """With random operands. A product is about as large as the peers' numbers, so that an error in either shows."""
    m, ranks, settings = shape.tokens, group.size(), settings_of(group)

    def operand(rows: int, columns: int, factor: float = 1) -> torch.Tensor:
        values = torch.randn(rows, columns, dtype=dtype, device=device)
        return values.to(FLOAT8) if shape.float8 else values * factor

    factor = sum(shape.depths) ** -0.5
    sizes = itertools.product(shape.depths, shape.widths)
    weights = [operand(k, n, factor) if shape.backward else operand(n, k, factor).T for k, n in sizes]
    row_scale = torch.rand(m, 1, device=device) + 0.5  # every contender already has the scales of all rows
    scales = [x for n in shape.widths for x in (row_scale, (torch.rand(1, n, device=device) + 0.5) * factor, None)]
    product = (weights, dtype, scales if shape.float8 else [], shape.float8 == "fast")
    if shape.kind == "gather":
        return ops.AllGatherMatmul(settings, operand(m // ranks, *shape.depths)[None], *product, keep=True)
    inputs = [operand(m, k) for k in shape.depths]
    if shape.kind == "scatter":
        return ops.MatmulReduceScatter(settings, inputs, *product, inner=m // ranks)
    return ops.MatmulAllReduce(settings, inputs, *product)


def as_function(rig: Rig, shape: Shape) -> Run:
    """The same call in eager, with no gradients."""
    op = operator_for(shape, rig.group)
    operands = (op.shard[0], op.weights) if shape.kind == "gather" else (*op.inputs, *op.weights)
    return functools.partial(FUNCTIONS[shape.kind], *operands, rig.group, options={"fuse": "always"})


def joined(matrices: list[torch.Tensor], dim: int) -> torch.Tensor:
    """With the layout that they have."""
    if len(matrices) == 1:
        return matrices[0]
    if matrices[0].itemsize == 1:
        return joined([each.bfloat16() for each in matrices], dim).to(FLOAT8)
    return torch.cat(matrices, dim) if matrices[0].is_contiguous() else torch.cat([x.T for x in matrices], 1 - dim).T


def _multiply(op: Any, a: torch.Tensor, b: torch.Tensor, column_scale: Any) -> torch.Tensor:
    if not op.epilogue:
        return a @ b
    return torch._scaled_mm(a, b, op.epilogue[0], column_scale, out_dtype=op.dtype, use_fast_accum=op.fast_accumulation)


def gathered_products(op: Any, rows: torch.Tensor) -> list[torch.Tensor]:
    """By cuBLAS, one weight at a time."""
    return [_multiply(op, rows, w, op.epilogue and op.epilogue[3 * at + 1]) for at, w in enumerate(op.weights)]


def partial_product(op: Any) -> torch.Tensor:
    """By cuBLAS, one term at a time."""
    product = _multiply(op, op.inputs[0], op.weights[0], op.epilogue and op.epilogue[1])
    for a, b in zip(op.inputs[1:], op.weights[1:], strict=True):
        product.addmm_(a, b)
    return product


def transfer(rig: Rig, size: int) -> Run:
    return functools.partial(rig.receive, torch.empty(size, dtype=torch.uint8, device="cuda"))


def _gather(rig: Rig, op: Any) -> Problem:
    shard, count, group, scales = op.shard[0], len(op.weights), op.settings.group, op.epilogue[1::3]
    whole, weight = random(rig.ranks * len(shard), shard.shape[1]).to(shard.dtype), joined(op.weights, 1)
    scale, as_bytes = scales and torch.cat(scales, 1), shard.view(torch.uint8)

    def async_tp() -> object:
        if not scales:
            return torch.ops.symm_mem.fused_all_gather_matmul(shard, op.weights, 0, group)
        rest = (0, group, [None] * count, [None] * count, [DTYPE] * count, [op.fast_accumulation] * count)
        return torch.ops.symm_mem.fused_all_gather_scaled_matmul(shard, op.weights, op.epilogue[0], scales, *rest)

    def expected() -> list[torch.Tensor]:
        rows = rig.exact_gather(shard).float()
        products = rows @ weight.float() * (op.epilogue[0] * scale if scales else 1)
        return [*products.split([each.shape[1] for each in op.weights], 1), rows]

    runs: dict[str, Run] = {
        "tpbackend": as_compiled(op),
        "async-TP": async_tp,
        "no fusion": lambda: gathered_products(op, rig.gathered(as_bytes).view(shard.dtype).flatten(0, 1)),
        "matmul": lambda: _multiply(op, whole, weight, scale),
        "transfer": transfer(rig, shard.nbytes * (rig.ranks - 1)),
    }
    return Problem(runs, expected)


def _scatter(rig: Rig, op: Any) -> Problem:
    left, right, scales = joined(op.inputs, 1), joined(op.weights, 0), op.epilogue[:2]
    (m, n), group = op.shape, op.settings.group
    new_result = functools.partial(left.new_empty, op.inner, n, dtype=DTYPE)

    def async_tp() -> object:
        """It cannot fuse a sum of matmuls, so it gets them already joined into one."""
        if not scales:
            return torch.ops.symm_mem.fused_matmul_reduce_scatter(left, right, "sum", 0, group)
        rest = ("sum", 0, 0, group, [m, n], None, None, DTYPE, op.fast_accumulation)
        return torch.ops.symm_mem.fused_scaled_matmul_reduce_scatter(left, right, *scales, *rest)

    runs: dict[str, Run] = {
        "tpbackend": as_compiled(op),
        "async-TP": async_tp,
        "no fusion": lambda: rig.reduce_scatter(new_result(), partial_product(op), spent=True),
        "matmul": lambda: _multiply(op, left, right, scales and scales[1]),
        "transfer": transfer(rig, op.inner * n * DTYPE.itemsize * (rig.ranks - 1)),
    }
    return Problem(runs, lambda: [rig.exact_sum(functools.reduce(torch.mul, scales, left.float() @ right.float()))])


def problem(rig: Rig, shape: Shape) -> Problem:
    rig.hold(FLOAT8 if shape.float8 and shape.kind == "gather" else DTYPE)
    return (_gather if shape.kind == "gather" else _scatter)(rig, operator_for(shape, rig.group))
