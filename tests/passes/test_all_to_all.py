"""All-to-alls fuse with the matmuls before or after them, and those that cannot are overlapped or explained."""

import contextlib
import functools
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import tpbackend
from tests.parity.comparing import assert_same, compare
from tests.support import ulysses
from tests.support.groups import plain_calls
from tests.support.programs import c10d, compile_program, observed, randn, wait, world
from tests.support.ranks import device
from tests.support.ulysses import as_dtensor, attention, attention_inputs, by_hand, exchange
from tpbackend.testing import Program, check_pass, programs
from tpbackend.testing.collectives import all_to_all

STRICT = {"strict": True, "passes": {"all_to_all": True}}
ON_GPU = pytest.mark.gpu


def _layer(name):
    if name == "experts":
        return ulysses.experts, ulysses.expert_inputs
    return attention({"by hand": by_hand, "dtensor": as_dtensor}[name]), attention_inputs


def _train(name, kernels, codegen):
    layer, inputs = _layer(name)
    torch.compiler.reset()
    return compare(layer, *inputs(), kernels=kernels, codegen=codegen, fuse="always", **STRICT).tally


@pytest.mark.parametrize(
    ("name", "size", "where", "kernels", "codegen"),
    [
        pytest.param("by hand", 3, "cpu", "aten", "eager", marks=pytest.mark.versions),
        pytest.param("experts", 3, "cpu", "aten", "eager", marks=pytest.mark.versions),
        pytest.param("by hand", 2, "cpu", "triton", "eager", marks=pytest.mark.slow),
        pytest.param("experts", 2, "cpu", "triton", "inductor", marks=pytest.mark.slow),
        pytest.param("dtensor", 2, "cpu", "aten", "inductor", marks=pytest.mark.slow),
        *(
            pytest.param(name, 2, "cuda", "auto", "inductor", marks=ON_GPU)
            for name in ("by hand", "dtensor", "experts")
        ),
    ],
)
def test_layer_fuses_every_all_to_all_forward_and_backward(ranks, name, size, where, kernels, codegen):
    count = 4 if name == "experts" else 8
    assert ranks(size, where).run(_train, name, kernels, codegen) == [(count, count)] * size


def _grow(name):
    """Returns the tally, the number of graphs that Dynamo made, and the plain collectives of a last step."""
    layer, make = _layer(name)
    torch.compiler.reset()
    counters.clear()

    def step(function, inputs):
        out = function(*inputs)
        return out, torch.autograd.grad(out.sin().sum(), inputs)

    compiled = compile_program(layer, dynamic=True, fuse="always")
    with observed() as seen:
        for sizes in [(7,), (11,)] if name == "experts" else [(3, 7), (5, 11)]:
            inputs = make(*sizes)
            assert_same(step(compiled, inputs), step(layer, inputs))
    return seen.tally, counters["stats"]["unique_graphs"], plain_calls(lambda: step(compiled, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("by hand", 8), ("experts", 4)])
def test_sizes_that_change_fuse_in_one_graph(ranks, name, count):
    assert ranks(2).run(_grow, name) == [((count, count), 1, 0)] * 2


def _rows_that_change():
    def program(x, w):
        return exchange(x @ w).relu(), exchange(x.sin()) @ w

    compiled, w = compile_program(program, dynamic=True), randn(8, 8)
    with observed() as seen:
        for rows in (6, 10):
            assert_same(compiled(x := randn(rows, 8), w), program(x, w))
    return seen.tally


def test_symbolic_rows_need_no_check_that_the_ranks_divide_them(ranks):
    assert ranks(2).run(_rows_that_change) == [(2, 2)] * 2


def _shuffled(x):
    return x.unflatten(-1, (2, -1)).mT.flatten(-2)


def _kept(x, w):
    product = x @ w
    return all_to_all(product, 2, 0), product


def _read_elsewhere(x, w):
    arrived = all_to_all(x, 1, 0)
    return arrived @ w, arrived.mT.sin(), arrived @ w.T


def _in_float8(x, w):
    sent = x.flatten(0, 1).to(torch.float8_e4m3fn).view(torch.uint8)
    arrived, scale = all_to_all(sent).view(torch.float8_e4m3fn), w[0, 0].abs() + 1
    return torch._scaled_mm(arrived, w.to(torch.float8_e4m3fn).T, scale, scale, out_dtype=torch.float32)


def _stacked(w):
    return torch.stack([w, w.T, w + 1])


