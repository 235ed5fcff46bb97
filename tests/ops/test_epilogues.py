"""Scales, addends, other result dtypes and float8 on real ranks, against float64."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.operators import ENGINE, settings
from tests.support.programs import assert_equal, calls_of
from tests.support.ranks import device
from tpbackend import ops
from tpbackend.triton_kernels import launch
from tpbackend.triton_kernels.fused import scatter
from tpbackend.triton_kernels.launch import products

BF16, FP16, FP32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
TOLERANCE = {FP32: 2e-6, FP16: 1e-3, BF16: 8e-3}


class Case(NamedTuple):
    left: torch.dtype
    right: torch.dtype
    dtype: torch.dtype
    scales: str = ""  # R and C for each row and column, r and c for the whole tensor
    addend: torch.dtype | None = None
    full: bool = False  # the scatter's addend is a matrix
    fast: bool = False

    @property
    def tolerance(self):
        # Tensor cores sum float8 products in about 14 bits.
        short = self.left.itemsize == 1 and device().type == "cuda"
        return max(TOLERANCE[self.dtype], short * (5e-3 if self.fast else 5e-4))


# Neighbours differ in one respect, so a kernel that is wrongly reused shows.
CASES = [
    Case(BF16, BF16, BF16, addend=BF16),
    Case(BF16, BF16, BF16, addend=FP32),
    Case(BF16, BF16, FP32, addend=FP32, full=True),
    Case(FP32, FP32, FP32, "r", FP32),
    Case(FP32, FP32, FP16, "C"),
    Case(E4M3, E4M3, BF16, "RC", fast=True),
    Case(E4M3, E5M2, BF16, "RC", fast=True),
    Case(E5M2, E4M3, FP32, "rc"),
    Case(E5M2, E5M2, BF16, "Rc", BF16, full=True),
]
SMALL, LARGE = (2, 13, 37, (5, 70, 9)), (1, 333, 1104, (528, 272, 16))  # outer, inner, and the widths


def _random(seed, *shape, dtype=FP32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device()).to(dtype)


def _epilogue(case, seed, m, n, has_addend, full=False):
    """Every tensor is strided, and starts off a 16-byte boundary."""

    def strided(index, rows, columns, dtype=FP32):
        return _random(seed + index, rows, 2 * columns + 1, dtype=dtype)[:, 1::2]

    rows, columns = ({upper: size, upper.lower(): 1} for upper, size in (("R", m), ("C", n)))
    return [
        next((strided(1, rows[kind], 1) for kind in case.scales if kind in rows), None),
        next((strided(2, 1, columns[kind]) for kind in case.scales if kind in columns), None),
        strided(3, m if full else 1, n, case.addend) if case.addend and has_addend else None,
    ]


def _exact(a, b, epilogue):
    row_scale, column_scale, addend = (
        neutral if part is None else part.double() for part, neutral in zip(epilogue, (1, 1, 0), strict=True)
    )
    return a.double() @ b.double() * row_scale * column_scale + addend


def _gather(case, shape, kernels):
    outer, inner, k, widths = shape
    rank, size = dist.get_rank(), dist.get_world_size()
    shards = [_random(peer, outer, inner, k) for peer in range(size)]
    whole = torch.cat(shards, 1).flatten(0, 1).to(case.left)
    weights = [_random(10 + rank + n, k, n, dtype=case.right) for n in widths]
    # Weights and ranks differ in whether they have a bias.
    epilogues = [_epilogue(case, 20 + 5 * i, len(whole), n, (i + rank) % 2 == 0) for i, n in enumerate(widths)]
    flat = [part for epilogue in epilogues for part in epilogue]
    operands = (shards[rank].to(case.left), weights, case.dtype, flat, case.fast)
    *results, gathered = ops.call(ops.AllGatherMatmul(settings(kernels), *operands, keep=True))
    assert torch.equal(gathered.float(), whole.float())
    expected = [_exact(whole, *pair).to(case.dtype) for pair in zip(weights, epilogues, strict=True)]
    assert_equal(results, expected, case.tolerance)


def _scatter(case, shape, kernels, keep, **rest):
    outer, inner, n, (depth, *_) = shape
    rank, size = dist.get_rank(), dist.get_world_size()
    m = outer * size * inner

    def operands(peer):
        # Ranks differ in their depth, and in whether they have an addend.
        k = depth + 16 * peer
        a, b = _random(peer, m, k, dtype=case.left), _random(10 + peer, n, k, dtype=case.right).T
        return a, b, _epilogue(case, 20 + 5 * peer, m, n, peer != 1, case.full)

    a, b, epilogue = operands(rank)
    product = ([a], [b], case.dtype, epilogue, case.fast, keep)
    results = ops.call(ops.MatmulReduceScatter(settings(kernels, **rest), *product, outer=outer, inner=inner))
    total = sum(_exact(*operands(peer)) for peer in range(size)).view(outer, size, inner, n)[:, rank]
    expected = [total.to(case.dtype)] + [_exact(a, b, epilogue).to(case.dtype)] * keep
    assert all(result.is_contiguous() for result in results)
    assert_equal(results, expected, case.tolerance)


def _run(cases, shapes, kernels):
    """Returns the collectives that ran unfused."""

    def run():
        for index, case in enumerate(cases):
            for shape in shapes:
                _gather(case, shape, kernels)
                _scatter(case, shape, kernels, keep=index % 2 == 0)

    return [name for name in calls_of(run) if "c10d" in name]


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_every_kind_of_epilogue(ranks, kernels):
    assert ranks(2).run(_run, CASES, [SMALL], kernels) == [[], []]


def test_epilogues_with_the_copy_engine(ranks):
    assert ranks(3).run(_run, [CASES[2], CASES[5]], [SMALL], ENGINE) == [[]] * 3


@pytest.mark.gpu
def test_epilogues_on_gpu(ranks):
    assert ranks(2, "cuda").run(_run, CASES, [SMALL, LARGE], "auto") == [[], []]
    assert ranks(2, "cuda").run(_run, [CASES[2], CASES[5]], [LARGE], ENGINE) == [[], []]


@pytest.mark.gpu
def test_large_promoted_float8_products(ranks):
    cases = [Case(E4M3, E4M3, BF16, "RC", BF16), Case(E5M2, E4M3, BF16, "rc", BF16, full=True)] * 2
    for kernels in ("auto", ENGINE):
        assert ranks(2, "cuda").run(_run, cases[1:], [(1, 1501, 256, (4096, 528))], kernels) == [[], []]


def _run_in_slices():
    with mock.patch.object(scatter, "plan_pull", side_effect=scatter.plan_pull) as plan:
        for case in (CASES[0], CASES[5], CASES[8]):
            _scatter(case, (1, 5, 513, (16,)), "triton", keep=True, workspace_mib=10 * 512 * 2 / 2**20)
    return plan.call_count / 3


def test_slices_of_a_wide_scatter_get_their_own_columns_of_the_epilogue(ranks):
    assert ranks(2).run(_run_in_slices) == [2, 2]


def _run_without_float8(kernels):
    with mock.patch.object(launch.Chip, "multiplies", lambda _, dtype: dtype.itemsize > 1):
        return _run([CASES[7], CASES[0]], [SMALL], kernels)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kernels", ["triton", ENGINE])
def test_chip_without_float8_tensor_cores(ranks, where, kernels):
    assert ranks(2, where).run(_run_without_float8, kernels) == [[], []]


@pytest.mark.gpu
def test_float8_sums_are_promoted_as_cublas_promotes_them(fake_group):
    fake_group(0, 2)
    a, b = (torch.rand(256, 16384, device="cuda").to(E4M3) for _ in range(2))  # positive, so truncation adds up
    exact, how = a.double() @ b.double().T, settings("auto", 20.0)

    def errors(fast):
        results = [
            products.multiply([(a, b.T)], products.Epilogue(FP32, fast_accumulation=fast)),
            ops.call(ops.AllGatherMatmul(how, a[None], [b.T], FP32, [], fast))[0][:256],
            ops.call(ops.MatmulReduceScatter(how, [a], [b.T], FP32, [], fast, keep=True, inner=128))[1],
        ]
        return [((result - exact).norm() / exact.norm()).item() for result in results]

    cublas, *ours = errors(fast=False)
    assert max(ours) < 1.5 * cublas < min(errors(fast=True)) / 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "n", "by_cublas"),
    [
        (Case(E4M3, E4M3, BF16, "RC", BF16, fast=True), 48, True),
        (Case(E5M2, E4M3, BF16, "Rc"), 48, True),
        (Case(E4M3, E5M2, FP16, "rc", FP16), 48, True),
        (Case(E4M3, E4M3, FP32), 48, True),
        (Case(E4M3, E4M3, FP32, "RC"), 48, False),
        (Case(E4M3, E4M3, BF16, "RC"), 40, False),
        (Case(E5M2, E5M2, BF16, "rc"), 48, False),
    ],
)
def test_plain_product_uses_cublas_for_float8_where_it_can(fake_group, case, n, by_cublas):
    with mock.patch(f"{__name__}.device", return_value=torch.device("cuda")):
        for m, gap in ((1, 0), (77, 0), (1, 16), (77, 128), (77, 8)):
            a, b = _random(0, m, gap + 64, dtype=case.left)[:, gap:], _random(1, 64, n, dtype=case.right)
            parts = _epilogue(case, 2, m, n, True)
            with mock.patch.object(products, "scaled_mm", wraps=products.scaled_mm) as scaled_mm:
                result = products.multiply([(a, b)], products.Epilogue(case.dtype, *parts, case.fast))
            assert scaled_mm.called == by_cublas
            assert_equal(result, _exact(a, b, parts).to(case.dtype), case.tolerance)
