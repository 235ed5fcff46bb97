"""The report on a running job, also when its graphs come from a cache."""

import importlib.util
import os

import pytest
import torch
from torch._dynamo.utils import counters

import tpbackend
from tests.report.models import EAGER, compile_layers, fused_outline, outline, stack
from tests.support.programs import gather, randn
from tests.support.ranks import Ranks
from tpbackend.pipeline.locations import Location, Program
from tpbackend.runtime import journal


def test_layers_that_share_compiled_code_count_once_each_however_many_steps(fake_group):
    assert tpbackend.last_report().notes[0].startswith("Nothing was compiled")
    model, x = stack(3)
    compile_layers(model)
    for _ in range(2):
        model(x).sum().backward()
    tpbackend.decisions(clear=True)
    assert outline(tpbackend.last_report()) == fused_outline(3, "Block")
    torch.compiler.reset()
    assert not tpbackend.last_report().rows


def test_fallback_at_run_time_is_shown_and_sizes_fold(fake_group, monkeypatch):
    monkeypatch.setattr("tpbackend.runtime.groups.MAX_SLOT_BYTES", 0)
    compiled = torch.compile(lambda x, w: gather(x) @ w, backend="tpbackend", dynamic=True, options=EAGER)
    for rows in (2, 3, 5):
        compiled(randn(rows, 4), randn(4, 4))
    for rows in (2, 3):
        journal.note(
            journal.Event("0", "matmul_all_reduce", f"matmul_all_reduce of [{rows}]", "plain", f"saves {rows}.5 us")
        )
    report = tpbackend.last_report()
    assert [row.outcome for row in report.rows] == ["fused"]
    assert [(call.path, call.fallback, call.count) for call in report.calls] == [
        ("plain", True, 3),
        ("plain", False, 2),
    ]
    assert "a workspace has 0 at most" in str(report)
    assert "saves 3.5 us" in str(report)


def test_cached_location_that_cannot_be_placed_in_the_program_is_dropped():
    programs = [Program(torch.fx.symbolic_trace(function)) for function in (lambda x: x.sin(), lambda x: x.cos())]
    old, new = Location(file="old.py", line=1), Location(file="new.py", line=2)
    programs[0].locations = [new]
    assert [program.present(old, 0, programs[0].digest) for program in programs] == [new, Location()]


def _step(cache, source, autograd_cache):
    """Which caches served the graphs, and the report."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    specification = importlib.util.spec_from_file_location("edited", source)
    specification.loader.exec_module(edited := importlib.util.module_from_spec(specification))
    torch.compiler.reset()
    counters.clear()
    options = {"strict": True}
    with torch._functorch.config.patch(enable_autograd_cache=autograd_cache):
        torch.compile(edited.program, backend="tpbackend", options=options)(*edited.inputs()).backward(randn(4, 4))
        hits = counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"]
        report = tpbackend.last_report()
        # What is cached without `strict` must not serve a compilation with it.
        unfused = {"passes": {"all_gather_matmul": False}}
        torch.compile(edited.program, backend="tpbackend", options=unfused)(*edited.inputs(False))
        with pytest.raises(Exception, match="strict=True, but"):
            torch.compile(edited.program, backend="tpbackend", options=options | unfused)(*edited.inputs(False))
    return hits, report


PROGRAM = """import torch
c10d = torch.ops._c10d_functional
def program(x, w):
    whole = c10d.wait_tensor(c10d.all_gather_into_tensor(x, 1, "0"))
    return whole @ w
def inputs(grad=True):
    return torch.ones(4, 4, requires_grad=grad), torch.ones(4, 4)
"""


@pytest.mark.slow
def test_cache_hits_in_a_new_process_give_the_same_report_at_todays_lines(tmp_path):
    results = []
    for moved, jobs in ((0, [True]), (10, [True, False])):
        source = tmp_path / f"moved_by_{moved}.py"
        source.write_text("\n" * moved + PROGRAM)
        pool = Ranks(1)
        try:
            results += [(source, moved, *pool.run(_step, str(tmp_path / "cache"), source, job)[0]) for job in jobs]
        finally:
            pool.close()
    assert [hits for _, _, hits, _ in results] == [(0, 0), (2, 1), (2, 0)]
    for source, moved, _, report in results:
        matmuls = (f"mm at {source.name}:{moved + 5}",)
        assert [(row.phase, row.kind, row.file, row.line, row.fused_with) for row in report.rows] == [
            ("forward", "all_gather", str(source), moved + 4, matmuls),
            ("backward", "reduce_scatter", str(source), moved + 4, matmuls),
        ]
        report.save(tmp_path / "page.html")
        assert (tmp_path / "page.html").read_text().count("<svg") == 4
