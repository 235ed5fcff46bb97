"""Experts whose outputs an all-reduce combines, and grouped matmuls beside other collectives."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import tpbackend
import tpbackend.graph as tg
from tests.support.operators import overriding
from tests.support.programs import assert_equal, calls_of, check, compile_program, gather, randn, reduce, scatter

BF16 = torch.bfloat16
TOKENS, CHOICES, EXPERTS, WIDTH = 6, 2, 4, 32


def _operands():
    choices = torch.randint(EXPERTS, (TOKENS, CHOICES)).to(randn(1).device)
    return randn(TOKENS, WIDTH, dtype=BF16), randn(EXPERTS, WIDTH, WIDTH, dtype=BF16), choices, randn(TOKENS, CHOICES)


def _weighted(rows, weights):
    return (rows.view(TOKENS, CHOICES, WIDTH) * weights[..., None]).sum(1).to(BF16)


def grouped(x, w, choices, weights):
    experts, order = choices.flatten().sort(stable=True)
    ends = (experts <= torch.arange(EXPERTS, device=x.device)[:, None]).sum(1).int()
    rows = F.grouped_mm(x[order // CHOICES], w, offs=ends)
    return _weighted(torch.empty_like(rows).index_copy(0, order, rows), weights)


def batched(x, w, choices, weights):
    return _weighted(x.repeat_interleave(CHOICES, 0)[:, None] @ w[choices.flatten()], weights)


def _layer(experts):
    def layer(x, w, *routing):
        hidden = x + reduce(experts(x, w, *routing))
        wide = hidden.float()
        return hidden, (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(BF16) * w[0, 0]

    return layer


def _fused(experts, options):
    x, w, choices, weights = _operands()
    compiled = check(lambda x, w: _layer(experts)(x, w, choices, weights), x, w, strict=True, **options)
    return compiled.outcomes, [name for name in compiled.operators if "all_reduce" in name]


@pytest.mark.parametrize(
    ("where", "experts", "options", "operator"),
    [
        ("cpu", grouped, {"codegen": "eager"}, "matmul_all_reduce"),
        ("cpu", batched, {"codegen": "eager"}, "matmul_all_reduce"),
        pytest.param("cpu", grouped, {"codegen": "inductor"}, "matmul_all_reduce", marks=pytest.mark.slow),
        ("cpu", grouped, {"codegen": "eager", "kernels": "triton"}, "matmul_all_reduce_norm"),
        pytest.param("cuda", grouped, {"codegen": "inductor"}, "matmul_all_reduce_norm", marks=pytest.mark.gpu),
    ],
)
def test_the_all_reduce_fuses(ranks, where, experts, options, operator):
    assert ranks(2, where).run(_fused, experts, options) == [(["fused"], [operator])] * 2


def _work_of_the_operator(path):
    """The matmuls and copies of a call, beyond those of the experts."""
    operands, layer = _operands(), _layer(grouped)
    compiled = compile_program(layer, kernels="triton")
    with overriding(kernels="triton", path=path):
        assert_equal(compiled(*operands), layer(*operands))
        with mock.patch("tpbackend.triton_kernels.fused.product.Matmul") as kernel:
            calls = calls_of(lambda: compiled(*operands))
    with mock.patch("tpbackend.ops.product.multiply") as library, overriding(kernels="triton", path=path):
        assert_equal(compiled(*operands), layer(*operands))
    return kernel.call_count + library.call_count + calls["aten::addmm"] + calls["aten::new_zeros"]


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("path", ["low latency", "overlapped"])
def test_the_operator_multiplies_nothing(ranks, where, path):
    assert ranks(2, where).run(_work_of_the_operator, path) == [0, 0]


def _rows(program):
    report = tpbackend.explain(program, *_operands())
    return report.rows, str(report)


def test_the_report_says_that_nothing_overlaps(fake_group):
    (row,), text = _rows(_layer(grouped))
    assert (row.outcome, row.fused_with, row.overlap) == ("fused", (), 0)
    assert "none of the matmuls' work overlaps it" in text


def test_a_shared_expert_overlaps_only_its_share(fake_group):
    (row,), _ = _rows(lambda x, w, *routing: reduce(grouped(x, w, *routing) + x @ w[0]))
    assert row.overlap == pytest.approx(1 / (1 + CHOICES), abs=1e-3)


def _beside_other_collectives():
    def program(x, w):
        ends = torch.tensor([2, 2, 9, TOKENS * dist.get_world_size()], dtype=torch.int32)
        return scatter(F.grouped_mm(gather(x), w, offs=ends))

    return [
        (each.outcome, each.reason) for each in check(program, *_operands()[:2], strict=True, codegen="eager").decisions
    ]


def test_strict_accepts_a_gather_and_a_scatter_and_their_reasons_name_the_matmul(ranks):
    for decisions in ranks(2).run(_beside_other_collectives):
        assert [outcome != "fused" and "is a grouped matmul" in reason for outcome, reason in decisions] == [True] * 2


def test_the_work_of_groups_is_that_of_one_matmul():
    def both(x, w, ends):
        return F.grouped_mm(x, w, offs=ends), F.grouped_mm(x.T, x, offs=ends)

    given = torch.zeros(16, 32, dtype=BF16), torch.zeros(2, 32, 32, dtype=BF16), torch.tensor([8, 16]).int()
    graph = make_fx(both, tracing_mode="fake")(*given).graph
    assert [tg.multiply_adds(node) for node in graph.nodes if node.target in tg.MATMULS] == [16 * 32 * 32] * 2
