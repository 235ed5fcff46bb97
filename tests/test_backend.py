"""How the backend sits on top of Inductor."""

import re
import sys

import pytest
import torch
from torch._inductor import config, lowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import run_and_get_code

import tpbackend
from tests.support.programs import (
    assert_equal,
    c10d,
    check,
    compile_program,
    gather,
    observed,
    randn,
    scatter,
    wait,
    world,
)

pytestmark = pytest.mark.versions


def _code(function, *inputs):
    torch.compiler.reset()
    with observed():
        result, codes = run_and_get_code(function, *inputs)
    lines = (line for code in codes for line in code.splitlines())
    return result, [line for line in lines if not line.lstrip().startswith("#")]


def test_model_without_a_process_group_compiles_as_under_inductor():
    def model(x, w):
        return x @ w @ w

    inputs = torch.randn(4, 4), torch.randn(4, 4)
    ours, theirs = (_code(torch.compile(model, backend=name), *inputs) for name in ("tpbackend", "inductor"))
    assert ours[1] == theirs[1] != []
    assert torch.equal(ours[0], theirs[0])


def _settings_seen(program, **arguments):
    seen = []

    def after_padding(graph):
        seen.append(config.shape_padding)

    def before_our_passes(graph):
        unfused = bool(graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default))
        seen.extend([config._micro_pipeline_tp, config.coordinate_descent_tuning, unfused])

    spies = {"joint_custom_post_pass": after_padding, "post_grad_custom_post_pass": before_our_passes}
    with config.patch(**spies, _micro_pipeline_tp=True), observed():
        torch.compile(program, backend="tpbackend", **arguments)(randn(4, 4))
    assert config.shape_padding
    return seen


@pytest.mark.usefixtures("fake_group")
def test_users_post_pass_runs_first_and_only_graphs_with_collectives_lose_shape_padding():
    assert _settings_seen(lambda x: gather(x) @ x) == [False, False, False, True]
    assert _settings_seen(lambda x: x @ x) == [True, False, False, True]


@pytest.mark.usefixtures("fake_group")
@pytest.mark.parametrize(
    "arguments",
    [
        {"mode": "max-autotune-no-cudagraphs"},
        {"options": {"mode": "max-autotune-no-cudagraphs", "strict": True}},
        {"options": {"coordinate_descent_tuning": True}},
    ],
)
def test_inductors_mode_and_options_pass_through(arguments):
    assert _settings_seen(lambda x: gather(x) @ x, **arguments) == [False, False, True, True]


@pytest.mark.usefixtures("fake_group")
def test_fused_and_plain_collectives_keep_their_order_in_generated_code():
    def program(x):
        early = gather(x) @ x
        largest = wait(c10d.all_reduce(x @ x, "max", world()))
        return scatter(x.repeat(3, 1) @ x) @ largest, early

    _, code = _code(compile_program(program, codegen="inductor"), randn(4, 4))
    calls = re.findall(r"^ +(?:buf\d+ = )?torch\.ops\.\w+\.(all_\w+|matmul_\w+)", "\n".join(code), re.MULTILINE)
    assert calls == ["all_gather_matmul", "all_reduce_", "matmul_reduce_scatter"]


def _raw_training_step():
    class Linear(torch.autograd.Function):
        """Sequence parallelism written by hand, as Megatron does."""

        @staticmethod
        def forward(context, x, w):
            whole = gather(x)
            context.save_for_backward(whole, w)
            return whole @ w

        @staticmethod
        def backward(context, gradient):
            whole, w = context.saved_tensors
            return scatter(gradient @ w.T), whole.T @ gradient

    def step(linear):
        return torch.autograd.grad(linear(*inputs), inputs, gradient)

    inputs, gradient = (randn(4, 8).requires_grad_(), randn(8, 6).requires_grad_()), randn(8, 6)
    with observed() as compiled:
        assert_equal(step(compile_program(lambda x, w: Linear.apply(x, w), codegen="inductor")), step(Linear.apply))
    return [(decision.phase, decision.outcome) for decision in compiled.decisions]


def test_hand_written_backward_fuses(ranks):
    assert ranks(2).run(_raw_training_step) == [[("forward", "fused"), ("backward", "fused")]] * 2


@pytest.mark.usefixtures("fake_group")
def test_rename_in_dynamos_internals_costs_only_the_reports_graph_breaks(monkeypatch):
    monkeypatch.setitem(sys.modules, "tpbackend.report.breaks", None)  # as if its imports failed
    assert check(lambda x, w: gather(x) @ w, randn(2, 4), randn(4, 4)).outcomes == ["fused"]
    assert [row.outcome for row in tpbackend.last_report().rows] == ["fused"]


@pytest.mark.versions
@pytest.mark.usefixtures("fake_group")
def test_inductor_is_patched_only_while_it_compiles_a_graph_of_ours():
    def patched():
        planned = lowering.lowerings[c10d.all_gather_into_tensor_out.default]
        return [each.__module__.startswith("tpbackend") for each in (Scheduler.process_grouped_nodes, planned)]

    def look(nodes):
        during.append(patched())
        return nodes

    during, x = [], randn(3, 3)
    with observed(), torch._inductor.config.patch(_post_fusion_custom_pass=look):
        torch.compile(lambda x: (gather(x), x @ x), backend="tpbackend")(x)
        torch.compile(lambda x: (gather(x), x @ x @ x))(x)
    assert [*during, patched()] == [[True, True], [False, False], [False, False]]
