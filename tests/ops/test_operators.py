"""The fused operators on real ranks, against float64 products of every rank's operands."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.operators import BULK, ENGINE, gather_matmul, matmul_scatter, settings, without_replays
from tests.support.programs import assert_equal, calls_of
from tests.support.ranks import device
from tpbackend import ops
from tpbackend.triton_kernels import launch
from tpbackend.triton_kernels.fused import gather, scatter
from tpbackend.triton_kernels.launch import steps, tuning

# What one rounding of a product, and one more of the sum over ranks, explain.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}

# outer, inner, the width that all matmuls share, and their other widths
TIDY = (1, 32, 64, (64, 128))
RAGGED = (2, 13, 37, (5, 70, 9))
SHAPES = [TIDY, RAGGED, (5, 1, 130, (1,)), (1, 1, 1, (3,)), (1, 35, 8, (8, 16, 3, 8, 2)), (1, 3, 2100, (8,))]
LARGE = [(1, 512, 1024, (1536, 256, 256)), (2, 333, 1099, (2100, 131)), (3, 128, 4104, (72,))]
LAUNCHES = {"auto": 0, "aten": 0, "triton": 1 + 1, ENGINE: 2 + 3}  # of a gather and a scatter


def _operand(rank, index, *shape, dtype):
    """Any rank can make any rank's operand."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank * 100 + index)).to(device(), dtype)


def _laid_out(matrix, layout):
    if layout == "transposed":
        return matrix.mT.contiguous().mT
    if layout == "offset":  # starts off a 16-byte boundary, with gaps between its rows
        return torch.nn.functional.pad(matrix, (1, 2))[..., 1:-2]
    return matrix


def run_gather(shape, dtype, kernels, layout="plain", seed=0, tolerance=None, group=None, timeout_s=100.0):
    outer, inner, k, widths = shape
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    shards = [_operand(peer, seed, outer, inner, k, dtype=dtype) for peer in range(size)]
    weights = [_laid_out(_operand(rank, 1 + i, k, n, dtype=dtype), layout) for i, n in enumerate(widths)]
    results = gather_matmul(_laid_out(shards[rank], layout), weights, True, settings(kernels, timeout_s, group))
    whole = torch.cat(shards, 1).flatten(0, 1)
    assert all(result.is_contiguous() for result in results)
    assert torch.equal(results[-1], whole)
    expected = [(whole.double() @ weight.double()).to(dtype) for weight in weights]
    assert_equal(results[:-1], expected, tolerance or TOLERANCE[dtype])
    return results


def run_scatter(shape, dtype, kernels, layout="plain", seed=0, tolerance=None, reduction="sum", **rest):
    outer, inner, n, depths = shape
    rank, size = dist.get_rank(), dist.get_world_size()

    def terms(peer):
        # Ranks need not contract over the same length.
        lengths = [k and k + 8 * (peer % 2) for k in depths]
        inputs = [_operand(peer, seed + i, outer, size * inner, k, dtype=dtype) for i, k in enumerate(lengths)]
        return inputs, [_operand(peer, 50 + i, k, n, dtype=dtype) for i, k in enumerate(lengths)]

    inputs, weights = ([_laid_out(operand, layout) for operand in side] for side in terms(rank))
    result = matmul_scatter(inputs, weights, reduction, settings(kernels, **rest))
    rows = slice(rank * inner, (rank + 1) * inner)
    total = sum(a[:, rows].double() @ b.double() for peer in range(size) for a, b in zip(*terms(peer), strict=True))
    assert result.is_contiguous()
    assert_equal(result, (total / size if reduction == "avg" else total).to(dtype), tolerance or TOLERANCE[dtype])
    return result


