"""What `explain` says of each collective."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import tpbackend
from tests.report import models
from tests.report.models import EAGER, compile_layers, fused_outline, line_of, outline, stack
from tests.support import programs
from tests.support.programs import c10d, randn, wait, world

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("fake_group")


def gather(x):
    return wait(c10d.all_gather_into_tensor(x, 3, "0"))


def scatter(x):
    return wait(c10d.reduce_scatter_tensor(x, "sum", 3, "0"))


def explain(function, *inputs, **options):
    return tpbackend.explain(function, *inputs, options=EAGER | options)


@pytest.mark.versions
def test_layers_that_share_compiled_code_fold_forward_and_backward():
    model, x = stack(3)
    compile_layers(model, options=None)
    report = tpbackend.explain(model, x=x)
    assert outline(report) == fused_outline(3, "Stack.layers.*")
    assert {(row.group, row.ranks, row.bytes, row.file) for row in report.rows} == {(world(), 3, 288, models.__file__)}
    assert report.rows[0].code == "hidden = self.up(x).relu()"
    assert (report.summary, report.notes) == ("12 of 12 collectives fused.", ())


def test_compiled_layers_are_found_behind_a_method():
    class Trainer:
        def loss(self, x):
            return {"loss": self.model(x).sum()}

    trainer = Trainer()
    trainer.model, x = stack(2)
    compile_layers(trainer.model, options={**EAGER, "passes": {"all_gather_matmul": False}})
    with torch.no_grad():
        rows = tpbackend.explain(trainer.loss, x).rows
    assert [(row.module, row.outcome) for row in rows] == [
        ("Stack.layers.*.up", "in place"),
        ("Stack.layers.*.down", "fused"),
    ]


def test_layers_of_one_graph_fold_and_may_be_fake():
    model, x = stack(2, mode := FakeTensorMode())
    with mode:
        assert outline(explain(model, x)) == fused_outline(2, "Stack.layers.*")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tpbackend", "inductor", "aot_eager"])
def test_whole_compiled_model_is_explained_whatever_its_backend(backend):
    model, x = stack(2)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    report = tpbackend.explain(lambda x: {"loss": compiled(x).sum()}, x)
    assert outline(report) == fused_outline(2, "Stack.layers.*")
    assert [repr(backend) in note for note in report.notes] == [True] * (backend != "tpbackend")


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_that_a_checkpoint_runs_again_count_again(reentrant):
    model, x = stack(2)
    compile_layers(model)

    def run(x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    rows = tpbackend.explain(run, x).rows
    forward = [("forward", 2)] * 2 + [("inference", 2)] * 2 if reentrant else [("forward", 4)] * 2
    assert [(row.phase, row.count) for row in rows] == forward + [("backward", 2)] * 2
    assert all(parameter.grad is None for parameter in model.parameters())


def test_options_of_the_compiled_model_apply_unless_overridden_and_strict_does_not_raise():
    options = {**EAGER, "strict": True, "passes": {"all_gather_matmul": False}}
    compiled = torch.compile(lambda x, w: gather(x) @ w, backend="tpbackend", options=options)
    report = tpbackend.explain(compiled, randn(2, 4), randn(4, 4))
    assert [(row.outcome, row.fix) for row in report.rows] == [("in place", "switch the pass all_gather_matmul on")]
    assert "no backward" in report.notes[0]
    assert explain(compiled, randn(2, 4), randn(4, 4), passes={"all_gather_matmul": True}).rows[0].outcome == "fused"


def test_modules_of_pytorchs_own_are_named_and_placed_at_their_caller():
    model, x = stack(1)
    with torch.no_grad():
        rows = explain(torch.nn.Sequential(model.layers[0].up, torch.nn.ReLU(), model.layers[0].down), x).rows
    assert [(row.module, row.file) for row in rows] == [("Sequential.0", __file__), ("Sequential.2", __file__)]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="did you mean 'strict'"):
        explain(gather, randn(2), strikt=True)
    with pytest.raises(TypeError, match="a module or a function, not str"):
        explain("model")
    with pytest.raises(ValueError, match="lazy modules"):
        explain(torch.nn.LazyLinear(2), randn(2))


def test_left_collectives_say_why_and_what_to_change():
    def program(x, w):
        bent = gather(x).sin()
        y = (bent @ w).relu()
        z = scatter(y) * 2
        return programs.reduce(z @ w, "max") + 1, scatter(gather(z).double() @ w.double()) + 1, gather(x + 1).sum()

    rows = explain(program, randn(2, 4), randn(4, 4)).rows
    assert "no matmul reads its result directly" in rows[0].reason
    assert rows[0].fix.startswith("apply sin (sin.default) to each shard before the gather")
    assert rows[0].fix.endswith(f"(see test_explain.py:{line_of(program, '.sin()')})")
    assert rows[1].fix.startswith("none: what is sent comes from relu (relu.default)")
    fixes = [
        "none: the kernels only add",
        "multiply in one of bfloat16",
        "multiply in one of",
        "none: no unfused matmul",
    ]
    assert [row.fix[: len(fix)] for row, fix in zip(rows[2:], fixes, strict=True)] == fixes


def test_every_refusal_of_ours_has_a_fix():
    files = [
        file
        for folder in ("graph", "proofs", "pipeline", "passes")
        for file in (ROOT / "tpbackend" / folder).rglob("*.py")
    ]
    calls = [node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)]
    refusals = [call for call in calls if ast.unparse(call.func) in ("Refusal", "tg.Refusal")]
    assert len(refusals) > 40
    # This one is only compared with. `prove_partial` returns its reason with a fix.
    marker = "Refusal('its input does not come directly from a matmul that is still unfused')"
    assert [ast.unparse(call) for call in refusals if len(call.args) + len(call.keywords) < 2] == [marker]


@pytest.mark.versions
def test_collectives_that_a_break_parts_from_their_matmuls_name_it():
    def program(x, w):
        whole = gather(x)
        print(end="")
        product = whole @ w
        torch._dynamo.graph_break()
        return scatter(product)

    first, second = explain(program, randn(2, 4), randn(4, 4)).rows
    for row, call, cause in ((first, "print(", "print"), (second, "graph_break(", "graph_break")):
        place = f"test_explain.py:{line_of(program, call)}"
        assert place in row.graph_break
        assert cause in row.graph_break
        assert row.fix == f"remove the graph break at {place}, if a matmul lies beyond it"


@pytest.mark.versions
def test_collectives_outside_graphs_are_listed_with_the_cause():
    @torch.compiler.disable
    def hidden(x):
        dist.all_reduce(x)
        return x

    compiled = torch.compile(lambda x: hidden(x + 1) * 2, backend="tpbackend")

    def program(x):
        return compiled(gather(x))

    outer, inner = explain(program, randn(2, 4)).rows
    assert (outer.kind, outer.outcome, outer.bytes, outer.graph_break) == ("all_gather", "outside", 96, "")
    assert "not compiled" in outer.reason
    assert (inner.kind, inner.outcome, inner.line) == ("all_reduce", "outside", line_of(hidden, "all_reduce"))
    assert "disable" in inner.graph_break


@pytest.mark.versions
def test_function_that_dynamo_gives_up_on_is_listed_with_the_cause():
    def program(x):
        for _ in range(2):
            dist.all_reduce(x)
            print(end="")
        return x

    report = explain(program, randn(2))
    assert [(row.outcome, row.count) for row in report.rows] == [("outside", 2)]
    assert "print" in report.rows[0].graph_break
    assert f"test_explain.py:{line_of(program, 'print(')}" in report.rows[0].fix
    assert report.notes[0].startswith("Nothing was compiled: Dynamo gave up")


def test_backward_outside_graphs_points_to_the_forward_line():
    model, x = stack(2)
    with torch._dynamo.config.patch(disable=True):
        report = explain(model, x)
    assert outline(report) == [(*row[:5], "outside", ()) for row in fused_outline(2, "Stack.layers.*")]
    assert report.notes[0].startswith("Nothing was compiled: Dynamo is switched off")
    assert "switched off" in report.rows[0].reason


@pytest.mark.slow
def test_hooks_of_the_compiled_module_are_named_as_the_cause():
    model, x = stack(1)
    block = model.layers[0]
    block.up = torch.nn.Linear(6, 4)
    block.down = torch.nn.Linear(4, 6)
    block.register_forward_pre_hook(lambda module, inputs: gather(inputs[0]))
    block.compile(backend="tpbackend")
    (row,) = explain(block, x.detach()).rows
    assert "hooks" in row.graph_break
    assert "parent" in row.fix


def test_size_that_varies_is_marked_and_a_group_too_large_is_foreseen(fake_group):
    fake_group(size=16)
    x = randn(5, 4)
    torch._dynamo.mark_dynamic(x, 0)
    report = explain(lambda x, w: programs.gather(x) @ w, x, randn(4, 4))
    assert [(row.bytes, row.dynamic) for row in report.rows] == [(16 * 5 * 4 * 4, True)]
    assert [(row.outcome, "it has 16 ranks" in row.reason) for row in report.rows] == [("in place", True)]


@pytest.mark.slow
def test_example_explains_llama_70b(tmp_path):
    command = [sys.executable, ROOT / "examples" / "explain_70b.py", tmp_path / "report.html"]
    assert subprocess.check_output(command, text=True).startswith("640 of 642 collectives fused, 2 outside any graph.")
    assert (tmp_path / "report.html").read_text().count("<svg") == 4
