"""`matmul_reduce_scatter`: reduce `sum(input @ weight)` over the ranks, and keep this rank's rows.

Each input is `[outer, ranks * inner, k]`, with a `k` of its own, and the result is `[outer, inner, n]`.
"""

import torch

from ..compat import distributed
from ..runtime.faults import sign
from ..runtime.groups import workspace_for
from ..runtime.host import HostWorkspace
from ..runtime.workspace import KernelWorkspace
from ..triton_kernels import scatter
from .library import COMMON_ARGUMENTS, Algorithm, choose, define

Terms = list[tuple[torch.Tensor, torch.Tensor]]
Shape = tuple[int, int, int, int]  # outer, ranks, inner, n


def _multiply(terms: Terms, out: torch.Tensor) -> None:
    matrix = out.view(-1, out.shape[-1])
    torch.mm(*terms[0], out=matrix)
    for term in terms[1:]:
        matrix.addmm_(*term)


def reference(terms: Terms, shape: Shape, reduction: str, group: str) -> torch.Tensor:
    partial = terms[0][0].new_empty(shape)
    _multiply(terms, partial)
    return partial if shape[1] == 1 else distributed.reduce_scatter(partial.transpose(0, 1), reduction, shape[1], group)


def _on_host(terms: Terms, shape: Shape, average: bool, group: str, call: str, timeout_s: float) -> torch.Tensor | None:
    like = terms[0][0]
    workspace = workspace_for(
        HostWorkspace, group, like.device, len(like) * shape[3] * like.itemsize, 0, call, timeout_s
    )
    if workspace is None:
        return None
    with workspace.call(sign(call), timeout_s) as turn:
        slots = turn.slots(shape, like.dtype)
        _multiply(terms, slots[workspace.rank])
        turn.exchange()
        first, second, *rest = (slot[:, workspace.rank] for slot in slots)
        total = first.float() + second
        for part in rest:
            total += part
    return (total.div_(shape[1]) if average else total).to(like.dtype)


def _in_triton(
    terms: Terms, shape: Shape, average: bool, group: str, call: str, timeout_s: float
) -> torch.Tensor | None:
    like, n = terms[0][0], shape[3]
    m = like.shape[0]
    tile = scatter.tile_for(like, m, n)
    call += f", in tiles of {tile.m} x {tile.n}"
    needs = scatter.requirements(tile, m, n, like.dtype)
    workspace = workspace_for(KernelWorkspace, group, like.device, *needs, call, timeout_s)
    if workspace is None:
        return None
    # An uneven split can leave this rank nothing to contract, but its peers still wait for its tiles.
    terms = [term for term in terms if term[0].numel()] or [(like.new_zeros(m, 1), like.new_zeros(1, n))]
    with workspace.call(sign(call), timeout_s) as turn:
        return scatter.matmul_reduce_scatter(turn, tile, shape[0], *zip(*terms, strict=True), average=average)


def _run(
    inputs: list[torch.Tensor],
    weights: list[torch.Tensor],
    reduction: str,
    kernels: str,
    timeout_s: float,
    ranks: int,
    group: str,
) -> torch.Tensor:
    like = inputs[0]
    outer, inner, n = like.shape[0], like.shape[1] // ranks, weights[0].shape[1]
    if outer * inner * n == 0:
        return like.new_empty(outer, inner, n)
    terms = [(a.flatten(0, 1), b) for a, b in zip(inputs, weights, strict=True)]
    shape = (outer, ranks, inner, n)
    call = f"matmul_reduce_scatter ({reduction}) to {[outer, inner, n]} {like.dtype} in group {group!r}"
    result = None
    match choose(kernels, like.device, ranks):
        case Algorithm.TRITON:
            result = _in_triton(terms, shape, reduction == "avg", group, call, timeout_s)
        case Algorithm.HOST:
            result = _on_host(terms, shape, reduction == "avg", group, call, timeout_s)
    return (reference(terms, shape, reduction, group) if result is None else result).view(outer, inner, n)


def _fake(
    inputs: list[torch.Tensor],
    weights: list[torch.Tensor],
    reduction: str,
    kernels: str,
    timeout_s: float,
    ranks: int,
    group: str,
) -> torch.Tensor:
    outer, rows, _k = inputs[0].shape
    return inputs[0].new_empty(outer, rows // ranks, weights[0].shape[1])


MATMUL_REDUCE_SCATTER = define(
    f"matmul_reduce_scatter(Tensor[] inputs, Tensor[] weights, str reduction, {COMMON_ARGUMENTS}) -> Tensor",
    _run,
    _fake,
)