# Each takes `[3, 6, 12]` and `[12, 12]`, on 3 ranks.
FUSED = {
    "rows of a product": lambda x, w: all_to_all(x @ w, 1, 0),
    "columns of a product": lambda x, w: all_to_all(x @ w, 2, 1),
    "q, k and v at once": lambda x, w: all_to_all((x @ w).unflatten(2, (2, 6)), 3, 1),
    "a shuffled product": lambda x, w: all_to_all(_shuffled(x @ w).mT, 2, 0),
    "a transposed product": lambda x, w: all_to_all(w @ x[0].T, 1, 0),
    "a scaled sum with a bias": lambda x, w: all_to_all(((x @ w + x.sin() @ w.T) / 2 + w[0]).bfloat16(), 2, 0),
    "a product that is kept": _kept,
    "a batch with a scale and biases": lambda x, w: all_to_all(x @ _stacked(w) * w[1] + x[:, :1] + w[0], 1, 0),
    "columns of a batch": lambda x, w: all_to_all(x @ _stacked(w), 2, 1),
    "a batch as an addend": lambda x, w: all_to_all(x @ _stacked(w) + x @ w, 1, 0),
    "rows that arrive": lambda x, w: all_to_all(x, 0, 1) @ w,
    "columns that arrive": lambda x, w: F.linear(all_to_all(x[..., :4], 1, 2), w, w[0]),
    "shuffled columns": lambda x, w: _shuffled(all_to_all(x[..., :4], 0, 2).unflatten(2, (3, 4))).flatten(2) @ w,
    "a right operand": lambda x, w: w[:, :6] @ all_to_all(x[0]),
    "a contraction": lambda x, w: all_to_all(x[0]).T @ w[:6],
    "alpha and beta": lambda x, w: torch.addmm(x[1], all_to_all(x[0]), w, alpha=2, beta=-1),
    "a matrix that is kept": _read_elsewhere,
    "a batch with biases": lambda x, w: torch.baddbmm(x[:, :1], all_to_all(x, 1, 1), _stacked(w), alpha=2),
    "a batch with one bias": lambda x, w: torch.baddbmm(w[0], all_to_all(x), _stacked(w)),
    "a batch with a residual": lambda x, w: torch.baddbmm(x, all_to_all(x), _stacked(w)),
    "float8 as bytes": _in_float8,
}


def _fuse_each(names):
    x, w = randn(3, 6, 12).round(), randn(12, 12).round()
    with torch.no_grad():
        tallies = {name: compare(FUSED[name], x, w, kernels="triton").tally for name in names}
    return [name for name, tally in tallies.items() if tally != (1, 1)]


@pytest.mark.parametrize("name", FUSED)
def test_any_proven_rearrangement_fuses(name):
    program = Program(FUSED[name], lambda: [torch.randn(3, 6, 12).round(), torch.randn(12, 12).round()], ranks=3)
    assert check_pass("all_to_all", program).rewritten == 1


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=ON_GPU)])
def test_kernels_take_layouts_and_the_epilogues_of_groups(ranks, where):
    names = [name for name in FUSED if re.search("batch with (a scale|biases|one)|of a batch|kept", name)]
    assert ranks(3, where).run(_fuse_each, names) == [[]] * 3


def _start(x, received, sent):
    return wait(c10d.all_to_all_single(x, received, sent, world()))


def _rank_order_reversed(x):
    return torch.cat(x.chunk(3)[::-1])


LEFT = {
    r"splits are uneven: it sends \[1, 2, 3\] rows, and receives \[2, 2, 2\]": (
        lambda x, w: _start(x[0] @ w, [2, 2, 2], [1, 2, 3]) @ w.T
    ),
    "no unfused matmul comes directly before or after it": lambda x, w: all_to_all(x),
    "does not come directly from a matmul": lambda x, w: all_to_all((x @ w).relu()),
    "not the matmul's whole result": lambda x, w: all_to_all((x @ w)[:, :3]),
    "the matmul's whole result": lambda x, w: all_to_all((x @ w * 2.0)[:, :3]),
    "does more than regroup the chunks": lambda x, w: _rank_order_reversed(all_to_all(x)) @ w,
    "does not read each element that arrives once": lambda x, w: all_to_all(x)[:2] @ w,
    "is not ready when the all-to-all starts": lambda x, w: (y := all_to_all(x[0])) @ y.sin().T,
    "is more than a bias": lambda x, w: all_to_all(x @ _stacked(w) + x),
    "right operand of a batch": lambda x, w: _stacked(w)[..., :6] @ all_to_all(x),
    "in pieces of 8 bytes": lambda x, w: all_to_all(x @ w[:, :6], 2, 0),
    "its dtype is torch.float64": lambda x, w: all_to_all(x.double()) @ w.double(),
}


