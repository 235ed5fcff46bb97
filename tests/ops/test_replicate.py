"""`matmul_all_reduce` and `matmul_all_gather` on real ranks, against float64 products of every rank's operands."""

import contextlib
import hashlib
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.ops.test_contraction import FORMS, on_grid, run_contraction
from tests.ops.test_operators import TOLERANCE, _laid_out, _operand, run_gather, run_scatter
from tests.support.groups import leave_it_to_the_kernels
from tests.support.operators import BULK, ENGINE, settings, without_replays
from tests.support.programs import assert_equal, randn
from tests.support.ranks import device
from tpbackend import ops
from tpbackend.runtime.faults import PeerError
from tpbackend.triton_kernels import launch
from tpbackend.triton_kernels.fused import replicate
from tpbackend.triton_kernels.launch import Chip, steps, tuning

# A way is a reduction or a layout of the gathered products, and a transport.
REDUCTIONS = [("sum", "one shot"), ("avg", "two shots"), ("avg", "engine")]
GATHERS = [(layout, transport) for layout in ("stacked", "side by side") for transport in ("kernel", "engine")]
WAYS = REDUCTIONS + GATHERS
WHERE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# m, n, and the depth of each term
DECODING, RAGGED = (1, 72, (40,)), (37, 69, (5, 70))
SMALL = (7, 9, (5,))
SHAPES = [DECODING, RAGGED, (2, 1, (1,)), (7, 8, (8, 16, 0, 3, 2))]
LARGE = [(1, 4096, (512,)), (2048, 1024, (256, 128)), (1333, 2099, (131,)), (640, 520, (4104,))]


@contextlib.contextmanager
def by(transport):
    """Take one or two shots at every size, and count the kernels that run."""
    kernels, run_steps = Counter(), steps.run

    def counted(planned, *arguments):
        kernels.update(step.constants[-1].name for step in planned if isinstance(step, launch.Launch))
        run_steps(planned, *arguments)

    with (
        mock.patch.object(steps, "run", counted),
        without_replays(),
        mock.patch.object(replicate, "takes_two_shots", return_value=transport == "two shots"),
    ):
        yield kernels


def call(way, inputs, weights, epilogue=(), dtype=None, keep=False, **rest):
    how, transport = way
    common = (settings(ENGINE if transport == "engine" else BULK, **rest), inputs, weights, dtype or inputs[0].dtype)
    if how in ("sum", "avg"):
        return ops.call(ops.MatmulAllReduce(*common, epilogue, keep=keep, reduction=how))
    return ops.call(ops.MatmulAllGather(*common, epilogue, keep=keep, side_by_side=how == "side by side"))


def combined(how, products):
    if how in ("sum", "avg"):
        return sum(products) / (len(products) if how == "avg" else 1)
    return torch.cat(products, int(how == "side by side"))


def run_replicate(way, shape, dtype, layout="plain", seed=0, keep=False, group=None):
    (how, transport), (m, n, depths) = way, shape

    def terms(peer):
        lengths = [k and k + 8 * (peer % 2) for k in depths]  # ranks need not contract over the same length
        inputs = [_operand(peer, seed + i, m, k, dtype=dtype) for i, k in enumerate(lengths)]
        return inputs, [_operand(peer, 50 + i, k, n, dtype=dtype) for i, k in enumerate(lengths)]

    rank, size = dist.get_rank(group), dist.get_world_size(group)
    inputs, weights = ([_laid_out(operand, layout) for operand in side] for side in terms(rank))
    with by(transport) as kernels:
        results = call(way, inputs, weights, keep=keep, group=group)
    pulled = "gather_products" if how not in ("sum", "avg") else "two_shots" if transport == "two shots" else "one_shot"
    assert kernels["leave" if transport == "engine" and (m >= size or how not in ("sum", "avg")) else pulled]
    products = [sum(a.double() @ b.double() for a, b in zip(*terms(peer), strict=True)) for peer in range(size)]
    expected = [combined(how, products), products[rank]][: 1 + keep]
    assert all(result.is_contiguous() for result in results)
    assert_equal(results, [each.to(dtype) for each in expected], TOLERANCE[dtype])
    return results[0]


def _bits(result):
    return hashlib.sha256(result.flatten().view(torch.uint8).cpu().numpy()).hexdigest()


def _run_all(ways, shapes, dtype, layout="plain", keep=False):
    cases = enumerate((way, shape) for shape in shapes for way in ways)
    return [_bits(run_replicate(way, shape, dtype, layout, seed, keep)) for seed, (way, shape) in cases]


def assert_same_everywhere(results):
    assert results[0]
    assert all(each == results[0] for each in results)


@pytest.mark.parametrize(
    "size",
    [
        2,
        4,
        pytest.param(8, marks=pytest.mark.slow),
        *(pytest.param(size, marks=pytest.mark.exhaustive) for size in (5, 6, 7)),
    ],
)
def test_any_group_size(ranks, size):
    assert_same_everywhere(ranks(size).run(_run_all, [*REDUCTIONS, GATHERS[size % 4]], [(29, 9, (5,))], torch.bfloat16))


