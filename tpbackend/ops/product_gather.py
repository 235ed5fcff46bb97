"""`matmul_all_gather`: gather the partial products of all ranks, as for logits.

Each input is `[m, k]`, with a `k` of its own. The result is `[m, ranks * n]` if `side_by_side`, else `[ranks * m, n]`.
"""

import torch

from ..compat import distributed
from ..triton_kernels.collect import Problem
from .all_reduce import collect_in_triton
from .layouts import Layout, layout_text, permuted, restored
from .library import COMMON_ARGUMENTS, Algorithm, Optionals, choose, define, epilogue_of, place
from .partial import PRODUCT_ARGUMENTS, Partial


def _run(
    inputs: list[torch.Tensor],
    weights: list[torch.Tensor],
    epilogue: Optionals,
    dtype: torch.dtype,
    fast_accumulation: bool,
    keep: bool,
    side_by_side: bool,
    kernels: str,
    timeout_s: float,
    ranks: int,
    group: str,
    *,
    twins: int = 0,
    layout: Layout = (),
) -> list[torch.Tensor]:
    partial = Partial(list(zip(inputs, weights, strict=True)), epilogue_of(epilogue, dtype, fast_accumulation), keep)
    m, n = partial.shape

    def collective(product: torch.Tensor) -> torch.Tensor:
        if ranks == 1 or m * n == 0:
            return torch.cat([product] * ranks, int(side_by_side))
        stacked = restored(distributed.all_gather(permuted(product, layout), ranks, group), layout)
        return torch.cat(stacked.chunk(ranks), 1) if side_by_side else stacked

    call = f"matmul_all_gather of {[m, n]} {dtype}{layout_text(layout)} {place(group, twins)}"
    results = None
    match m * n and choose(kernels, partial.device, ranks):
        case Algorithm.TRITON:
            problem = Problem(ranks, m, n, dtype, reduction=None)
            results = collect_in_triton(partial, problem, group, call, timeout_s, side_by_side=side_by_side)
        case Algorithm.HOST:
            results = partial.on_host(
                lambda products, _: torch.cat(products, int(side_by_side)), group, call, timeout_s
            )
    return results or partial.plainly(collective)


def _fake(
    inputs: list[torch.Tensor],
    weights: list[torch.Tensor],
    epilogue: Optionals,
    dtype: torch.dtype,
    fast_accumulation: bool,
    keep: bool,
    side_by_side: bool,
    kernels: str,
    timeout_s: float,
    ranks: int,
    group: str,
    **labels: object,
) -> list[torch.Tensor]:
    m, n = inputs[0].shape[0], weights[0].shape[1]
    shapes = [(m, ranks * n) if side_by_side else (ranks * m, n), (m, n)]
    return [inputs[0].new_empty(shape, dtype=dtype) for shape in shapes[: 1 + keep]]


MATMUL_ALL_GATHER = define(
    f"matmul_all_gather({PRODUCT_ARGUMENTS}, bool side_by_side, {COMMON_ARGUMENTS}) -> Tensor[]", _run, _fake
)
