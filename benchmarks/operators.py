"""One fused operator beside its rivals."""

from dataclasses import dataclass

import torch

from tpbackend.ops import ALL_GATHER_MATMUL, MATMUL_REDUCE_SCATTER

from .rigs import DTYPE, Rig
from .shapes import Shape
from .timing import Run

_SETTINGS = ("auto", 60.0)  # kernels, timeout_s


@dataclass(frozen=True)
class Problem:
    runs: dict[str, Run]  # tpbackend, async-TP, no fusion, and the floor's two parts: matmul and transfer
    expected: Run  # tpbackend's results, in float32

    def check(self) -> None:
        self.runs["tpbackend"]()  # makes the workspace
        for expected, actual in zip(self.expected(), self.runs["tpbackend"](), strict=True):
            # Row by row, so that one misplaced tile cannot hide in the norm of the whole.
            error = (actual.float().view_as(expected) - expected).norm(dim=1) / expected.norm(dim=1)
            if not error.max() < 6e-3:
                raise AssertionError(f"row {error.argmax()} has a relative error of {error.max():.3g}")


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=DTYPE, device="cuda")


def _weight(k: int, n: int, shape: Shape) -> torch.Tensor:
    # Scaled so that a product is as large as the peers' random numbers, and an error in either shows.
    return (_random(k, n) if shape.backward else _random(n, k).T) * k**-0.5


def _joined(weights: list[torch.Tensor], dim: int, shape: Shape) -> torch.Tensor:
    return torch.cat(weights, dim) if shape.backward else torch.cat([weight.T for weight in weights], 1 - dim).T


def _transfer(rig: Rig, shard_elements: int) -> Run:
    target = torch.empty(shard_elements * (rig.ranks - 1) * DTYPE.itemsize, dtype=torch.uint8, device="cuda")
    return lambda: rig.receive(target)


def _gather(rig: Rig, shape: Shape) -> Problem:
    (k,), group = shape.depths, rig.group.group_name
    shard, weights = _random(shape.tokens // rig.ranks, k), [_weight(k, n, shape) for n in shape.widths]
    whole, joined, shard_3d = _random(shape.tokens, k), _joined(weights, 1, shape), shard[None]

    def gathered() -> torch.Tensor:
        out = shard.new_empty(shape.tokens, k)
        rig.all_gather(out, shard)
        return out

    def unfused(dtype: torch.dtype = DTYPE) -> list[torch.Tensor]:
        rows = gathered().to(dtype)
        return [*(rows @ weight.to(dtype) for weight in weights), rows]

    runs: dict[str, Run] = {
        "tpbackend": lambda: ALL_GATHER_MATMUL(
            shard_3d, weights, [], DTYPE, False, "G @ W", True, "", *_SETTINGS, rig.ranks, group
        ),
        "async-TP": lambda: torch.ops.symm_mem.fused_all_gather_matmul(shard, weights, 0, group),
        "no fusion": unfused,
        "matmul": lambda: whole @ joined,
        "transfer": _transfer(rig, shard.numel()),
    }
    return Problem(runs, lambda: unfused(torch.float32))


def _scatter(rig: Rig, shape: Shape) -> Problem:
    (n,), group, rows = shape.widths, rig.group.group_name, shape.tokens // rig.ranks
    inputs, weights = [_random(shape.tokens, k) for k in shape.depths], [_weight(k, n, shape) for k in shape.depths]
    left, right, inputs_3d = torch.cat(inputs, 1), _joined(weights, 0, shape), [a[None] for a in inputs]

    def unfused() -> torch.Tensor:
        partial = inputs[0] @ weights[0]
        for a, b in zip(inputs[1:], weights[1:], strict=True):
            partial.addmm_(a, b)
        out = partial.new_empty(rows, n)
        rig.reduce_scatter(out, partial)
        return out

    runs: dict[str, Run] = {
        "tpbackend": lambda: MATMUL_REDUCE_SCATTER(
            inputs_3d, weights, [], DTYPE, False, False, rows, "sum", *_SETTINGS, rig.ranks, group
        ),
        # async-TP cannot fuse a sum of matmuls, so it gets them already joined into one.
        "async-TP": lambda: torch.ops.symm_mem.fused_matmul_reduce_scatter(left, right, "sum", 0, group),
        "no fusion": unfused,
        "matmul": lambda: left @ right,
        "transfer": _transfer(rig, rows * n),
    }
    return Problem(runs, lambda: [rig.exact_sum(left.float() @ right.float())])


def problem(rig: Rig, shape: Shape) -> Problem:
    return _gather(rig, shape) if shape.kind == "gather" else _scatter(rig, shape)


def peer_bytes(shapes: list[Shape]) -> int:
    """Enough for the largest workspace, which is rounded up, and for the floor's copy."""
    largest = max(shape.tokens * (shape.depths if shape.kind == "gather" else shape.widths)[0] for shape in shapes)
    return largest * DTYPE.itemsize * 5 // 4 + (8 << 20)
