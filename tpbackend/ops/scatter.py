"""`matmul_reduce_scatter`: reduce `sum(input @ weight)` over the ranks, and keep this rank's rows.

Each input is `[outer, ranks * inner, k]`, with a `k` of its own, and the result is `[outer, inner, n]`.
"""

import torch

from ..compat import distributed
from ..runtime.faults import sign
from ..runtime.groups import workspace_for
from ..runtime.host import HostWorkspace
from ..runtime.workspace import KernelWorkspace
from ..triton_kernels.launch import chip_of
from ..triton_kernels.scatter import Problem, Terms, matmul_reduce_scatter
from .library import COMMON_ARGUMENTS, Algorithm, choose, define


def _multiply(terms: Terms, out: torch.Tensor) -> None:
    matrix = out.view(-1, out.shape[-1])
    torch.mm(*terms[0], out=matrix)
    for term in terms[1:]:
        matrix.addmm_(*term)


def reference(terms: Terms, problem: Problem, group: str) -> torch.Tensor:
    partial = terms[0][0].new_empty(problem.shape)
    _multiply(terms, partial)
    if problem.ranks == 1:
        return partial
    return distributed.reduce_scatter(
        partial.transpose(0, 1), "avg" if problem.average else "sum", problem.ranks, group
    )


def _on_host(terms: Terms, problem: Problem, group: str, call: str, timeout_s: float) -> torch.Tensor | None:
    size = problem.m * problem.n * problem.dtype.itemsize
    workspace = workspace_for(HostWorkspace, group, terms[0][0].device, size, 0, call, timeout_s)
    if workspace is None:
        return None
    with workspace.call(sign(call), timeout_s) as turn:
        slots = turn.slots(problem.shape, problem.dtype)
        _multiply(terms, slots[workspace.rank])
        turn.exchange()
        first, second, *rest = (slot[:, workspace.rank] for slot in slots)
        total = first.float() + second
        for part in rest:
            total += part
    return (total.div_(problem.ranks) if problem.average else total).to(problem.dtype)


def _in_triton(terms: Terms, problem: Problem, group: str, call: str, timeout_s: float) -> torch.Tensor | None:
    like = terms[0][0]
    chip = chip_of(like.device)
    widest = problem.slices()[0]
    tile = widest.tile(chip)
    # Flags count tiles, and the transport follows the chip, so a rank with another kind of GPU is in another call.
    call += f", in tiles of {tile.m} x {tile.n} for sm_{chip.capability}"
    workspace = workspace_for(KernelWorkspace, group, like.device, *widest.requirements(tile), call, timeout_s)
    if workspace is None:
        return None
    # An uneven split can leave this rank nothing to contract, but its peers still wait for its tiles.
    terms = [term for term in terms if term[0].numel()] or [
        (like.new_zeros(problem.m, 1), like.new_zeros(1, problem.n))
    ]
    return workspace.run(matmul_reduce_scatter, sign(call), timeout_s, tile, problem, terms)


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
    problem = Problem(outer, ranks, inner, n, like.dtype, average=reduction == "avg")
    call = f"matmul_reduce_scatter ({reduction}) to {[outer, inner, n]} {like.dtype} in group {group!r}"
    result = None
    match choose(kernels, like.device, ranks):
        case Algorithm.TRITON:
            result = _in_triton(terms, problem, group, call, timeout_s)
        case Algorithm.HOST:
            result = _on_host(terms, problem, group, call, timeout_s)
    return (reference(terms, problem, group) if result is None else result).view(outer, inner, n)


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
