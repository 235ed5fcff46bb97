"""Fused calls on small whole numbers, whose results are exact, and which a GPU checks with no synchronisation."""

import functools

import torch
import torch.distributed as dist

from tests.support.operators import gather_matmul, matmul_reduce, matmul_scatter, settings
from tests.support.ranks import device
from tpbackend import ops

OPERATORS = ("all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce", "matmul_all_gather")
DEPTH = 16


@functools.cache
def _numbers():
    return torch.randint(-2, 3, (8, 8192, DEPTH), generator=torch.Generator().manual_seed(0)).to(device()).bfloat16()


def operands(seed, rows, columns, ranks):
    """Every rank's left operand, and the weight that they share."""
    start = seed * 7 % 1000
    return _numbers()[:ranks, start : start + rows * ranks], _numbers()[7, start : start + columns].T


def run(operator, lefts, weight, kernels="auto", group=None, timeout_s=100.0, path="overlapped"):
    left, how = lefts[dist.get_rank(group)], settings(kernels, timeout_s, group, path=str(path))
    match operator:
        case "all_gather_matmul":
            return gather_matmul(left[None], [weight], False, how)[0]
        case "matmul_reduce_scatter":
            return matmul_scatter([left[None]], [weight], "sum", how)[0]
        case "matmul_all_reduce":
            return matmul_reduce(left, weight, "sum", how)
    return ops.call(ops.MatmulAllGather(how, [left], [weight], left.dtype))[0]


def expected(operator, lefts, weight, group=None):
    products = lefts.float() @ weight.float()
    if operator == "matmul_reduce_scatter":
        return products.sum(0).chunk(len(lefts))[dist.get_rank(group)]
    return products.sum(0) if operator == "matmul_all_reduce" else products.flatten(0, 1)


def errors(operator, seed=0, rows=4, columns=8, kernels="auto", group=None, timeout_s=100.0, path="overlapped"):
    """How many elements of one call's result are wrong, as a tensor."""
    given = operands(seed, rows, columns, dist.get_world_size(group))
    return (run(operator, *given, kernels, group, timeout_s, path) != expected(operator, *given, group)).sum()
