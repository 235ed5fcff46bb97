"""The two all-to-all operators, on small whole numbers, whose results are exact."""

import pytest
import torch
import torch.distributed as dist

from tests.support.groups import plain_calls
from tests.support.operators import settings
from tests.support.ranks import device
from tpbackend import ops

# by_columns, outer, inner, width, the weight's other size, and its groups
SMALL = [(True, 37, 1, 32, 40, 0), (True, 5, 2, 8, 72, 0), (False, 1, 21, 136, 24, 0), (False, 2, 13, 40, 70, 2)]
ODD = [(True, 1, 1, 8, 1, 0), (True, 6, 1, 16, 8, 2), (False, 3, 1, 8, 3, 3), (False, 1, 4, 8, 5, 2)]
LARGE = [
    (True, 1181, 1, 640, 2560, 0),
    (True, 300, 3, 200, 1000, 0),
    (False, 1, 700, 4096, 1024, 0),
    (False, 4, 100, 2056, 1544, 4),
]
WAYS = [
    ("triton", "overlapped"),
    ("triton", "serial"),
    ("triton", "low latency"),
    ("aten", "serial"),
    ("aten", "plain"),
]


def numbers(seed, *shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed)).to(device(), dtype)


def _weight(seed, k, n, groups, dtype):
    stack = (groups,) * bool(groups)
    return numbers(seed, *stack, n, k, dtype=dtype).mT if seed % 2 else numbers(seed, *stack, k, n, dtype=dtype)


def _product(matrix, weight, bias):
    rows = matrix.double().unflatten(0, (len(weight), -1)) if weight.dim() == 3 else matrix.double()
    return (rows @ weight.double() + bias).view(len(matrix), -1).to(matrix.dtype)


def _check(shape, how, dtype, seed):
    (by_columns, outer, inner, width, other, groups), rank, size = shape, dist.get_rank(), dist.get_world_size()
    m, n = (outer, inner * size * width) if by_columns else (outer * size * inner, width)
    stack, axis = (groups,) * bool(groups), 1 + by_columns

    sent = [numbers(seed + peer, size, outer, inner, width, dtype=dtype) for peer in range(size)]
    weights = [_weight(seed + rank + 2 * at, n, other + at, groups, dtype) for at in range(2)]
    biases = [numbers(at, *stack, 1, other + at, dtype=dtype) for at in range(2)]
    epilogue = [each for bias in biases for each in (None, None, bias)]
    *products, matrix = ops.call(ops.AllToAllMatmul(how, sent[rank], weights, dtype, by_columns, epilogue, keep=True))
    assert torch.equal(matrix, torch.stack([each[rank] for each in sent], axis).view(m, n))
    for product, weight, bias in zip(products, weights, biases, strict=True):
        torch.testing.assert_close(product, _product(matrix, weight, bias), rtol=0, atol=0)

    lefts = [numbers(seed + peer, m, other, dtype=dtype) for peer in range(size)]
    weights, bias = [_weight(seed + peer, other, n, groups, dtype) for peer in range(size)], numbers(0, *stack, 1, n)
    sizes = {"outer": outer, "inner": inner, "by_columns": by_columns}
    op = ops.MatmulAllToAll(
        how, [lefts[rank]], [weights[rank]], dtype, [None, None, bias.to(dtype)], keep=True, **sizes
    )
    (received, kept), wholes = ops.call(op), [_product(*term, bias) for term in zip(lefts, weights, strict=True)]
    dealt = (outer, inner, size, width) if by_columns else (outer, size, inner, width)
    assert torch.equal(kept, wholes[rank])
    assert torch.equal(received, torch.stack([each.view(dealt).select(axis, rank) for each in wholes]))


def _check_all(shapes, kernels, path, dtype=torch.bfloat16, repeats=1):
    how = settings(kernels, path=path)
    return plain_calls(lambda: [_check(shape, how, dtype, seed) for seed, shape in enumerate(shapes * repeats)])


@pytest.mark.parametrize(("kernels", "path"), [pytest.param(*WAYS[0], marks=pytest.mark.versions), *WAYS[1:]])
def test_rows_and_columns_reach_their_ranks(ranks, kernels, path):
    assert ranks(3).run(_check_all, SMALL, kernels, path) == [2 * len(SMALL) * (path == "plain")] * 3


def test_single_rows_and_groups_that_cut_across_chunks(ranks):
    assert ranks(2).run(_check_all, ODD, *WAYS[0], torch.float32) == [0, 0]


def test_chunks_whose_rows_are_not_whole_vectors_take_the_plain_collective(ranks):
    assert ranks(2).run(_check_all, [(True, 3, 1, 5, 4, 0), (False, 1, 2, 3, 4, 0)], *WAYS[0]) == [4, 4]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("path", "dtype"), [("overlapped", torch.bfloat16), ("serial", torch.float32), ("low latency", torch.float32)]
)
def test_gpus_exchange_large_and_ragged_chunks(ranks, path, dtype):
    """In bfloat16, cuBLAS is not exact: it may round a product before it adds the bias."""
    assert ranks(3, "cuda").run(_check_all, LARGE + SMALL, "triton", path, dtype, 3) == [0] * 3
