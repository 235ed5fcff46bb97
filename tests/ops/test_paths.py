"""Every path of every operator gives the same numbers."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support import exact
from tests.support.groups import leave_it_to_the_kernels
from tests.support.operators import BULK, ENGINE, matmul_reduce, matmul_scatter, settings, without_replays
from tests.support.programs import assert_equal, calls_of, gather, randn, reduce, relative_error, scatter
from tpbackend import ops
from tpbackend.cost.rates import Path
from tpbackend.runtime.faults import PeerError
from tpbackend.triton_kernels.transports import packets

GPU = pytest.mark.gpu
PLACES = [(3, "cpu"), pytest.param(2, "cuda", marks=GPU), pytest.param(3, "cuda", marks=GPU)]
BF16 = torch.bfloat16


def _on_a_path(path, transport, dtype, outer, inner, k, n):
    size, how = dist.get_world_size(), settings(transport, path=path)
    x, w, bias = randn(outer, size * inner, k, dtype=dtype), randn(k, n, dtype=dtype), randn(1, n, dtype=dtype)
    rows, product = x.flatten(0, 1), torch.addmm(bias, x.flatten(0, 1), w)
    common, whole = ([w], dtype, [None, None, bias]), gather(x, 1).flatten(0, 1)
    assert_equal(ops.call(ops.AllGatherMatmul(how, x, *common, keep=True)), [torch.addmm(bias, whole, w), whole])
    assert_equal(ops.call(ops.AllGatherMatmul(how, x, [whole], dtype, form="G.T @ W")), [whole.T @ whole])
    assert_equal(matmul_scatter([x, x], [w, w], "avg", how), scatter(2 * x @ w, 1, "avg"))
    for side_by_side in (False, True):
        results = ops.call(ops.MatmulAllGather(how, [rows], *common, keep=side_by_side, side_by_side=side_by_side))
        assert_equal(results, [gather(product, int(side_by_side))] + [product] * side_by_side)
    for two_shots in (False, True):
        with mock.patch.object(packets, "takes_two_shots", return_value=two_shots), without_replays():
            assert_equal(ops.call(ops.MatmulAllReduce(how, [rows], *common)), [reduce(product)])


@pytest.mark.parametrize(("size", "where"), PLACES)
@pytest.mark.parametrize(
    ("path", "transport", "problem"),
    [
        pytest.param("low latency", BULK, (BF16, 2, 1, 8, 44), marks=pytest.mark.versions),
        ("low latency", BULK, (torch.float32, 1, 1, 130, 262)),
        pytest.param("low latency", BULK, (torch.float16, 1, 2, 5, 7), id="rows that are not whole words"),
        ("serial", BULK, (BF16, 2, 3, 8, 12)),
        ("serial", ENGINE, (torch.float32, 2, 2, 8, 6)),
        ("plain", BULK, (BF16, 2, 1, 8, 8)),
    ],
)
def test_path_gives_eagers_results(ranks, size, where, path, transport, problem):
    ranks(size, where).run(_on_a_path, path, transport, *problem)


@GPU
@pytest.mark.parametrize(("path", "transport"), [("low latency", BULK), ("serial", BULK), ("serial", ENGINE)])
@pytest.mark.parametrize("size", [2, 8])
def test_path_gives_eagers_results_at_a_models_sizes(ranks, size, path, transport):
    ranks(size, "cuda").run(_on_a_path, path, transport, BF16, 1, 2, 1024, 4096)


def _overlap_on_one_rank(transport):
    path = "serial" if dist.get_rank() else "overlapped"
    return int(sum(exact.errors(operator, kernels=transport, path=path) for operator in exact.OPERATORS))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("transport", [BULK, ENGINE])
def test_serial_call_pairs_with_an_overlapped_one(ranks, where, transport):
    assert ranks(2, where).run(_overlap_on_one_rank, transport) == [0, 0]


def _with_norm(path, two_shots, dtype, m, n):
    """The last rank fuses no norm. Returns the bits of the sum."""
    x, w, scale = randn(m, 8, dtype=dtype), randn(8, n, dtype=dtype), randn(n + 1, dtype=dtype)[1:]
    residual = reduce(randn(n, m, dtype=dtype)).T
    how, total = settings(path=path), reduce(x.double() @ w.double())
    with mock.patch.object(packets, "takes_two_shots", return_value=two_shots):
        if dist.get_rank() == dist.get_world_size() - 1:
            hidden = matmul_reduce(x, w, "sum", how) + residual
        else:
            op = ops.MatmulAllReduceNorm(how, [x], [w], dtype, residual=residual, scale=scale, epsilon=0.5)
            hidden, normed = ops.call(op)
            assert_equal(normed, torch.rms_norm(hidden.double(), [n], scale.double(), 0.5).to(dtype))
    assert relative_error(hidden, total + residual) < 3 * torch.finfo(dtype).eps
    return hidden.contiguous().view(torch.uint8).cpu().numpy().tobytes()


@pytest.mark.parametrize(("size", "where"), PLACES)
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(("low latency", True, BF16, 3, 44), marks=pytest.mark.versions),
        ("low latency", False, torch.float32, 2, 300),
        ("low latency", False, torch.float16, 1, 8200),
        ("low latency", True, BF16, 1, 4096),
        ("low latency", True, BF16, 2, 7),
        ("overlapped", False, torch.float16, 3, 44),
        ("plain", False, torch.float32, 3, 6),
    ],
    ids=str,
)
def test_residual_and_norm_follow_an_all_reduce_on_any_path(ranks, size, where, case):
    assert len(set(ranks(size, where).run(_with_norm, *case))) == 1


def _reduce_special_values():
    x = torch.tensor([[float("nan")], [float("inf")], [-float("inf")], [0.0], [-1.0]]).to(randn(1).device, BF16)
    w = x.new_ones(1, 8)
    for two_shots, _ in itertools.product((False, True), range(2)):
        with mock.patch.object(packets, "takes_two_shots", return_value=two_shots), without_replays():
            total = matmul_reduce(x, w, "sum", settings(path="low latency"))
        torch.testing.assert_close(total, reduce(x @ w), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("size", "where"), PLACES[:2])
def test_no_value_is_taken_for_a_flag(ranks, size, where):
    ranks(size, where).run(_reduce_special_values)


def _fail_in_packets(trouble):
    group = dist.new_group()
    exact.errors("matmul_all_reduce", kernels="triton", group=group, path=Path.PACKETS)
    dist.barrier()
    leave_it_to_the_kernels(group)
    if trouble == "absent" and dist.get_rank() == 1:
        return None
    how = {"timeout_s": 0.3} if trouble == "absent" else {"rows": 4 + dist.get_rank()}
    with pytest.raises(PeerError) as caught:
        exact.errors("matmul_all_reduce", kernels="triton", group=group, path=Path.PACKETS, **how)
    return str(caught.value)


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [("absent", "rank 1 did not make the call"), ("other shape", "rank 1 made a different call")],
)
def test_packets_name_a_rank_that_is_absent_or_in_another_call(ranks, trouble, cause):
    assert cause in ranks(2).run(_fail_in_packets, trouble)[0]


@pytest.mark.parametrize(("path", "plain_calls"), [("plain", 1), ("low latency", 0), ("serial", 0)])
def test_only_the_plain_path_calls_the_group(fake_group, path, plain_calls):
    calls = calls_of(lambda: exact.run("all_gather_matmul", *exact.operands(0, 1, 8, 3), "triton", path=path))
    assert calls["_c10d_functional::all_gather_into_tensor"] == plain_calls
    assert calls["aten::mm"] == 1
