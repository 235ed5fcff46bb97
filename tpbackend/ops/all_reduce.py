"""`matmul_all_reduce`: reduce the partial products over the ranks. Every rank gets the same bits.

Each input is `[m, k]`, with a `k` of its own, and the result is `[m, n]`.
"""

import torch

from ..compat.distributed import c10d, resolve_group
from ..runtime.device import KernelWorkspace
from ..runtime.faults import sign
from ..runtime.groups import workspace_for
from ..triton_kernels.collect import Problem, matmul_collect
from ..triton_kernels.launch import chip_of
from ..triton_kernels.scatter import matmul_tile
from .layouts import Layout, layout_text, permuted, restored
from .library import COMMON_ARGUMENTS, Algorithm, Optionals, choose, define, epilogue_of, place, reduction_text
from .merged import confirm
from .partial import PRODUCT_ARGUMENTS, Partial, reduced


def collect_in_triton(
    partial: Partial, problem: Problem, group: str, call: str, timeout_s: float, *, side_by_side: bool = False
) -> list[torch.Tensor] | None:
    """Reduce or gather the partial products, or return None if the group has no workspace."""
    chip, terms = chip_of(partial.device), partial.nonempty_terms()
    tile = matmul_tile(chip, terms[0][0].dtype, partial.epilogue, problem.slice_rows(), problem.n)
    # Flags count tiles, and the transport follows the chip, so a rank with another kind of GPU is in another call.
    call += f", in tiles of {tile.m} x {tile.n} for sm_{chip.capability}"
    workspace = workspace_for(KernelWorkspace, group, partial.device, problem.requirements(tile), call, timeout_s)
    if workspace is None:
        return None
    operands = (tile, problem, terms, partial.epilogue, partial.keep, side_by_side)
    return workspace.run(matmul_collect, sign(call), timeout_s, *operands)


def _run(
    inputs: list[torch.Tensor],
    weights: list[torch.Tensor],
    epilogue: Optionals,
    dtype: torch.dtype,
    fast_accumulation: bool,
    keep: bool,
    reduction: str,
    kernels: str,
    timeout_s: float,
    ranks: int,
    group: str,
    *,
    twins: int = 0,
    layout: Layout = (),
    merged: int = 1,
) -> list[torch.Tensor]:
    partial = Partial(list(zip(inputs, weights, strict=True)), epilogue_of(epilogue, dtype, fast_accumulation), keep)
    m, n = partial.shape
    # An all-reduce does not state its group's size, so Inductor's cache may have this call from a group of another.
    ranks = resolve_group(group).size()

    def collective(product: torch.Tensor) -> torch.Tensor:
        total = product.clone() if keep else product
        if ranks == 1 or m * n == 0:
            return total
        if merged > 1:
            confirm(call, product.device, kernels, timeout_s, group)
        return restored(c10d.wait_tensor(c10d.all_reduce_(permuted(total, layout), reduction, group)), layout)

    how = reduction_text(reduction, merged)
    call = f"matmul_all_reduce ({how}) of {[m, n]} {dtype}{layout_text(layout)} {place(group, twins)}"
    results = None
    match m * n and choose(kernels, partial.device, ranks):
        case Algorithm.TRITON:
            results = collect_in_triton(partial, Problem(ranks, m, n, dtype, reduction), group, call, timeout_s)
        case Algorithm.HOST:
            results = partial.on_host(lambda products, _: reduced(products, reduction), group, call, timeout_s)
    return results or partial.plainly(collective)


def _fake(
    inputs: list[torch.Tensor],
    weights: list[torch.Tensor],
    epilogue: Optionals,
    dtype: torch.dtype,
    fast_accumulation: bool,
    keep: bool,
    *settings: object,
    **labels: object,
) -> list[torch.Tensor]:
    return [inputs[0].new_empty(inputs[0].shape[0], weights[0].shape[1], dtype=dtype) for _ in range(1 + keep)]


MATMUL_ALL_REDUCE = define(
    f"matmul_all_reduce({PRODUCT_ARGUMENTS}, str reduction, {COMMON_ARGUMENTS}, int merged=1) -> Tensor[]", _run, _fake
)
