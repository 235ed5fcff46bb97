"""The forms of `all_gather_matmul` that contract over the gathered rows, against float64."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.ops.test_operators import TOLERANCE, _laid_out, _operand
from tests.support.operators import BULK, ENGINE, settings, without_replays
from tests.support.programs import assert_equal, calls_of, randn
from tests.support.ranks import device
from tpbackend import ops
from tpbackend.triton_kernels import launch
from tpbackend.triton_kernels.fused import gather
from tpbackend.triton_kernels.launch import steps, tuning

FORMS = ("G.T @ W", "W @ G")
WHERE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# outer, inner, the gathered matrix's width, and the weights' widths
RAGGED, SMALL = (2, 27, 37, (5, 70, 9)), (1, 5, 9, (3,))
SHAPES = [RAGGED, (1, 1, 1, (3,)), (1, 4, 8, (8, 16, 3, 8))]
LARGE = [(1, 1024, 2048, (1536, 256, 256)), (2, 333, 1099, (2100, 131)), (3, 200, 4104, (2304,))]


def call(shard, weights, form, transport=BULK):
    return ops.call(ops.AllGatherMatmul(settings(transport), shard, weights, shard.dtype, form=form, keep=True))


def product(form, gathered, weight):
    gathered, weight = gathered.double(), weight.double()
    return weight @ gathered if form == "W @ G" else (gathered.T if form == "G.T @ W" else gathered) @ weight


def run_contraction(form, shape, dtype, layout="plain", transport=BULK, seed=0):
    """Returns how many products the kernel computed."""
    outer, inner, k, widths = shape
    rank, size = dist.get_rank(), dist.get_world_size()
    shards = [_operand(peer, seed, outer, inner, k, dtype=dtype) for peer in range(size)]
    whole = torch.cat(shards, 1).flatten(0, 1)
    shapes = [{"G @ W": (k, n), "G.T @ W": (len(whole), n), "W @ G": (n, len(whole))}[form] for n in widths]
    weights = [_laid_out(_operand(rank, 1 + i, *each, dtype=dtype), layout) for i, each in enumerate(shapes)]
    with without_replays(), mock.patch.object(gather, "plan", side_effect=gather.plan) as plan:
        *products, gathered = call(_laid_out(shards[rank], layout), weights, form, transport)
    assert all(result.is_contiguous() for result in (*products, gathered))
    assert torch.equal(gathered, whole)
    assert_equal(products, [product(form, whole, weight).to(dtype) for weight in weights], TOLERANCE[dtype])
    matmul = plan.call_count and plan.call_args.args[-1]
    return len(matmul.results) if matmul and matmul.contracts_rows else 0


def _run_all(shapes, dtype, transport, layouts=("plain",)):
    cases = enumerate((form, shape, dtype, layout) for shape in shapes for layout in layouts for form in FORMS)
    return [run_contraction(*case, transport, seed) for seed, case in cases]


@pytest.mark.parametrize("transport", [pytest.param(BULK, marks=pytest.mark.versions), ENGINE])
def test_ragged_and_unaligned_shapes(ranks, transport):
    assert ranks(3).run(_run_all, SHAPES, torch.float32, transport) == [[3, 3, 1, 1, 3, 3]] * 3


@pytest.mark.parametrize(("dtype", "layout"), [(torch.bfloat16, "transposed"), (torch.float16, "offset")])
def test_other_dtypes_and_layouts(ranks, dtype, layout):
    assert ranks(2).run(_run_all, [(1, 8, 130, (8, 3))], dtype, BULK, [layout]) == [[2, 2]] * 2


def _programs_of_the_matmul(form, transport):
    with mock.patch.object(steps, "run", side_effect=steps.run) as run:
        run_contraction(form, (1, 64, 130, (70,)), torch.float32, transport=transport)
    return [step for step in run.call_args.args[0] if isinstance(step, launch.Launch)][-1].programs


@pytest.mark.parametrize("form", ["G @ W", "G.T @ W"])
def test_matmul_that_waits_for_the_drivers_copies_leaves_them_an_sm(ranks, form):
    assert ranks(2).run(_programs_of_the_matmul, form, BULK) == [launch.INTERPRETER.multiprocessors] * 2
    assert ranks(2).run(_programs_of_the_matmul, form, ENGINE) == [launch.INTERPRETER.multiprocessors - 1] * 2


def test_empty_weights_leave_the_gather_to_the_kernels(ranks):
    shapes = [(1, 4, 8, (0,)), (1, 4, 8, (8, 0, 8))]
    assert ranks(2).run(_run_all, shapes, torch.float32, BULK) == [[1] * 4] * 2


def _mixed_forms():
    forms = ("G @ W", *FORMS)
    return [run_contraction(forms[dist.get_rank()], SMALL, torch.bfloat16, transport=each) for each in (BULK, ENGINE)]


@pytest.mark.parametrize("where", WHERE)
def test_peers_may_run_other_forms_in_the_same_call(ranks, where):
    assert ranks(3, where).run(_mixed_forms) == [[0, 0], [1, 1], [1, 1]]


@contextlib.contextmanager
def on_grid(programs):
    with mock.patch.object(launch, "INTERPRETER", launch.Chip(0, programs, 1 << 30)):
        launch.chip_of.cache_clear()
        try:
            yield
        finally:
            launch.chip_of.cache_clear()


def _run_on_grid(programs):
    with on_grid(programs):
        return _run_all([(1, 8, 70, (130,))], torch.float32, BULK)


@pytest.mark.parametrize("programs", [1, 7])
def test_no_program_waits_for_one_that_is_not_running(ranks, programs):
    assert ranks(2).run(_run_on_grid, programs) == [[1, 1]] * 2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_on_the_fake_group_and_with_no_copy_of_either_layout(fake_group, form, layout):
    fake_group(1, 3)
    shard, weight = randn(1, 8, 16), _laid_out(randn(8, 24) if form == "W @ G" else randn(24, 8), layout)
    result, gathered = call(shard, [weight], form)
    assert torch.equal(gathered, shard[0].repeat(3, 1))
    assert_equal(result, product(form, gathered, weight).float())
    with mock.patch.object(steps, "run"):  # the interpreter makes copies of its own
        assert not {"aten::copy_", "aten::mm"} & set(calls_of(lambda: call(shard, [weight], form)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "dtype", "transport"), [(3, torch.bfloat16, BULK), (3, torch.float16, ENGINE), (2, torch.float32, BULK)]
)
def test_on_gpu(ranks, size, dtype, transport):
    counts = ranks(size, "cuda").run(_run_all, LARGE, dtype, transport, ("plain", "transposed"))
    by_kernel = [3] * 4 + [2] * 4 + [1] * 4
    assert counts == [[0] * 12 if dtype == torch.float32 else by_kernel] * size


def _run_each_tile(shape):
    tiles = tuning.candidates(launch.chip_of(device()), 2)
    for tile in tiles:
        with mock.patch.object(tuning, "choose_tile", return_value=tile):
            _run_all([shape], torch.bfloat16, BULK)
    return len(tiles)


@pytest.mark.parametrize(
    ("where", "shape"),
    [("cpu", (1, 4, 70, (70, 8))), pytest.param("cuda", (2, 300, 300, (300, 40)), marks=pytest.mark.gpu)],
)
def test_every_tile(ranks, where, shape):
    assert min(ranks(2, where).run(_run_each_tile, shape)) > 1


def _replay():
    shard, weight = randn(1, 300, 64).bfloat16(), randn(64, 600).bfloat16()

    def both():
        return call(shard, [weight], "W @ G", BULK) + call(shard, [weight.T], "G.T @ W", ENGINE)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both()
    same = []
    for _ in range(3):
        shard.normal_()
        graph.replay()
        same.append(all(map(torch.equal, results, both())))
    return same


@pytest.mark.gpu
def test_captured_calls_replay(ranks):
    assert ranks(2, "cuda").run(_replay) == [[True] * 3] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("transport", [BULK, ENGINE])
def test_offsets_past_two_to_the_31(fake_group, transport):
    fake_group(1, 8)
    inner, wide = 81920, 4096
    assert 7 * inner * wide > 2**31
    shard = torch.randn(1, inner, wide, device="cuda", dtype=torch.bfloat16)
    weight = shard.new_zeros(16, 8 * inner)
    weight[:, -4096:].normal_()
    result, _ = call(shard, [weight], "W @ G", transport)
    assert_equal(result, product("W @ G", shard[0, -4096:], weight[:, -4096:]).bfloat16())
