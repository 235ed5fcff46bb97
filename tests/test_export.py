"""The pipeline outside `torch.compile(backend="tpbackend")`."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import (
    aot_compile_joint_with_descriptors,
    aot_export_joint_with_descriptors,
    make_boxed_func,
)
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.fx.experimental.proxy_tensor import make_fx

import tpbackend
from tests.parity.comparing import assert_same
from tests.parity.meshes import grid
from tests.support.programs import (
    assert_equal,
    c10d,
    gather,
    observed,
    pending_work,
    randn,
    scatter,
    start_gather,
    wait,
    world,
)
from tpbackend.graph import collectives


def mlp(x, up, down):
    return scatter((gather(x) @ up).relu() @ down)


def mlp_inputs():
    return randn(4, 8), randn(8, 6), randn(6, 8)


class Block(torch.nn.Module):
    """Composite operators, writes to an intermediate, a buffer and an input, and structured arguments."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 6), torch.nn.Linear(6, 8, bias=False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, totals):
        hidden = self.up(gather(x, 1))
        hidden[..., :2].relu_()
        with torch.no_grad():
            self.calls.add_(1)
            totals[0].add_(wait(c10d.broadcast(x.sum((0, 1)), 0, world())))
        return {"out": scatter(self.down(hidden), 1), "more": (self.calls + torch.tensor([1.0, 2.0]), None)}


def _optimize(module, **options):
    code = module.code
    with observed() as compiled:
        optimized = tpbackend.optimize(module, options={"verify": True, "timeout_s": 200, **options})
    assert str(module.graph.python_code("self").src) == code
    return optimized, compiled


def _traced_block(how):
    eager, x = Block(), randn(2, 4, 8)
    block = copy.deepcopy(eager)
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}, "totals": [None]} if how == "dynamic" else None
    program = torch.export.export(block, (x,), {"totals": [randn(8)]}, dynamic_shapes=shapes, strict=how == "strict")
    module = (program.run_decompositions() if how == "decomposed" else program).module()
    optimized, compiled = _optimize(module)
    assert optimized.state_dict().keys() == eager.state_dict().keys()
    assert optimized.up.weight is module.up.weight
    for batch in (2, 3) if how == "dynamic" else (2, 2):
        x, ours, theirs = randn(batch, 4, 8), torch.zeros(8), torch.zeros(8)
        actual, expected = optimized(x, totals=[ours]), eager(x, totals=[theirs])
        assert_equal([actual["out"], actual["more"][0], ours], [expected["out"], expected["more"][0], theirs])
        assert actual["more"][1] is None
    with pytest.raises(AssertionError, match="Guard failed"):
        optimized(randn(2, 6, 8), totals=[ours])
    with pytest.raises(RuntimeError, match="autograd cannot differentiate"):
        actual["out"].sum().backward()
    return [(decision.phase, decision.kind, decision.outcome) for decision in compiled.decisions]


@pytest.mark.parametrize("how", [pytest.param("plain", marks=pytest.mark.versions), "strict", "dynamic", "decomposed"])
def test_optimizes_an_exported_module(ranks, how):
    expected = [("all_gather", "fused"), ("broadcast", "in place"), ("reduce_scatter", "fused")]
    assert ranks(2).run(_traced_block, how) == [[("inference", *each) for each in expected]] * 2


def _traced_function(arguments):
    inputs = mlp_inputs()
    optimized, compiled = _optimize(make_fx(mlp, **arguments)(*inputs))
    assert_equal(optimized(*inputs), mlp(*inputs))
    return compiled.outcomes


@pytest.mark.parametrize(
    "arguments",
    [{}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}, {"tracing_mode": "fake", "pre_dispatch": True}],
    ids=str,
)
def test_optimizes_a_graph_from_make_fx(ranks, arguments):
    assert ranks(2).run(_traced_function, arguments) == [["fused"] * 2] * 2


