"""Inductor's cache serves a graph only to the same options and the same passes."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters

import tpbackend
from tests.support.plugins import install, pass_source
from tests.support.programs import gather, randn
from tests.support.ranks import Ranks
from tpbackend.pipeline.plugins import source_digest


def _compile(folder, options, plugins=None):
    """Whether the cache served the graphs, their decisions, and a number that they computed."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    sys.path.append(plugins or folder)
    sys.dont_write_bytecode = True
    torch.compiler.reset()
    counters.clear()
    x = torch.ones(4, 4, requires_grad=True)
    result = torch.compile(lambda x: gather(x.detach()) @ x, backend="tpbackend", options=options)(x)
    result.backward(randn(4, 4))
    hit = counters["inductor"]["fxgraph_cache_miss"] == 0 < counters["inductor"]["fxgraph_cache_hit"]
    return hit, [decision.outcome for decision in tpbackend.decisions(clear=True)], result[0, 0].item()


def _in_new_process(*jobs):
    pool = Ranks(1)
    try:
        return [pool.run(_compile, *job)[0] for job in jobs]
    finally:
        pool.close()


@pytest.mark.slow
@pytest.mark.versions
def test_hit_keeps_its_decisions_and_a_changed_option_misses(tmp_path):
    changes = [{"kernels": "triton"}, {"timeout_s": 5}, {"strict": True}, {"fuse": "always"}, {"verify": True}]
    assert _in_new_process((str(tmp_path), {})) == [(False, ["fused"], 4)]
    jobs = [(str(tmp_path), options) for options in ({}, {"passes": {"all_gather_matmul": False}}, *changes)]
    assert _in_new_process(*jobs) == [(True, ["fused"], 4), (False, ["in place"], 4), *[(False, ["fused"], 4)] * 5]


MULTIPLY_AGAIN = """
from . import helper
if context.phase == "forward":
    output, x = graph.output_node(), next(iter(graph.nodes))
    result = output.args[0][0]
    for _ in range(helper.TIMES):
        result = tpbackend.graph.emit(output, torch.ops.aten.mm.default, result, x)
    output.args = ((result, *output.args[0][1:]),)
"""


@pytest.mark.slow
def test_edit_to_a_plugins_helper_misses(tmp_path):
    install(tmp_path, "extra", pass_source("again", "SCHEDULE", MULTIPLY_AGAIN))
    seen = []
    for times in (1, 1, 2):
        (tmp_path / "extra" / "helper.py").write_text(f"TIMES = {times}\n")
        seen += _in_new_process((str(tmp_path / "cache"), {}, str(tmp_path)))
    assert seen == [(False, ["fused"], 16), (True, ["fused"], 16), (False, ["fused"], 64)]


def test_edit_to_any_of_our_own_files_changes_the_key(tmp_path, monkeypatch):
    for folder in ("tpbackend", "passes", "triton_kernels"):
        shutil.copytree(Path(__file__).parents[1] / folder, tmp_path / folder, symlinks=True)
    monkeypatch.setitem(sys.modules, "our_copy", SimpleNamespace(__path__=[tmp_path / "tpbackend"]))
    edited, digests = ["passes/wait_insertion.py", "tpbackend/graph/index_map.py", "triton_kernels/device/tiles.py"], []
    for name in (None, None, *edited):
        if name:
            (tmp_path / name).write_text((tmp_path / name).read_text() + "# edited\n")
        digests.append(source_digest.__wrapped__("our_copy"))
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4
