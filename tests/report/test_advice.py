"""The report's names are the user's, its advice keeps the program's values, and it says how much overlaps."""

import importlib
import json
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tpbackend
from tests.report.models import EAGER, compile_layers, stack
from tests.report.test_explain import explain, gather, scatter
from tests.support.programs import c10d, randn, reduce, wait
from tpbackend.pipeline.locations import plain_path
from tpbackend.report.rows import Row

pytestmark = pytest.mark.usefixtures("fake_group")


def test_no_move_is_advised_that_would_change_the_values():
    def program(x, w, q):
        largest = reduce((x @ w).amax(-1), "max")
        keys = gather(x + 1)[None, None]
        return largest + 1, F.scaled_dot_product_attention(q, keys, keys)[0, 0] @ w

    rows = explain(program, randn(6, 4), randn(4, 4), randn(1, 1, 6, 4)).rows
    assert [row.fix.partition(":")[0] for row in rows] == ["none", "none"]
    assert "amax" in rows[0].fix


def test_advised_moves_keep_the_values_and_let_it_fuse():
    x, w, order = randn(6, 4), randn(4, 4), torch.randperm(6)
    rows = explain(lambda: (scatter((x @ w)[order]) + 1, gather(x).sin() @ w)).rows
    assert rows[0].fix.startswith("apply index (index.Tensor) to an operand of the matmul")
    assert rows[1].fix.startswith("apply sin (sin.default) to each shard before the gather")
    torch.testing.assert_close(x[order] @ w, (x @ w)[order])
    rows = explain(lambda: (scatter(x[order] @ w) + 1, gather(x.sin()) @ w)).rows
    assert [row.outcome for row in rows] == ["fused", "fused"]


def test_advice_on_a_backward_says_that_autograd_wrote_it():
    rows = explain(lambda x, w: scatter((x @ w).sin()), randn(6, 4).requires_grad_(), randn(4, 4)).rows
    assert [(row.phase, "autograd writes this graph" in row.fix) for row in rows] == [
        ("forward", False),
        ("backward", True),
    ]


def test_no_pass_is_named_that_does_not_exist_or_would_not_help():
    def program(x):
        return gather(x) + 1, wait(c10d.broadcast(x + 1, 0, "0"))

    passes = {"all_gather_matmul": False, "collective_inplacing": False}
    gathered, broadcast = explain(program, randn(2, 4), passes=passes).rows
    assert gathered.fix == "switch the pass all_gather_matmul on, if a matmul is beside it"
    assert broadcast.reason == "broadcast has no fused form"
    assert broadcast.fix.startswith("none")


def test_eager_collectives_that_compiling_would_not_help_get_no_advice():
    model, x = stack(1)
    compile_layers(model)
    model.head = fully_shard(nn.Linear(6, 6), mesh=init_device_mesh("cpu", (3,)))

    def program(x):
        dist.broadcast(x, 0)
        return model.head(model(x))

    rows = [row for row in tpbackend.explain(program, x.detach()).rows if row.outcome == "outside"]
    assert {row.kind for row in rows} == {"broadcast", "all_gather", "reduce_scatter"}
    assert all(row.fix.startswith("none") for row in rows)


class AdaptedLinear(nn.Module):
    """As peft builds it."""

    def __init__(self):
        super().__init__()
        self.base_layer = nn.Linear(4, 8, bias=False)
        self.lora_A = nn.ModuleDict({"default": nn.Linear(4, 8, bias=False)})

    def forward(self, x):
        return self.base_layer(x) * self.lora_A["default"](x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = AdaptedLinear(), nn.Linear(8, 4, bias=False)

    def forward(self, x, bias):
        return scatter(self.down(self.up(gather(x))) + bias)


@pytest.mark.versions
def test_adapters_and_a_linear_that_inductor_folds_have_their_layers_names():
    with torch.no_grad():
        report = tpbackend.explain(Layer(), randn(2, 4), randn(4))
    assert [row.fused_with for row in report.rows] == [("up.base_layer", "up.lora_A.default"), ("down",)]
    assert any(node.name == "addmm_default" for node in report._drawings[0].record.before)
    assert "addmm" not in report.to_json()


def test_paths_have_none_of_dynamos_steps():
    assert plain_path("L['self'].__dict__['_modules']['base_model'].layers[0]") == "self.base_model.layers.0"
    assert plain_path("L['fn'].__closure__[1].cell_contents.__self__.up") == "fn.up"


def test_share_of_the_work_that_overlaps_is_in_all_three_forms(tmp_path):
    def program(x, small, large):
        whole = gather(x)
        return whole @ small, whole.T @ large

    report = explain(program, randn(2, 4), randn(4, 2), randn(6, 6))
    assert [(row.outcome, row.overlap) for row in report.rows] == [("fused", 0.25)]
    report.save(tmp_path / "report.html")
    assert "25% of the matmuls' work" in str(report)
    assert "25% of the matmuls" in (tmp_path / "report.html").read_text()
    assert json.loads(report.to_json())["rows"][0]["overlap"] == 0.25


def test_share_counts_the_terms_that_stay_but_not_the_matmuls_that_others_take():
    def program(x, wide, narrow, w):
        shared = wide @ w
        return scatter(shared + narrow @ w[:2]), shared, scatter(gather(x) @ w + wide @ (w + 1))

    rows = explain(program, randn(2, 6), randn(6, 6), randn(6, 2), randn(6, 4)).rows
    assert [(row.kind, row.overlap) for row in rows] == [
        ("reduce_scatter", 0.25),
        ("all_gather", 1),
        ("reduce_scatter", 1),
    ]


def test_row_that_was_saved_without_a_share_opens():
    report = tpbackend.explain(lambda x, w: gather(x) @ w, randn(2, 4), randn(4, 4), options=EAGER)
    (saved,) = json.loads(report.to_json())["rows"]
    del saved["overlap"]
    assert Row(**saved).overlap is None
    assert f"fused with {report.rows[0].fused_with[0]} [1]" in str(tpbackend.Report((Row(**saved),)))


EXPERT_LAYER = """import torch
import torch.distributed as dist
def dispatch(tokens, counts):
    received = torch.empty_like(counts)
    dist.all_to_all_single(received, counts)
    return tokens[: counts.tolist()[0]] + 1
"""


@pytest.mark.parametrize(("package", "is_replaceable"), [("torchtitan", True), ("own_model", False)])
def test_only_the_frameworks_expert_layers_are_pointed_to_their_replacement(
    tmp_path, monkeypatch, package, is_replaceable
):
    (source := tmp_path / package / "token_dispatcher.py").parent.mkdir()
    source.write_text(EXPERT_LAYER)
    monkeypatch.syspath_prepend(source.parent)
    monkeypatch.delitem(sys.modules, source.stem, raising=False)
    dispatch = importlib.import_module(source.stem).dispatch
    for function in (dispatch, torch.compiler.disable(dispatch)):
        (row,) = explain(lambda *inputs, f=function: f(*inputs), randn(4, 4), torch.ones(3, dtype=torch.long)).rows
        assert (row.kind, "tpbackend.parallel.replace_experts(model)" in row.fix) == ("all_to_all", is_replaceable)