def _awkward_graphs():
    def writes_between(x, w):
        whole = gather(x)
        whole[0].zero_()
        return whole @ w

    def works_in_place(x, w):
        whole, total = x.new_empty(8, 8), x + 1
        c10d.all_gather_into_tensor_out(x, 2, world(), out=whole)
        c10d.all_reduce_(total, "sum", world())
        return wait(whole) + 1, wait(total)

    def never_waits(x, w):
        start_gather(x + 1)
        return start_gather(x) @ w

    def branches(x, w):
        return torch.cond(w.new_ones(()) > 0, lambda x, w: gather(x) @ w, lambda x, w: x.repeat(2, 1) @ w, (x, w))

    def depends_on_data(x, w):
        return (gather(x) @ w)[(w[:, 0] > 0).nonzero()[:, 0]].relu_()

    found, (x, w, _) = [], mlp_inputs()
    for program in (writes_between, works_in_place, never_waits, branches, depends_on_data):
        expected = gather(x) @ w if program is never_waits else program(x, w)
        optimized, compiled = _optimize(make_fx(program, tracing_mode="symbolic")(x, w))
        pending = pending_work()
        assert_equal(optimized(x, w), expected)
        assert pending_work() == pending
        assert_equal(_optimize(optimized)[0](x, w), expected)
        found.append(compiled.outcomes)
    return found


def test_optimize_keeps_the_meaning_of_writes_branches_and_missing_waits(ranks):
    expected = [["in place"], ["in place", "left"], ["in place", "fused"], ["fused"], ["fused"]]
    assert ranks(2).run(_awkward_graphs) == [expected] * 2


class Replicas(torch.nn.Module):
    """A block with tensor parallelism along one dimension of a mesh, and its weights sharded along the other."""

    def __init__(self, mesh):
        super().__init__()
        self.up = torch.nn.Parameter(DTensor.from_local(randn(4, 3), mesh, [Shard(0), Shard(1)]))
        self.down = torch.nn.Parameter(DTensor.from_local(randn(3, 4), mesh, [Shard(1), Shard(0)]))

    def forward(self, x):
        x = x.redistribute(placements=[Shard(0), Replicate()])
        hidden = x @ self.up.redistribute(placements=[Replicate(), Shard(1)]).sin()
        out = hidden.relu() @ self.down.redistribute(placements=[Replicate(), Shard(0)]).sin()
        return out.redistribute(placements=[Shard(0), Shard(1)])


def _joint_export():
    mesh, halves = grid(), []
    model = Replicas(mesh)
    x = DTensor.from_local(randn(1, 3, 8), mesh, [Shard(0), Shard(1)]).requires_grad_()
    sources = [*model.parameters(), x]

    def compiler(half, inputs):
        optimized, compiled = _optimize(half)
        assert len(compiled.decisions) == len(collectives(half.graph))
        halves.append(sorted((made.phase, made.group, made.kind, made.outcome) for made in compiled.decisions))
        return make_boxed_func(optimized)

    def step(out):
        return out, torch.autograd.grad(out.to_local().sin().sum(), sources)

    with contextlib.ExitStack() as stack:
        joint = aot_export_joint_with_descriptors(stack, model, (x,))
        function = aot_compile_joint_with_descriptors(joint, fw_compiler=compiler, bw_compiler=compiler)
    assert_same(step(function(*sources)), step(model(x)))
    names = {mesh.get_group(name).group_name: name for name in ("dp", "tp")}
    return [Counter((phase, names[group], *rest) for phase, group, *rest in half) for half in halves]


@pytest.mark.slow
def test_optimizes_both_halves_of_a_joint_export_on_a_two_dimensional_mesh(ranks):
    def half(phase, *unfused):
        fused = {(phase, "tp", kind, "fused"): 1 for kind in ("all_gather", "reduce_scatter")}
        return {**fused, (phase, "dp", *unfused): 2}

    expected = [half("forward", "all_gather", "in place"), half("backward", "reduce_scatter", "left")]
    assert ranks(4).run(_joint_export) == [expected] * 4


def _compiled_afterwards():
    def program(x, w):
        return gather(x) @ w, gather(w)

    inputs = mlp_inputs()[:2]
    optimized, compiled = _optimize(make_fx(program)(*inputs), codegen="inductor")
    assert_equal(torch.compile(optimized, fullgraph=True)(*inputs), program(*inputs))
    return compiled.outcomes


def test_inductor_can_compile_what_optimize_leaves_for_it(ranks):
    assert ranks(2).run(_compiled_afterwards) == [["fused", "left"]] * 2