def _run_all(shapes, dtype, kernels, layouts=("plain",), **rest):
    """Returns the number of kernel launches. `rest` are the scatters' settings."""

    def run():
        for seed, shape in enumerate(shapes):
            for layout in layouts:
                run_gather(shape, dtype, kernels, layout, seed)
                run_scatter(shape, dtype, kernels, layout, seed, reduction="avg" if seed % 2 else "sum", **rest)

    def counted(planned, *arguments):
        launches.extend(step for step in planned if isinstance(step, launch.Launch))
        run_steps(planned, *arguments)

    launches, run_steps = [], steps.run
    signalled = tuning.signalled
    with (
        mock.patch.object(tuning, "signalled", lambda _, *sizes: signalled(False, *sizes)),
        mock.patch.object(steps, "run", side_effect=counted),
        without_replays(),
    ):
        assert not [name for name in calls_of(run) if "c10d" in name]
    return len(launches)


@pytest.mark.parametrize("kernels", ["auto", "triton", ENGINE])
@pytest.mark.parametrize(
    "size",
    [
        1,
        2,
        3,
        4,
        pytest.param(8, marks=pytest.mark.slow),
        *(pytest.param(size, marks=pytest.mark.exhaustive) for size in (5, 6, 7)),
    ],
)
def test_any_group_size(ranks, size, kernels):
    launches = 2 * LAUNCHES[kernels] * (size > 1)
    assert (
        ranks(size).run(_run_all, [(1, 16, 32, (32,)), (2, 7, 9, (5, 3))], torch.bfloat16, kernels) == [launches] * size
    )


@pytest.mark.parametrize(
    ("dtype", "kernels"),
    [
        *((dtype, "aten") for dtype in (torch.bfloat16, torch.float16, torch.float32)),
        pytest.param(torch.bfloat16, "triton", marks=pytest.mark.versions),
        (torch.bfloat16, ENGINE),
        *(pytest.param(dtype, "triton", marks=pytest.mark.slow) for dtype in (torch.float16, torch.float32)),
        *(pytest.param(dtype, ENGINE, marks=pytest.mark.exhaustive) for dtype in (torch.float16, torch.float32)),
    ],
)
def test_ragged_and_unaligned_shapes(ranks, dtype, kernels):
    assert ranks(3).run(_run_all, SHAPES, dtype, kernels) == [len(SHAPES) * LAUNCHES[kernels]] * 3


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_transposed_and_offset_operands(ranks, kernels):
    launches = ranks(2).run(_run_all, [TIDY, RAGGED], torch.float32, kernels, ("transposed", "offset"))
    assert launches == [8 * (kernels == "triton")] * 2


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_empty_operands(ranks, kernels):
    shapes = [(0, 4, 8, (8,)), (2, 0, 8, (8,)), (1, 4, 0, (8,)), (1, 4, 8, (0, 8)), (1, 4, 8, (0,))]
    assert ranks(2).run(_run_all, shapes, torch.float32, kernels) == [4 * (kernels == "triton")] * 2


def test_scatter_refuses_rows_that_the_ranks_do_not_divide(fake_group):
    with pytest.raises(ValueError, match="7 rows do not divide among 3 ranks"):
        matmul_scatter([torch.ones(1, 7, 4)], [torch.ones(4, 4)], "sum", settings("auto"))


@pytest.mark.parametrize("length", [1, 2])
def test_kept_product_of_padded_rows_is_contiguous_as_its_fake_is(fake_group, length):
    x, w = torch.randn(3 * length, 4), torch.randn(4, 5)
    _, kept = ops.call(ops.MatmulReduceScatter(settings("aten"), [x], [w], x.dtype, keep=True, outer=3, inner=1))
    assert kept.is_contiguous()
    assert_equal(kept, x @ w)


def _run_on_grid(programs):
    with mock.patch.object(launch, "INTERPRETER", launch.Chip(0, programs, 1 << 30)):
        launch.chip_of.cache_clear()
        try:
            return _run_all([RAGGED], torch.float32, "triton")
        finally:
            launch.chip_of.cache_clear()


def test_no_program_waits_for_one_that_is_not_running(ranks):
    # The interpreter runs programs one after another, and by default there are three.
    for programs in (1, 7):
        assert ranks(3).run(_run_on_grid, programs) == [2] * 3


