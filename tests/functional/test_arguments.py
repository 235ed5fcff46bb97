"""What the functions take, what they refuse, and what the report says of them. The group is fake."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

import tpbackend
from tests.functional.support import ALWAYS
from tests.support.programs import assert_equal, calls_of, start_gather
from tpbackend.cost import model, rates
from tpbackend.functional import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter, running
from tpbackend.report import history

pytestmark = pytest.mark.usefixtures("fake_group")

X, W = torch.ones(2, 3, 4), torch.ones(4, 5)
X8, W8 = X.to(torch.float8_e4m3fn), W.to(torch.float8_e4m3fn)
FUNCTIONS = (all_gather_matmul, matmul_reduce_scatter, matmul_all_reduce)
REFUSED = [
    ({"x": 3}, "x must be a tensor, not int"),
    ({"x": torch.ones(())}, "x must have at least one dimension"),
    ({"x": X.long()}, "x is torch.int64"),
    ({"x": X.to_sparse()}, "x must be a dense tensor"),
    ({"weight": None}, "weight must be a tensor"),
    ({"weight": W.T}, r"weight is \[5, 4\], and must be \[4, n\].*pass weight.T"),
    ({"weight": W[None]}, r"weight is \[1, 4, 5\]"),
    ({"weight": W.half()}, "weight is torch.float16, and x is torch.float32"),
    ({"weight": W.to("meta")}, "weight is on meta, and x on cpu"),
    ({"bias": torch.ones(4)}, r"bias is \[4\], and its weight has 5 columns"),
    ({"bias": torch.ones(5).half()}, "bias is torch.float16"),
    ({"bias": 1.0}, "bias must be a tensor"),
    ({"group": None}, "group must be a process group"),
    ({"group": "nobody"}, "group is 'nobody'"),
    ({"x_scale": torch.ones(1)}, "x_scale is for float8"),
    ({"weight_scale": torch.ones(1)}, "weight_scale is for float8"),
    ({"out_dtype": torch.half}, "out_dtype is for float8"),
    ({"x": X8, "weight": W8, "x_scale": torch.ones(6, 1)}, r"x_scale is \[6, 1\].*\[2, 3, 1\]"),
    ({"x": X8, "weight": W8, "x_scale": 2.0}, "x_scale must be a tensor"),
    ({"x": X8, "weight": W8, "weight_scale": torch.ones(5).half()}, "weight_scale must be torch.float32"),
    ({"x": X8, "weight": W8, "out_dtype": torch.int32}, "out_dtype must be"),
    ({"x": X8, "weight": W8.clone().requires_grad_()}, "weight requires a gradient"),
    ({"options": {"fuze": "always"}}, "did you mean 'fuse'"),
    ({"options": {"fuse": ["always"]}}, "option 'fuse'"),
    ({"options": {"passes": {}}}, "option 'passes' is for the compiler"),
    ({"options": "always"}, "options must map"),
]


def test_bad_argument_is_named_by_every_function():
    for function in FUNCTIONS:
        for given, message in REFUSED:
            with pytest.raises((TypeError, ValueError), match=message):
                function(**{"x": X, "weight": W, "group": "0", **given})


def test_bad_dimensions_lists_and_meshes_are_named():
    whole = DTensor.from_local(X, init_device_mesh("cpu", (3,)), [Replicate()])
    for call, message in [
        (lambda: all_gather_matmul(X, W, "0", -1), "dim is -1, the last of x"),
        (lambda: all_gather_matmul(X, W, "0", 3), "dim is 3, and x has 3 dimensions"),
        (lambda: matmul_reduce_scatter(X, W, "0", None), "dim must be an integer"),
        (lambda: matmul_reduce_scatter(X, W, "0", 0), "2 rows on dim 0, which do not divide among 3 ranks"),
        (lambda: all_gather_matmul(X, [], "0"), "weight must be a tensor or a list"),
        (lambda: all_gather_matmul(X, [W, W], "0", bias=[None]), "bias must be a list of as many"),
        (lambda: all_gather_matmul(whole, W, "0"), "x is a DTensor"),
        (lambda: all_gather_matmul(X, W, init_device_mesh("cpu", (3, 1))), "group is a mesh of 2 dimensions"),
    ]:
        with pytest.raises((TypeError, ValueError, IndexError), match=message):
            call()


def test_derivatives_that_do_not_exist_raise():
    x = X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(all_gather_matmul(x, W, "0").sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        matmul_all_reduce(X, W, "0")
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.vmap(lambda each: matmul_all_reduce(each, W, "0"))(X)


@pytest.mark.versions
def test_export_is_refused_where_it_would_lose_the_backward():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return all_gather_matmul(x, self.weight.T, "0", 1)

    layer = Layer(4, 5)
    with pytest.raises(RuntimeError, match="export under no_grad"):
        torch.export.export(layer, (X,))
    with torch.no_grad():
        assert_equal(torch.export.export(layer, (X,)).module()(X), layer(X))


@pytest.mark.versions
def test_every_kind_of_group_and_option_traces_with_dynamic_shapes():
    def program(x, group, dim, options):
        return all_gather_matmul(x, W, group, dim, options=options)

    for group in ("0", dist.group.WORLD, init_device_mesh("cpu", (3,))):
        compiled = torch.compile(program, backend="aot_eager", fullgraph=True, dynamic=True)
        for dim, options in [(1, {**ALWAYS, "timeout_s": 7.5}), (-3, None)]:
            assert_equal(compiled(X, group, dim, options), torch.cat([X] * 3, dim) @ W)


def test_options_override_the_environment_and_a_new_group_starts_afresh(fake_group, monkeypatch):
    monkeypatch.setenv("TPBACKEND_FUSE", "always")
    monkeypatch.setenv("TPBACKEND_TIMEOUT_S", "5")
    with mock.patch.object(running, "dispatch", wraps=running.dispatch) as dispatch:
        for size in (3, 2, 1):
            fake_group(0, size)
            assert all_gather_matmul(X, W, "0", options={"timeout_s": 9}).shape == (2 * size, 3, 5)
            assert dispatch.call_args.args[0].settings[1:5] == (size, "auto", 9, "overlapped")


def test_eager_call_makes_no_round_trip_through_a_pytorch_operator():
    assert not [name for name in calls_of(lambda: all_gather_matmul(X, W, "0")) if name.startswith("tpbackend")]


def test_pending_result_of_a_collective_is_waited_for_and_meta_tensors_give_shapes():
    pending = dist._functional_collectives.AsyncCollectiveTensor(start_gather(X))
    assert type(matmul_all_reduce(pending, W, "0")) is torch.Tensor
    assert pending.completed
    assert all_gather_matmul(X.to("meta"), W.to("meta"), "0", 1).shape == (2, 9, 5)
    assert matmul_all_reduce(X[0, 0], W, "0").shape == (5,)


@pytest.mark.versions
def test_compiled_call_with_no_gradient_is_not_repeated_in_the_backward():
    def program(x, weight):
        matmul_all_reduce(x, W, "0")  # this rank reads nothing of it, and its peers may
        return all_gather_matmul(x, W, "0").sum() * (x @ weight).sum()

    compiled, weight = torch.compile(program, backend="aot_eager", fullgraph=True), W.clone().requires_grad_()
    compiled(X, weight)
    calls = calls_of(lambda: compiled(X, weight).backward())
    assert (calls["tpbackend::matmul_all_reduce"], calls["tpbackend::all_gather_matmul"]) == (1, 1)


def test_backward_that_compiled_code_starts_is_not_compiled():
    graphs, x = [], X.clone().requires_grad_()
    loss = all_gather_matmul(x, W, "0", options=ALWAYS).sum()
    torch.compile(lambda: loss.backward(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert_equal(x.grad, X * 15)
    assert not graphs


@pytest.mark.parametrize("widths", [(), (0,)])
@pytest.mark.parametrize("link", [rates.NVLINK, rates.PCIE], ids=["NVLink", "PCIe"])
def test_cost_model_prices_a_gather_with_nothing_to_multiply(link, widths):
    work = model.Work("gather", 8, 16 << 20, 8192, 16384, (4096,), widths)
    plain = model.choose_path(work._replace(widths=(4096,)), link).path is rates.Path.PLAIN
    assert (model.choose_path(work, link).path is rates.Path.PLAIN) == plain


def mlp(x, up, down):
    hidden = all_gather_matmul(x, up, "0", 1)
    return matmul_reduce_scatter(hidden.relu(), down, "0", 1)


def outline(report):
    return [(row.phase, row.kind, row.outcome, row.bytes, row.code.split("(")[0].split()[-1]) for row in report.rows]


@pytest.mark.parametrize("how", ["eager", "compiled", "explained", "explained outside graphs"])
def test_report_has_a_row_for_each_call(how):
    history.compilations().clear()
    operands = [each.clone().requires_grad_() for each in (X, W, W.T)]
    if how.startswith("explained"):
        report = tpbackend.explain(torch.compiler.disable(mlp) if "outside" in how else mlp, *operands)
    else:
        compiled = torch.compile(mlp, backend="tpbackend", options={"codegen": "eager", "strict": True, "verify": True})
        (mlp if how == "eager" else compiled)(*operands).sum().backward()
        report = tpbackend.last_report()
    assert outline(report) == [
        ("forward", "all_gather", "fused", 288, "all_gather_matmul"),
        ("forward", "reduce_scatter", "fused", 288, "matmul_reduce_scatter"),
        ("backward", "all_gather", "fused", 288, "matmul_reduce_scatter"),
        ("backward", "reduce_scatter", "fused", 288, "all_gather_matmul"),
    ]
    assert str(report).startswith("4 of 4 collectives fused")
    assert report.calls or how.startswith("explained")


def test_report_folds_sizes_names_what_stays_plain_and_forgets_a_destroyed_group(fake_group, tmp_path):
    history.compilations().clear()
    for rows in (1, 2):
        matmul_all_reduce(X[:rows], W, "0")
    matmul_all_reduce(X.double(), W.double(), "0")
    varying, plain = (report := tpbackend.last_report()).rows
    assert (varying.phase, varying.dynamic, varying.outcome) == ("inference", True, "fused")
    assert (plain.outcome, plain.dynamic, "torch.float64 does not fuse" in plain.reason) == ("left", False, True)
    report.save(tmp_path / "report.html")
    fake_group()
    assert not tpbackend.last_report().rows