@pytest.mark.parametrize("way", [pytest.param(WAYS[1], marks=pytest.mark.versions), WAYS[0], *WAYS[2:]], ids=", ".join)
def test_ragged_and_unaligned_shapes(ranks, way):
    assert_same_everywhere(ranks(3).run(_run_all, [way], SHAPES, torch.float32))


@pytest.mark.parametrize(("dtype", "layout"), [(torch.float16, "transposed"), (torch.bfloat16, "offset")])
def test_kept_product_and_other_layouts(ranks, dtype, layout):
    assert_same_everywhere(ranks(2).run(_run_all, WAYS, [SMALL], dtype, layout, True))


def _sum_in_order(transport):
    """Multiplying by the identity is exact, so only the order and precision of the sum are left to differ."""
    size = dist.get_world_size()
    large, small = _operand(0, 0, 12, 16, dtype=torch.bfloat16), _operand(0, 1, 12, 16, dtype=torch.bfloat16)
    products = [large * 2**16, small, -large * 2**16]
    with by(transport):
        (result,) = call(("sum", transport), [products[dist.get_rank()]], [torch.eye(16).to(small)])
    in_order = sum(product.float() for product in products[:size]).bfloat16()
    assert not torch.equal(in_order, small), "another order gives the same"
    assert not torch.equal(in_order, sum(products)), "bfloat16 gives the same"
    return torch.equal(result, in_order)


@pytest.mark.parametrize("where", WHERE)
def test_sum_is_in_float32_and_in_rank_order(ranks, where):
    for _, transport in REDUCTIONS:
        assert all(ranks(3, where).run(_sum_in_order, transport))


def _with_epilogue(ways, operand, dtype, m, addend_rows):
    rank, size, n, k = dist.get_rank(), dist.get_world_size(), 16, 32

    def operands(peer):
        a, b = _operand(peer, 0, m, k, dtype=operand), _operand(peer, 1, n, k, dtype=operand).T
        shapes = [(m, 1), (1, n), (addend_rows, n)]
        return a, b, *(_operand(peer, 2 + i, *shape, dtype=torch.float32) for i, shape in enumerate(shapes))

    products = [
        a.double() @ b.double() * rows * columns + addend for a, b, rows, columns, addend in map(operands, range(size))
    ]
    a, b, *epilogue = operands(rank)
    bits = []
    for how, transport in ways:
        with by(transport) as kernels:
            room = 256 * n * dtype.itemsize / 2**20  # for 256 rows
            results = call((how, transport), [a], [b], epilogue, dtype, keep=True, workspace_mib=room)
        assert kernels.total() >= 1 + (m > 256)
        assert_equal(results, [combined(how, products).to(dtype), products[rank].to(dtype)], TOLERANCE[dtype])
        bits.append(_bits(results[0]))
    return bits


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize(
    ("ways", "operand", "dtype", "m", "addend_rows"),
    [
        (WAYS[:5], torch.float8_e4m3fn, torch.bfloat16, 7, 1),
        (WAYS[1:3], torch.bfloat16, torch.float32, 259, 259),
        (WAYS[5:], torch.float16, torch.float16, 259, 259),
    ],
    ids=["float8", "sliced sum", "sliced gather"],
)
def test_scales_and_addend_join_the_product(ranks, where, ways, operand, dtype, m, addend_rows):
    assert_same_everywhere(ranks(2, where).run(_with_epilogue, ways, operand, dtype, m, addend_rows))


def test_workspace_is_bounded_for_any_number_of_rows():
    chip = Chip(90, 132, 227 << 10)
    for m in (8192, 81920, 10**6 + 1):
        for ranks in (2, 7, 8):
            slot_bytes, *_ = replicate.Problem(ranks, m, 8192, torch.bfloat16, "sum").requirements(chip)
            assert 0 < slot_bytes <= tuning.SLICE_BYTES


def test_only_large_sums_of_three_or_more_ranks_take_two_shots():
    def takes(ranks, m):
        return replicate.takes_two_shots(True, replicate.Problem(ranks, m, 4096, torch.bfloat16, "sum"))

    assert [takes(8, 1), takes(8, 2048), takes(3, 2048), takes(2, 2048)] == [False, True, True, False]


def _run_on_grid(programs):
    with on_grid(programs):
        return _run_all([WAYS[1], WAYS[2], WAYS[4]], [(70, 40, (8,))], torch.float32)


@pytest.mark.parametrize("programs", [1, 7])
def test_no_program_waits_for_one_that_is_not_running(ranks, programs):
    assert_same_everywhere(ranks(3).run(_run_on_grid, programs))


