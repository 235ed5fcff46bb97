"""The forms of `all_gather_matmul` that contract over the gathered rows, against float64."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.ops.test_operators import TOLERANCE, _laid_out, _operand
from tests.support.programs import assert_equal, world
from tpbackend.ops import ALL_GATHER_MATMUL
from tpbackend.triton_kernels import contraction, tuning

FORMS = ("G.T @ W", "W @ G")
WHERE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# outer, inner, the gathered matrix's width, and the weights' widths
RAGGED = (2, 27, 37, (5, 70, 9))
SHAPES = [RAGGED, (1, 1, 1, (3,)), (1, 64, 8, (8, 16, 3, 8)), (1, 2, 1100, (2,))]
LARGE = [(1, 1024, 2048, (1536, 256, 256)), (2, 333, 1099, (2100, 131)), (3, 200, 4104, (2304,))]


def call(shard, weights, form):
    settings = ("triton", 100.0, dist.get_world_size(), world())
    return ALL_GATHER_MATMUL(shard, weights, [], shard.dtype, False, form, True, "", *settings)


def product(form, gathered, weight):
    gathered, weight = gathered.double(), weight.double()
    return weight @ gathered if form == "W @ G" else (gathered.T if form == "G.T @ W" else gathered) @ weight


def run_contraction(form, shape, dtype, layout="plain", by_engine=False, seed=0):
    """Returns how many products the kernel computed."""
    outer, inner, k, widths = shape
    rank, size = dist.get_rank(), dist.get_world_size()
    shards = [_operand(peer, seed, outer, inner, k, dtype=dtype) for peer in range(size)]
    whole = torch.cat(shards, 1).flatten(0, 1)
    shapes = [{"G @ W": (k, n), "G.T @ W": (len(whole), n), "W @ G": (n, len(whole))}[form] for n in widths]
    weights = [_laid_out(_operand(rank, 1 + i, *each, dtype=dtype), layout) for i, each in enumerate(shapes)]
    with (
        mock.patch.object(tuning, "uses_copy_engine", return_value=by_engine),
        mock.patch.object(contraction, "plan", side_effect=contraction.plan) as plan,
    ):
        *products, gathered = call(_laid_out(shards[rank], layout), weights, form)
    assert all(result.is_contiguous() for result in (*products, gathered))
    assert torch.equal(gathered, whole)
    assert_equal(products, [product(form, whole, weight).to(dtype) for weight in weights], TOLERANCE[dtype])
    return plan.call_count and len(plan.call_args.args[-1])


def _run_all(shapes, dtype, by_engine, layouts=("plain",)):
    cases = enumerate((form, shape, dtype, layout) for shape in shapes for layout in layouts for form in FORMS)
    return [run_contraction(*case, by_engine, seed) for seed, case in cases]


@pytest.mark.parametrize("by_engine", [False, True])
def test_ragged_and_unaligned_shapes(ranks, by_engine):
    assert ranks(3).run(_run_all, SHAPES, torch.float32, by_engine) == [[3, 3, 1, 1, 3, 3, 1, 1]] * 3