def _outputs_survive_the_next_call(kernels):
    first = [*run_gather(TIDY, torch.float32, kernels), run_scatter(TIDY, torch.float32, kernels)]
    copies = [result.clone() for result in first]
    run_gather(TIDY, torch.float32, kernels, seed=7)
    run_scatter(TIDY, torch.float32, kernels, seed=7)
    again = [*run_gather(TIDY, torch.float32, kernels), run_scatter(TIDY, torch.float32, kernels)]
    return all(map(torch.equal, first, copies)), all(map(torch.equal, again, copies))


@pytest.mark.parametrize(
    ("where", "kernels"), [("cpu", "aten"), ("cpu", "triton"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]
)
def test_outputs_own_their_memory_and_repeat_bit_for_bit(ranks, where, kernels):
    assert ranks(3, where).run(_outputs_survive_the_next_call, kernels) == [(True, True)] * 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "dtype", "kernels"),
    [
        (2, torch.bfloat16, "auto"),
        (3, torch.bfloat16, "auto"),
        (3, torch.bfloat16, ENGINE),
        (2, torch.float16, "auto"),
        (2, torch.float32, "auto"),
    ],
)
def test_on_gpu(ranks, size, dtype, kernels):
    shapes = [*SHAPES, *LARGE]
    # cuBLAS multiplies float32, and a scatter awaits its slot before that.
    launches = 2 * len(shapes) * (LAUNCHES[ENGINE if kernels == ENGINE else "triton"] + (dtype == torch.float32))
    assert ranks(size, "cuda").run(_run_all, shapes, dtype, kernels, ("plain", "transposed")) == [launches] * size


@pytest.mark.parametrize(
    ("fast_link", "itemsize", "products", "due"),
    [
        (False, 2, 768, [0, 1, 9]),
        (False, 2, 3584, [0, 1, 2, 4, 8]),
        (False, 2, 7168, range(14)),
        (False, 4, 768, range(14)),
        (True, 2, 768, range(14)),
    ],
)
def test_flags_thin_out_only_where_the_matmul_outruns_the_link(fast_link, itemsize, products, due):
    assert tuning.signalled(fast_link, itemsize, products, 14) == list(due)


def _push_in_chunks():
    with mock.patch.object(tuning, "multiplies_in_chunks", return_value=True) as rule:
        return _run_all([(1, 16, 32, (32,)), (2, 7, 9, (5,))], torch.bfloat16, ENGINE), rule.call_count


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scatter_that_multiplies_one_message_at_a_time(ranks, where):
    assert ranks(3, where).run(_push_in_chunks) == [(8, 2)] * 3


def _share_tiles(kernels, shapes, programs):
    """Returns into how many shares each gather cut its last tiles."""

    def recorded(*arguments):
        schedules.append(schedule(*arguments))
        return schedules[-1]

    schedules, schedule, chip = [], tuning.schedule.__wrapped__, launch.chip_of(device())
    chip = chip._replace(multiprocessors=programs + (kernels == ENGINE))
    with (
        mock.patch.multiple(tuning, _JOIN_STEPS=0, _STEPS_PER_SHARE=0, schedule=recorded),
        mock.patch.object(tuning, "choose_tile", return_value=tuning.candidates(chip, 2)[0]),
        without_replays(),
        mock.patch.object(gather, "chip_of", return_value=chip),
    ):
        for shape in shapes:
            first, second = (run_gather(shape, torch.bfloat16, kernels) for _ in range(2))
            assert all(map(torch.equal, first, second))
    return [(each.whole, each.shares) for each in dict.fromkeys(schedules)]


@pytest.mark.parametrize("kernels", ["triton", ENGINE])
def test_programs_share_the_tiles_of_a_short_last_wave(ranks, kernels):
    shapes = [(1, 3, 120, (9,)), (1, 43, 64, (70, 40))]
    assert ranks(2).run(_share_tiles, kernels, shapes, 7) == [[(0, 7), (7, 3)]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["triton", ENGINE])
