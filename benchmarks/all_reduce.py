"""`matmul_all_reduce` beside cuBLAS followed by the same transfers. async-TP has no such operator."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from tpbackend.triton_kernels.fused import replicate
from tpbackend.triton_kernels.launch import chip_of, tuning

from .operators import Problem, as_compiled, joined, operator_for, partial_product, transfer
from .rigs import DTYPE, Loopback, Rig
from .shapes import Shape
from .timing import Run


def _slices(rig: Rig, sizes: replicate.Problem) -> Iterator[tuple[slice, str]]:
    """The operator's slices of rows, and how it moves each."""
    engine_bytes = tuning.engine_bytes(chip_of(torch.device("cuda", 0)), rig.fast_link)
    for start, stop, by_engine in replicate.slices(engine_bytes, sizes):
        two_shots = replicate.takes_two_shots(rig.fast_link, sizes._replace(m=stop - start))
        yield slice(start, stop), "engine" if by_engine else "two shots" if two_shots else "one shot"


def _all_reduce(rig: Rig, product: torch.Tensor, one_shot: bool) -> torch.Tensor:
    if not isinstance(rig, Loopback):
        dist.all_reduce(product)
        return product
    if one_shot:
        return rig.gathered(product).sum(0)
    share = product.new_empty(product.numel() // rig.ranks // 8 * 8)
    rig.reduce_scatter(share, product.flatten()[: rig.ranks * len(share)], spent=True)
    return rig.gathered(share)


def _expected(rig: Loopback, sizes: replicate.Problem, product: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """What the operator owes when no peer sums its share: in place of those sums it fetches what their slots hold."""
    slot = rig.slots[0].view(DTYPE)[: sizes.slice_rows() * sizes.n].normal_().clone()  # as if the peers had pushed
    for rows, way in _slices(rig, sizes):
        own = product[rows]
        if way == "engine":  # the other rows go out to their owners and come back
            pushed = slot[: own.numel()].view(rig.ranks, -1, sizes.n)
            own[: pushed.shape[1]] += pushed[1:].float().sum(0)
            pushed[0] = own[: pushed.shape[1]]
            continue
        peers = rig.in_slots(own.to(DTYPE))[1:]
        own += peers.sum(0, dtype=torch.float32)
        if way == "two shots":
            # A 16-byte vector is either a sum, or a copy of one peer's. This rank must have summed about its share.
            fetched = (peers == actual[rows]).unflatten(2, (-1, 8)).all(3).any(0).repeat_interleave(8, 1)
            if not 0.8 < (summed := 1 - fetched.float().mean().item()) * rig.ranks < 1.2:
                raise AssertionError(f"one of {rig.ranks} ranks summed {summed:.0%} of the product")
            own[fetched] = actual[rows][fetched].float()
    return product


def problem(rig: Rig, shape: Shape) -> Problem:
    rig.hold(DTYPE)
    op, (n,), m, ranks = operator_for(shape, rig.group), shape.widths, shape.tokens, rig.ranks
    left, right, sizes = joined(op.inputs, 1), joined(op.weights, 0), replicate.Problem(ranks, m, n, DTYPE, "sum")
    one_shot, fused = next(_slices(rig, sizes))[1] == "one shot", as_compiled(op)

    def expected() -> list[torch.Tensor]:
        product = left.float() @ right.float()
        if isinstance(rig, Loopback):
            return [_expected(rig, sizes, product, *fused())]
        return [_all_reduce(rig, product, one_shot=False)]

    runs: dict[str, Run] = {
        "tpbackend": fused,
        "no fusion": lambda: _all_reduce(rig, partial_product(op), one_shot),
        "matmul": lambda: left @ right,
        "transfer": transfer(rig, m * n * DTYPE.itemsize * (ranks - 1) * (ranks if one_shot else 2) // ranks),
    }
    return Problem(runs, expected)
