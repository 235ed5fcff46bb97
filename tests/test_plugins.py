import importlib
import sys

import pytest

from tests.support.plugins import install, pass_source
from tests.support.programs import compile_program, gather, observed, randn
from tpbackend.plugins import discover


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
    names = " ".join(found.rewrite.name for found in discover())
    assert names == (
        "wait_insertion merge_collectives all_gather_matmul matmul_reduce_scatter matmul_all_reduce "
        "alpha zeta order collective_inplacing"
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
    ],
)
def test_broken_plugin_is_named(plugin, source, message):
    plugin("faulty", source)
    with pytest.raises((ImportError, TypeError, ValueError), match=message) as caught:
        discover()
    assert "'faulty'" in str(caught.value)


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