def test_programs_share_the_tiles_of_a_short_last_wave_on_gpu(ranks, kernels):
    shapes = [(1, 3, 4500, (9,)), (1, 430, 2000, (700, 300, 8))]
    assert ranks(2, "cuda").run(_share_tiles, kernels, shapes, 31) == [[(0, 31), (31, 7)]] * 2


def _leave_it_to_cublas():
    """Only the even ranks do, since the choice follows from sizes in which ranks may differ."""
    even = dist.get_rank() % 2 == 0
    with (
        mock.patch.object(scatter.Product, "suits_kernel", return_value=not even),
        mock.patch.object(steps, "multiply", wraps=steps.multiply) as multiply,
    ):
        return _run_all([(1, 16, 32, (32,)), (2, 70, 9, (5,))], torch.bfloat16, "triton"), multiply.call_count


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ranks_that_multiply_with_cublas_keep_step_with_those_that_do_not(ranks, where):
    assert ranks(3, where).run(_leave_it_to_cublas) == [(6, 2), (4, 0), (6, 2)]


def _run_in_slices(kernels):
    room = 20 * 512 * 2 / 2**20  # for 512 columns
    return _run_all([(2, 5, 777, (16, 8))], torch.bfloat16, kernels, ("plain", "transposed"), workspace_mib=room)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kernels", ["triton", ENGINE])
def test_wide_scatter_goes_through_the_workspace_in_slices(ranks, where, kernels):
    assert ranks(2, where).run(_run_in_slices, kernels) == [2 * {"triton": 1 + 2 * 1, ENGINE: 2 + 2 * 3}[kernels]] * 2


def _run_each_tile():
    tiles = tuning.candidates(launch.chip_of(device()), 2)
    for tile in tiles:
        with mock.patch.object(tuning, "choose_tile", return_value=tile), without_replays():
            for shape in (RAGGED, (2, 150, 200, (300, 40, 40))):
                run_gather(shape, torch.bfloat16, "triton", "transposed")
                run_scatter(shape, torch.bfloat16, "triton", "transposed")
    return len(tiles)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.exhaustive
def test_every_tile(ranks, where):
    assert min(ranks(2, where).run(_run_each_tile)) > 1


@pytest.mark.gpu
def test_eight_ranks_on_gpu(ranks):
    for kernels in ("triton", ENGINE):
        launches = ranks(8, "cuda").run(_run_all, [RAGGED, LARGE[0]], torch.bfloat16, kernels)
        assert launches == [2 * LAUNCHES[kernels]] * 8
    ranks(8, "cuda").close()


def _error_with_tf32(setting):
    torch.backends.cuda.matmul.fp32_precision = setting
    try:
        product, whole = run_gather((1, 64, 256, (64,)), torch.float32, "auto", tolerance=2e-3)
        run_scatter((1, 64, 64, (256,)), torch.float32, "auto", tolerance=2e-3)
    finally:
        torch.backends.cuda.matmul.fp32_precision = "ieee"
    exact = whole.double() @ _operand(dist.get_rank(), 1, 256, 64, dtype=torch.float64)
    return ((product - exact).norm() / exact.norm()).item()


@pytest.mark.gpu
def test_float32_follows_the_tf32_setting(ranks):
    assert max(ranks(2, "cuda").run(_error_with_tf32, "ieee")) < 1e-6
    assert min(ranks(2, "cuda").run(_error_with_tf32, "tf32")) > 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("transport", [BULK, ENGINE])
def test_offsets_past_two_to_the_31(fake_group, transport):
    """On the fake group every peer's slot is this rank's own, so the last rank's results are known."""
    fake_group(7, 8)
    inner, wide, how = 81920, 4096, settings(transport, 20.0)
    assert 7 * inner * wide > 2**31
    shard, weight = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((1, inner, wide), (wide, 16))
    )
    product, whole = gather_matmul(shard, [weight], True, how)
    assert all(torch.equal(part, shard[0]) for part in whole.chunk(8))
    assert_equal(product, (shard[0] @ weight).repeat(8, 1))
    del whole
    total = matmul_scatter([product[None]], [weight.T], "avg", how)
    assert_equal(total[0], product[-inner:] @ weight.T)