@pytest.mark.usefixtures("fake_group")
class TestOnOneRank:
    def decide(self, program, **options):
        torch.compiler.reset()
        with observed() as compiled:
            compile_program(program, **options)(randn(3, 6, 12), randn(12, 12))
        return compiled.decisions

    @pytest.mark.parametrize("reason", LEFT)
    def test_what_cannot_fuse_says_why_and_passes_strict(self, reason):
        (decision,) = self.decide(LEFT[reason], kernels="triton", strict=True)
        assert (decision.kind, decision.outcome) == ("all_to_all", "left")
        assert re.search(reason, decision.reason)

    def test_strict_demands_the_fusion_from_whoever_names_the_pass(self):
        with pytest.raises(RuntimeError, match=r"(?s)strict=True.*splits are uneven"):
            self.decide(next(iter(LEFT.values())), **STRICT)

    def test_pass_that_is_switched_off_leaves_both_forms(self):
        def program(x, w):
            return all_to_all(x @ w), as_dtensor(x, 1, 0) @ w

        assert [each.outcome for each in self.decide(program, passes={"all_to_all": False}, strict=True)] == ["left"]

    def test_matmul_between_two_goes_to_the_one_that_has_no_other(self):
        for program in (lambda x, w: all_to_all(all_to_all(x @ w) @ w), lambda x, w: all_to_all(all_to_all(x) @ w) @ w):
            assert [each.outcome for each in self.decide(program)] == ["fused"] * 2

    def test_splits_that_depend_on_data_are_left(self):
        def program(x, w):
            sent = x[0, 0, :3].ge(-1e9).long().mul(2).tolist()
            return _start(x[0] @ w, sent, sent)

        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            assert "its splits depend on data" in self.decide(program)[0].reason

    def test_report_has_a_row_for_each_and_says_what_becomes_of_those_that_are_left(self):
        report = tpbackend.explain(attention(as_dtensor), *attention_inputs(learns=False, tables=True))
        assert {(row.kind, row.ranks, row.outcome) for row in report.rows} == {
            ("all_to_all", 3, outcome) for outcome in ("fused", "left")
        }
        assert sum(row.count for row in report.rows) == 4
        assert all("beside other matmuls" in row.fix for row in report.rows if row.outcome == "left")


def _generated(swap):
    block, inputs = attention(swap), attention_inputs(learns=False, tables=True)
    torch.compiler.reset()
    with observed():
        result, (source,) = run_and_get_code(compile_program(block, codegen="inductor", fuse="always"), *inputs)
    assert_same(result, block(*inputs))
    return ulysses.calls_in(source)


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize("swap", [by_hand, as_dtensor])
def test_exchange_of_a_rotated_q_runs_beside_the_matmuls_of_k_and_v(ranks, where, swap):
    expected = "mm start mm start matmul_all_to_all wait wait attention all_to_all_matmul"
    assert ranks(2, where).run(_generated, swap) == [expected] * 2


def _as_on_gpus(x, gather_dim, shard_dim, mesh, mesh_dim):
    return torch.ops._dtensor.shard_dim_alltoall(x, gather_dim, shard_dim, mesh.get_group(mesh_dim).group_name)


def _redistribute(**options):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device().type)

    def moved(x, source, target):
        return DTensor.from_local(x, mesh, [Shard(source)]).redistribute(placements=[Shard(target)]).to_local()

    def program(x, w):
        return moved(moved(x @ w, 1, 2).sin(), 2, 1) @ w.T

    inputs = [each.requires_grad_() for each in (randn(3, 5, 32), randn(32, 32) / 6)]
    on_cpu = mock.patch("torch.distributed.tensor.placement_types.shard_dim_alltoall", _as_on_gpus)
    torch.compiler.reset()
    with on_cpu if device().type == "cpu" else contextlib.nullcontext():
        return compare(program, *inputs, fuse="always", **options, **STRICT).tally


@pytest.mark.parametrize(
    ("where", "options"),
    [
        pytest.param("cpu", {}, marks=pytest.mark.versions),
        pytest.param("cpu", {"dynamic": True}, marks=pytest.mark.slow),
        pytest.param("cuda", {"codegen": "inductor"}, marks=ON_GPU),
    ],
)
def test_dtensor_from_one_sharded_dimension_to_another(ranks, where, options):
    assert ranks(2, where).run(functools.partial(_redistribute, **options)) == [(4, 4)] * 2


def test_drawn_programs_keep_their_values():
    summary = check_pass("all_to_all", programs(all_to_all=True), examples=30)
    assert summary.rewritten >= 10


@pytest.mark.parametrize(
    ("gradients", "dynamic", "examples"),
    [
        pytest.param(True, False, 30, marks=pytest.mark.slow),
        pytest.param(False, True, 40, marks=pytest.mark.exhaustive),
    ],
)
def test_drawn_programs_with_gradients_or_symbolic_sizes(gradients, dynamic, examples):
    drawn = programs(all_to_all=True, gradients=gradients)
    assert check_pass("all_to_all", drawn, examples=examples, dynamic=dynamic).rewritten >= examples / 4


def test_simulator_runs_dtensors_operator():
    program = Program(lambda x, w: as_dtensor(x @ w, 2, 1), lambda: [torch.randn(2, 3, 4), torch.randn(4, 6)], ranks=3)
    assert check_pass("all_to_all", program).rewritten == 1
