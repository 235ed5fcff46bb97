"""`matmul_all_reduce` and `matmul_all_gather` on real ranks, against float64 products of every rank's operands."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.ops.test_operators import TOLERANCE, _laid_out, _operand
from tests.support.programs import assert_equal, world
from tpbackend.ops import MATMUL_ALL_GATHER, MATMUL_ALL_REDUCE
from tpbackend.triton_kernels import collect, launch, steps, tuning

# A way is a reduction or a layout of the gathered products, and a transport.
REDUCTIONS = [("sum", "one shot"), ("avg", "two shots"), ("avg", "engine")]
GATHERS = [(layout, transport) for layout in ("stacked", "side by side") for transport in ("kernel", "engine")]
WAYS = REDUCTIONS + GATHERS
WHERE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# m, n, and the depth of each term
DECODING, RAGGED = (1, 72, (40,)), (37, 69, (5, 70))
SHAPES = [DECODING, RAGGED, (64, 64, (64,)), (2, 1, (1,)), (7, 8, (8, 16, 0, 3, 2))]
LARGE = [(1, 4096, (512,)), (2048, 1024, (256, 128)), (1333, 2099, (131,)), (640, 520, (4104,))]


@contextlib.contextmanager
def by(transport):
    """Use this transport at every size, and count the kernels that run."""
    kernels = Counter()

    def counted(planned, *arguments):
        kernels.update(step.kernel.__name__ for step in planned if isinstance(step, launch.Launch))
        steps.run(planned, *arguments)

    with (
        mock.patch.object(collect, "run", counted),
        mock.patch.object(collect, "takes_two_shots", return_value=transport == "two shots"),
        mock.patch.object(tuning, "uses_copy_engine", return_value=transport == "engine"),
    ):
        yield kernels


def call(how, inputs, weights, epilogue=(), dtype=None, keep=False, fast=False, timeout_s=100.0, group=None):
    product = (inputs, weights, list(epilogue), dtype or inputs[0].dtype, fast, keep)
    settings = ("triton", timeout_s, dist.get_world_size(group), group.group_name if group else world())
    if how in ("sum", "avg"):
        return MATMUL_ALL_REDUCE(*product, how, *settings)
    return MATMUL_ALL_GATHER(*product, how == "side by side", *settings)


def combined(how, products):
    if how in ("sum", "avg"):
        return sum(products) / (len(products) if how == "avg" else 1)
    return torch.cat(products, int(how == "side by side"))


def run_collect(way, shape, dtype, layout="plain", seed=0, keep=False, group=None):
    (how, transport), (m, n, depths) = way, shape

    def terms(peer):
        lengths = [k and k + 8 * (peer % 2) for k in depths]  # ranks need not contract over the same length
        inputs = [_operand(peer, seed + i, m, k, dtype=dtype) for i, k in enumerate(lengths)]
        return inputs, [_operand(peer, 50 + i, k, n, dtype=dtype) for i, k in enumerate(lengths)]

    rank, size = dist.get_rank(group), dist.get_world_size(group)
    inputs, weights = ([_laid_out(operand, layout) for operand in side] for side in terms(rank))
    with by(transport) as kernels:
        results = call(how, inputs, weights, keep=keep, group=group)
    assert kernels["leave" if transport == "engine" and (m >= size or how not in ("sum", "avg")) else "collect_tiles"]
    products = [sum(a.double() @ b.double() for a, b in zip(*terms(peer), strict=True)) for peer in range(size)]
    expected = [combined(how, products), products[rank]][: 1 + keep]
    assert all(result.is_contiguous() for result in results)
    assert_equal(results, [each.to(dtype) for each in expected], TOLERANCE[dtype])
    return results[0]


def _run_all(ways, shapes, dtype, layout="plain", keep=False):
    """The bits of each result."""
    cases = enumerate((way, shape) for shape in shapes for way in ways)
    results = [run_collect(way, shape, dtype, layout, seed, keep) for seed, (way, shape) in cases]
    return [hash(tuple(result.flatten().view(torch.uint8).tolist())) for result in results]


def assert_same_everywhere(results):
    assert results[0]
    assert all(each == results[0] for each in results)


@pytest.mark.parametrize("size", range(2, 9))
def test_any_group_size(ranks, size):
    assert_same_everywhere(ranks(size).run(_run_all, [*REDUCTIONS, GATHERS[size % 4]], [(29, 9, (5,))], torch.bfloat16))


@pytest.mark.parametrize("way", WAYS, ids=", ".join)
def test_ragged_and_unaligned_shapes(ranks, way):
    assert_same_everywhere(ranks(3).run(_run_all, [way], SHAPES, torch.float32))
