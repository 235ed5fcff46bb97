"""What tpbackend makes of a plugin's `FusedOp`."""

import importlib
import sys

import pytest
import torch
import torch.distributed as dist

import tpbackend
from tests.support.groups import logged_warnings, new_group, plain_calls
from tests.support.operators import matmul_reduce, matmul_scatter, settings
from tests.support.plugins import install
from tests.support.programs import assert_equal, compile_program, randn, reduce
from tests.test_install import ROOT

MAXIMUM = (ROOT / "examples" / "plugin" / "fused_max.py").read_text()


@pytest.fixture
def maximum(tmp_path, monkeypatch, fake_group):
    """Installs the example's operator, with one edit, and returns its result on the fake group."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tpbackend.ops.dispatch, "_declared", dict(tpbackend.ops.dispatch._declared))

    def run(old="", new=""):
        name = f"max_{tmp_path.name[-12:]}"
        install(tmp_path, "edited", MAXIMUM.replace(old, new).replace('"all_reduce_max"', repr(name)))
        importlib.invalidate_caches()
        return compile_program(lambda x: reduce(x, "max"), verify=False)(torch.arange(4.0))

    yield run
    sys.modules.pop("edited", None)


def test_report_and_cost_model_read_the_declaration(maximum):
    assert maximum().tolist() == [0, 1, 2, 3]
    report = tpbackend.last_report()
    assert [(row.outcome, "µs" in row.estimate) for row in report.rows] == [("fused", True)]
    assert any(call.call.startswith("max_") for call in report.calls)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(self.x.numel(),), self", "(1,), self", r"describes an all_reduce \(max\) of 1 .* replaces an .* of 4 "),
        ("    x: torch.Tensor\n", "    x: dict\n", "operand 'x' of AllReduceMax must have one of the types"),
        (
            "return [AllReduceMax]",
            "return [FuseMax]",
            "of package 'edited' must be a subclass of tpbackend.ops.FusedOp",
        ),
        ('"all_reduce_max"', '"matmul_all_reduce"', "both declare the operator 'matmul_all_reduce'"),
    ],
)
def test_faulty_declaration_is_named(maximum, old, new, message):
    with pytest.raises(Exception, match=message):
        maximum(old, new)


def _within_a_bound(kernels):
    """An all-reduce and a scatter of 2 MiB, where a call may take one."""
    group, x, w = new_group(), randn(1024, 4), randn(4, 512)
    how = settings(kernels, group=group.group, workspace_mib=1.0, path="serial")
    expected = group.reduce(x @ w)
    with logged_warnings() as warnings:
        assert_equal(matmul_reduce(x, w, "sum", how), expected)
        assert_equal(matmul_scatter([x[None]], [w], "sum", how)[0], expected.chunk(2)[dist.get_rank()])
        plain = plain_calls(lambda: matmul_reduce(x, w, "sum", how))
    return (
        plain,
        [each.slot_bytes for each in group.state.workspaces],
        ["workspace_mib is 1" in each for each in warnings],
    )


@pytest.mark.parametrize(
    ("where", "kernels", "expected"),
    [("cpu", "aten", (1, [], [True])), pytest.param("cuda", "auto", (0, [1 << 20], []), marks=pytest.mark.gpu)],
)
def test_workspace_mib_bounds_the_workspace_by_slices_or_by_the_plain_collective(ranks, where, kernels, expected):
    assert ranks(2, where).run(_within_a_bound, kernels) == [expected] * 2
