"""Compiled blocks beside eager code: an input that is a pending collective, and the compiled module's own hooks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInputOutput,
    RowwiseParallel,
    parallelize_module,
)

import tpbackend
from tests.report.models import Block
from tests.support.programs import assert_equal, compile_program, gather, observed, randn


def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def _step(modules, function, x):
    """The result, and the gradients of the modules' weights."""
    out = function(x)
    out.square().sum().backward()
    results = [out, *(weight.grad for weight in modules.parameters() if weight.requires_grad)]
    modules.zero_grad()
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in results]


def _embedding_and_block(local=True):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(8, 6), Block())
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(0), use_local_output=local),
        "1.up": ColwiseParallel(input_layouts=Shard(0)),
        "1.down": RowwiseParallel(output_layouts=Shard(0), use_local_output=local),
    }
    return parallelize_module(model, _mesh(), plan)


def _embedded(local, codegen):
    embedding, block = model = _embedding_and_block(local)
    compiled = compile_program(block, dynamic=None, codegen=codegen)
    with observed() as made:
        # A graph without the embedding's gradient must not serve the later steps, nor a static one the last.
        for trained, length in [(False, 4), (True, 4), (True, 6)][: 3 if local and codegen == "eager" else 2]:
            embedding.requires_grad_(trained)
            tokens = torch.randint(8, (length,))
            pending = embedding(tokens) if local else embedding(tokens).to_local()
            assert isinstance(pending, AsyncCollectiveTensor)
            pending.wait()
            expected = _step(model, model, tokens)
            assert_equal(_step(model, lambda tokens: compiled(embedding(tokens)), tokens), expected)
    return set(made.outcomes)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("local", "codegen"), [(True, "eager"), (False, "eager"), pytest.param(True, "inductor", marks=pytest.mark.slow)]
)
def test_vocabulary_parallel_embedding_in_eager_gets_its_gradient(ranks, local, codegen):
    assert ranks(2).run(_embedded, local, codegen) == [{"fused"}] * 2


def _cloned():
    embedding, block = model = _embedding_and_block()
    tokens, compiled = torch.randint(8, (4,)), torch.compile(block, backend="aot_eager")
    expected = _step(model, model, tokens)
    embedding.register_forward_hook(lambda module, inputs, output: output.clone())
    assert_equal(_step(model, lambda tokens: compiled(embedding(tokens)), tokens), expected)


def test_clone_that_the_manual_advises_for_other_backends_keeps_the_gradient(ranks):
    ranks(2).run(_cloned)


class Reduce(torch.autograd.Function):
    forward = staticmethod(lambda context, x: all_reduce(x, "sum", dist.group.WORLD))
    backward = staticmethod(lambda context, gradient: gradient)


def _written():
    torch.compiler.reset()
    torch.manual_seed(0)
    embedding, tokens, results = nn.Embedding(8, 6), torch.randint(8, (4,)), []

    def triple(x):
        return x.mul_(3) + 1

    for function in (triple, compile_program(triple)):
        results.append(_step(embedding, lambda tokens, f=function: f(x := Reduce.apply(embedding(tokens))) * x, tokens))
    assert_equal(*results)


def test_write_to_a_pending_input_reaches_the_gradient(ranks):
    ranks(2).run(_written)


def _hooked_block():
    """Its own hooks gather its input and scatter its output."""
    torch.manual_seed(0)
    block, mesh = Hooked(), _mesh()
    layouts = {"input_layouts": Shard(0), "desired_input_layouts": Replicate()}
    layouts |= {"output_layouts": Partial(), "desired_output_layouts": Shard(0)}
    last = RowwiseParallel(output_layouts=Partial(), use_local_output=False)
    parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": last})
    return parallelize_module(block, mesh, PrepareModuleInputOutput(**layouts))


class Hooked(Block):
    def forward(self, x):
        return self.down(self.up(x).relu())


def _hooks():
    torch.compiler.reset()
    block = _hooked_block()
    torch.manual_seed(dist.get_rank())
    x, compiled = randn(4, 6).requires_grad_(), compile_program(block)
    with observed() as made:
        actual = [*_step(block, compiled, x), x.grad]
    x.grad = None
    assert_equal(actual, [*_step(block, block, x), x.grad])
    return made.tally


@pytest.mark.versions
def test_collectives_in_the_compiled_modules_own_hooks_fuse(ranks):
    assert ranks(2).run(_hooks) == [(4, 4)] * 2


def _gathering(kind=Hooked):
    block = kind()
    block.register_forward_pre_hook(lambda module, inputs: gather(inputs[0]))
    return block


@pytest.mark.versions
def test_hook_that_is_added_after_compiling_runs_and_a_copy_fuses_too(fake_group):
    block, x = _gathering(), randn(2, 6)
    compiled = compile_program(block)
    with torch.no_grad(), observed() as made:
        copy.deepcopy(compiled)(x)
    assert made.tally == (1, 1)
    with torch.no_grad():
        compiled(x)
        block.register_forward_hook(lambda module, inputs, output: torch.ones_like(output))
        assert compiled(x).eq(1).all()


def test_each_class_of_module_has_its_own_recompile_limit(fake_group):
    other = type("Other", (Hooked,), {})
    with torch.no_grad(), torch.compiler.config.patch(recompile_limit=1), observed() as made:
        for kind in (Hooked, Hooked, other):
            compile_program(_gathering(kind))(randn(2, 6))
    assert made.tally == (2, 2)


def test_other_backends_and_modules_under_fsdp_keep_their_hooks_apart(fake_group):
    graphs = []
    with torch.no_grad():
        torch.compile(_gathering(), backend=lambda graph, inputs: graphs.append(graph) or graph)(randn(2, 6))
        assert len(graphs) == 2
        assert compile_program(fully_shard(Hooked(), mesh=_mesh()))(randn(2, 6)).shape == (2, 6)


def test_explain_names_the_module_whose_hooks_fuse(fake_group):
    compiled = compile_program(_hooked_block())
    report = tpbackend.explain(compiled, randn(4, 6).requires_grad_())
    assert [(row.module, row.fused_with) for row in report.rows] == [
        ("Hooked", (name,)) for name in ("up", "down", "down", "up")
    ]
    assert report.notes == ()