@pytest.mark.usefixtures("fake_group")
def test_optimize_names_what_it_cannot_take():
    layer, x = torch.nn.Linear(4, 4), randn(4, 4)
    nested = torch.fx.symbolic_trace(torch.nn.Sequential(layer))
    with pytest.raises(ValueError, match="no example value"):
        tpbackend.optimize(nested)
    next(iter(nested.graph.nodes)).meta["val"] = x
    with pytest.raises(ValueError, match="calls a submodule"):
        tpbackend.optimize(nested)
    with pytest.raises(TypeError, match=r"not ExportedProgram; pass its module\(\)"):
        tpbackend.optimize(torch.export.export(layer, (x,)))
    with pytest.raises(ValueError, match=r"is a torch\.distributed call"):
        tpbackend.optimize(make_fx(lambda x: dist.all_reduce(x))(x))
    with pytest.raises(ValueError, match="changes the shape or strides of its input"):
        tpbackend.optimize(make_fx(lambda x: x.t_())(x.clone()))
    module = make_fx(lambda x: gather(x.double()) @ x.double())(x)
    with pytest.raises(ValueError, match="'max_autotune' is Inductor's"):
        tpbackend.optimize(module, {"max_autotune": True})
    with pytest.raises(TypeError, match="options must map names to values"):
        tpbackend.optimize(module, [x])
    with pytest.raises(RuntimeError, match="strict=True"):
        tpbackend.optimize(module, {"strict": True})


def _driven(how):
    inputs, configs = mlp_inputs(), tpbackend.inductor_configs({"timeout_s": 200})
    with observed() as compiled:
        if how == "options":
            actual = torch.compile(mlp, fullgraph=True, options=configs)(*inputs)
        elif how == "compile_fx":
            actual = compile_fx(make_fx(mlp)(*inputs), list(inputs), config_patches=configs)(*inputs)
        else:
            with config.patch(configs):
                actual = torch.compile(mlp, fullgraph=True, backend=how)(*inputs)
    assert_equal(actual, mlp(*inputs))
    return compiled.outcomes, len(compiled.graphs)


@pytest.mark.parametrize(
    "how", [pytest.param("options", marks=pytest.mark.versions), "compile_fx", "inductor", "tpbackend"]
)
def test_inductor_runs_the_passes_once_under_its_configs(ranks, how):
    assert ranks(2).run(_driven, how) == [(["fused"] * 2, 1)] * 2


@pytest.mark.usefixtures("fake_group")
def test_configs_chain_the_users_passes_and_leave_no_trace():
    padding, unfused, before = [], [], config.get_config_copy()
    with config.patch(joint_custom_post_pass=lambda graph: padding.append(config.shape_padding)):
        configs = tpbackend.inductor_configs({"post_grad_custom_post_pass": lambda g: unfused.append("mm" in str(g))})
    with config.patch(configs), observed() as compiled:
        torch.compile(lambda x: gather(x) @ x)(randn(4, 4))
        torch.compile(lambda x: x @ x)(randn(4, 4))
    assert (padding, unfused, compiled.outcomes) == ([False, True], [True, True], ["fused"])
    assert config.get_config_copy() == before


@pytest.mark.usefixtures("fake_group")
def test_equal_configs_share_compiled_code_and_others_do_not():
    def program(x):
        return gather(x) @ x

    counters.clear()
    tpbackend.decisions(clear=True)
    for options in ({}, {}, {"passes": {"all_gather_matmul": False}}):
        torch.compile(program, options=tpbackend.inductor_configs(options))(randn(4, 4))
    assert counters["stats"]["unique_graphs"] == 2
    assert [decision.outcome for decision in tpbackend.decisions()] == ["fused", "in place"]


def test_configs_take_the_backends_options(monkeypatch):
    monkeypatch.setenv("TPBACKEND_CODEGEN", "eager")
    assert tpbackend.inductor_configs({"mode": "max-autotune"})["max_autotune"]
    with pytest.raises(ValueError, match="cannot take codegen='eager'"):
        tpbackend.inductor_configs({"codegen": "eager"})
    with pytest.raises(ValueError, match="did you mean 'strict'"):
        tpbackend.inductor_configs({"strikt": True})
    with pytest.warns(UserWarning, match="use_post_grad_passes is off"):
        tpbackend.inductor_configs({"mode": "lite"})
