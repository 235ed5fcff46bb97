import importlib
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.support.plugins import install, pass_source
from tests.support.programs import check, compile_program, gather, observed, randn, scatter
from tpbackend.pipeline.plugins import discover


@pytest.fixture
def plugin(tmp_path, monkeypatch, fake_group):
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def add(package, source):
        install(tmp_path, package, source)
        importlib.invalidate_caches()
        names.append(package)

    yield add
    for name in names:
        sys.modules.pop(name, None)


def test_passes_run_by_stage_then_built_ins_then_name(plugin):
    plugin("first", pass_source("zeta", "FUSE"))
    plugin("second", pass_source("alpha", "FUSE"))
    plugin("third", pass_source("order", "SCHEDULE"))
    names = " ".join(found.rewrite.name for found in discover() if "." not in found.rewrite.name)
    assert names == (
        "fill_empty_pads replace_async_tp wait_insertion merge_collectives all_gather_matmul matmul_reduce_scatter "
        "matmul_all_reduce all_to_all alpha zeta overlap_scheduling order collective_inplacing copy_shared_inputs"
    )


DROP_CLONES = """
for node in graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
    tpbackend.graph.replace(node, node.args[0])
"""


@pytest.mark.parametrize("on", [True, False])
def test_plugin_is_switched_like_a_built_in(plugin, on):
    plugin("extra", pass_source("drop_clones", body=DROP_CLONES))
    with observed() as compiled:
        compile_program(lambda x: x.clone().sin(), passes={"drop_clones": on})(randn(4))
    assert compiled.operators == (["sin"] if on else ["clone", "sin"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pass_source("wait_insertion"), "both define the pass 'wait_insertion'"),
        ("import no_such_module", "no_such_module"),
        (pass_source("x").replace("[Rewrite()]", "[Rewrite]"), "must be an object with a name"),
        (pass_source("x").replace("[Rewrite()]", "Rewrite()"), "must return a list"),
        (pass_source("x").replace("[Rewrite()]", "1 / 0"), "failed: ZeroDivisionError"),
        (pass_source("x").replace("tpbackend_passes", "tpbackend_pases"), "unknown hook 'tpbackend_pases'"),
        (pass_source("x").replace("tpbackend_passes()", "tpbackend_passes(options)"), "options"),
    ],
)
def test_broken_plugin_is_named(plugin, source, message):
    plugin("faulty", source)
    with pytest.raises((ImportError, RuntimeError, TypeError, ValueError), match=message) as caught:
        discover()
    assert "'faulty'" in str(caught.value)


def test_plugin_whose_hook_is_not_marked_gets_a_warning(plugin):
    plugin("silent", pass_source("x").replace("@tpbackend.hookimpl", ""))
    with pytest.warns(UserWarning, match="of package 'silent' has no function tpbackend_passes marked with"):
        discover()


FIND = "def find(name): return next(node for node in graph.nodes if name in node.name)\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "failed on the inference graph: ZeroDivisionError"),
        ("tpbackend.graph.replace(find('wait'), find('wait').args[0])", "is never waited for"),
        ("find('sin').args = find('wait').args; find('sin').append(find('wait'))", "is read before its wait"),
        ("find('sin').append(find('wait'))", "before it has been defined"),
        ("find('sin').args = (find('arg'),)", "but is recorded as"),
        ("del find('sin').meta['val']", "has no fake value"),
        ("find('sin').target = torch.ops.aten.sin_.default", "writes to memory before the MUTATE stage"),
        ("find('output').args = ((find('arg'),),)", "the graph returns"),
    ],
)
def test_pass_that_breaks_the_graph_is_named(plugin, body, message):
    plugin("faulty", pass_source("vandal", "SCHEDULE", FIND + body))
    with pytest.raises(Exception, match=f"pass 'vandal' of package 'faulty' .*{message}"):
        compile_program(lambda x: gather(x).sin())(randn(4))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tpbackend.graph.replace(find('wait'), find('wait').args[0])", "is never waited for"),
        ("find('sin').append(find('wait'))", "before it has been defined"),
        ("find('sin').args = (find('arg'),)", "the graph returns"),
        ("find('sin').target = torch.ops.aten.mm.default", "cannot run on its arguments"),
    ],
)
def test_plugin_that_breaks_the_graph_is_named_without_verify(plugin, body, message):
    plugin("faulty", pass_source("vandal", "SCHEDULE", FIND + body))
    with pytest.raises(Exception, match=f"pass 'vandal' of package 'faulty' broke .*{message}"):
        compile_program(lambda x: gather(x).sin(), verify=False)(randn(4))