def _stagger(rounds):
    """All the operators on one workspace, with ranks as far ahead of each other as the protocol lets them."""
    shape = (1, 8, 16, (16,))
    others = [
        lambda seed: run_gather(shape, torch.bfloat16, "triton", seed=seed),
        lambda seed: run_scatter(shape, torch.bfloat16, "triton", seed=seed),
        lambda seed: run_contraction(
            FORMS[seed % 2], shape, torch.bfloat16, transport=BULK if seed % 2 else ENGINE, seed=seed
        ),
    ]
    results = []
    for seed, way in enumerate(WAYS * rounds):
        time.sleep(0.05 * (torch.rand(1).item() < 0.3))
        result = run_replicate(way, (24, 16, (16,)), torch.bfloat16, seed=seed)
        results.append((result, _bits(result)))
        time.sleep(0.05 * (torch.rand(1).item() < 0.3))
        others[seed % 3](seed)
    assert all(_bits(result) == bits for result, bits in results), "a result lies in the workspace"
    return [bits for _, bits in results]


@pytest.mark.parametrize(("where", "rounds"), [("cpu", 1), pytest.param("cuda", 3, marks=pytest.mark.gpu)])
def test_fast_rank_never_overwrites_what_a_slow_one_reads(ranks, where, rounds):
    assert_same_everywhere(ranks(3, where).run(_stagger, rounds))


def _fail(way, trouble):
    (how, transport), group, rank = way, dist.new_group(), dist.get_rank()
    run_replicate(way, SMALL, torch.float32, group=group)
    dist.barrier()
    if transport == "kernel":
        leave_it_to_the_kernels(group)
    if trouble == "absent" and rank == 1:
        return None
    if trouble == "different" and rank == 1:
        how = "sum" if how != "sum" else "avg"
    with by(transport), pytest.raises(PeerError) as caught:
        call(
            (how, transport), [randn(6, 8)], [randn(8, 8)], timeout_s=0.3 if trouble == "absent" else 60.0, group=group
        )
    return str(caught.value)


@pytest.mark.parametrize("way", WAYS[1:5], ids=", ".join)
def test_rank_that_is_absent_or_in_another_call_is_named(ranks, way):
    operator = "matmul_all_reduce" if way in REDUCTIONS else "matmul_all_gather"
    for trouble, cause in (("absent", "did not make the call"), ("different", "made a different call")):
        message, _ = ranks(2).run(_fail, way, trouble)
        assert message.startswith(operator)
        assert f"rank 1 {cause}" in message


def _assert_mirrored(way, a, b):
    """On the fake group every slot is this rank's own. With equal shares of rows, an average changes nothing."""
    (how, transport), ranks = way, dist.get_world_size()
    with by(transport):
        result, product = call(
            ("avg" if way in REDUCTIONS else how, transport), [a], [b], keep=True, workspace_mib=8192.0
        )
    assert_equal(product[-8:], a[-8:] @ b)
    parts = [result] if way in REDUCTIONS else result.chunk(ranks, int(how == "side by side"))
    assert all(torch.equal(part, product) for part in parts)


@pytest.mark.parametrize("way", WAYS, ids=", ".join)
def test_on_the_fake_group_a_rank_plays_its_peers(fake_group, way):
    fake_group(1, 4)
    _assert_mirrored(way, randn(9, 8).bfloat16().repeat(4, 1), randn(8, 16).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS[1:], ids=", ".join)
def test_offsets_past_two_to_the_31(fake_group, way):
    fake_group(3, 4)
    m, n = 2040, 9 << 17 if way in REDUCTIONS else 3 << 17
    assert m * n * (1 if way in REDUCTIONS else 3) > 2**31
    a, b = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m // 4, 16), (16, n)))
    _assert_mirrored(way, a.repeat(4, 1), b)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "dtype"), [(3, torch.bfloat16), (2, torch.float32)])
def test_on_gpu(ranks, size, dtype):
    assert_same_everywhere(ranks(size, "cuda").run(_run_all, WAYS, [RAGGED, *LARGE], dtype, "transposed"))


@pytest.mark.gpu
def test_eight_ranks_on_gpu(ranks):
    assert_same_everywhere(ranks(8, "cuda").run(_run_all, WAYS[:5], LARGE[::2], torch.bfloat16))
    ranks(8, "cuda").close()


def _run_each_tile():
    bits = []
    for tile in tuning.candidates(launch.chip_of(device()), 2):
        with mock.patch.object(tuning, "choose_tile", return_value=tile):
            bits += _run_all(
                [WAYS[1], WAYS[5]], [(300, 300, (40,)) if device().index is not None else RAGGED], torch.half
            )
    return bits


@pytest.mark.parametrize("where", WHERE)
def test_every_tile(ranks, where):
    assert_same_everywhere(ranks(3, where).run(_run_each_tile))


def _replay():
    x, w, group = randn(301, 64).bfloat16(), randn(64, 128).bfloat16(), dist.new_group()

    def every_way():
        results = []
        for how, transport in WAYS:
            with by(transport):
                results += call((how, transport), [x], [w], group=group)
        return results

    every_way()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = every_way()
    call(WAYS[0], [randn(16384, 64).bfloat16()], [w], group=group)  # outgrows the captured workspace
    same = []
    for _ in range(3):
        x.normal_()
        graph.replay()
        same.append(all(map(torch.equal, results, every_way())))
    return same


@pytest.mark.gpu
def test_captured_calls_replay_after_the_workspace_has_grown(ranks):
    assert ranks(3, "cuda").run(_replay) == [[True] * 3] * 3