def test_plugin_need_not_give_its_nodes_fake_values_without_verify(plugin):
    body = "with graph.inserting_before(find('all_gather')):\n"
    body += "    find('all_gather').update_arg(0, graph.call_function(torch.ops.aten.neg.default, (find('arg'),)))"
    plugin("plain_fx", pass_source("negate", "NORMALIZE", FIND + body))
    x, w = randn(4, 4), randn(4, 4)
    with observed() as compiled:
        result = compile_program(lambda x, w: gather(x) @ w, verify=False)(x, w)
    assert compiled.outcomes == ["fused"]
    torch.testing.assert_close(result, -x.repeat(3, 1) @ w)


# A plugin that knows only plain products, and replaces them with operators of its own.
PLAIN_FUSIONS = """
from tpbackend.graph import Kind, Refusal, collectives, emit, prove_consumers, prove_producers, replace
aten, c10d = torch.ops.aten, torch.ops._c10d_functional

def swap(at, tensor):
    swapped = emit(at, aten.permute.default, tensor, [1, 0, 2])
    return emit(at, aten.clone.default, swapped, memory_format=torch.contiguous_format)

def call(collective, tensor):
    at = collective.node
    return swap(at, emit(at, c10d.wait_tensor.default, emit(at, at.target, swap(at, tensor), *at.args[1:])))

for gather in collectives(graph, Kind.ALL_GATHER):
    if not isinstance(proof := prove_consumers(gather), Refusal) and proof.is_plain:
        proof = dataclasses.replace(proof, uses=proof.uses[:1])
        assert proof.gather == gather and len(proof.shard.shape) == 3
        (matmul,), keep, whole = proof.matmuls, proof.read_elsewhere, call(gather, proof.prepare())
        assert matmul.right < gather.node
        rows = emit(gather.node, aten.reshape.default, whole, [-1, whole.meta["val"].shape[2]])
        product = emit(gather.node, aten.mm.default, rows, matmul.right)
        replace(matmul.node, emit(matmul.node, aten.add.Tensor, product, matmul.addend or 0))
        context.fused(gather, "by the plugin")
        proof.remove_gather(rows if keep else None)
for scatter in collectives(graph, Kind.REDUCE_SCATTER):
    if not isinstance(proof := prove_producers(scatter), Refusal) and proof.is_plain:
        assert proof.scatter == scatter and proof.outer == 2 and proof.result
        first, second = (
            emit(scatter.node, aten.matmul.default, left, matmul.right)
            for left, matmul in zip(proof.prepare(), proof.matmuls)
        )
        context.fused(scatter, "by the plugin")
        proof.replace_scatter(call(scatter, emit(scatter.node, aten.add.Tensor, first, second)))
"""


def _with_plain_fusions(folder):
    def program(x, w):
        whole = gather(x, 1)
        hidden = F.linear(whole, w * 2, w[0]) * (whole @ w)
        plain = scatter(hidden @ w + hidden.sin() @ w.T, 1)
        alpha = torch.addmm(w[0], gather(x.sin()).view(-1, 8), w, alpha=2)
        return plain, alpha, F.linear(x, gather(w.T)), scatter(F.linear(hidden, w, w[0]), 1)

    with mock.patch.object(sys, "path", [folder, *sys.path]):
        off = {"all_gather_matmul": False, "matmul_reduce_scatter": False}
        compiled = check(program, randn(2, 4, 8), randn(8, 8), passes=off)
    del sys.modules["plain"]
    return ["by the plugin" in decision.reason for decision in compiled.decisions[:5]]


def test_a_plugin_puts_its_own_operators_in_from_plain_proofs(ranks, tmp_path):
    install(tmp_path, "plain", pass_source("plain_fusions", "FUSE", PLAIN_FUSIONS))
    assert ranks(2).run(_with_plain_fusions, str(tmp_path)) == [[True, True, False, False, False]] * 2
