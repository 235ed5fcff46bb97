"""The styles against PyTorch's own, in the same plans."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as theirs
from torch.testing._internal.two_tensor import TwoTensor

from tests.functional.support import GATHER, REDUCE, SCATTER, fused_calls, own_group, seeded
from tests.support.groups import Collectives
from tests.support.programs import assert_equal
from tests.support.ranks import device
from tpbackend import parallel as ours

BOTH_WAYS = [GATHER, SCATTER] * 2
WHOLE = {"use_local_output": False}
ROWS_IN, ROWS_OUT = {"input_layouts": Shard(1)}, {"output_layouts": Shard(1)}


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def mlp(hidden=12, linear=nn.Linear):
    return nn.Sequential(linear(6, hidden), nn.Tanh(), linear(hidden, 6))


def parallelized(make, mesh, styles, plan):
    """`plan` has the keywords of each module's style, by the name of the module."""
    torch.manual_seed(0)
    rest = {"options": {"fuse": "always"}} if styles is ours else {}
    plan = {name: getattr(styles, kind)(**keywords, **rest) for name, (kind, keywords) in plan.items()}
    return theirs.parallelize_module(make().to(device()), mesh, plan)


def plan_of(column, row):
    return {"0": ("ColwiseParallel", column), "2": ("RowwiseParallel", row)}


def described(tensor):
    """The part that this rank holds, and how that lies in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor + 0, None
    placements = [Shard(each.dim % tensor.dim()) if type(each) is Shard else each for each in tensor.placements]
    return tensor.to_local() + 0, (tensor.shape, placements)


def step(model, x):
    model.zero_grad()
    x = x.detach().requires_grad_(x.is_floating_point())
    result = model(x)
    local = result.to_local() if isinstance(result, DTensor) else result
    local.square().sum().backward()
    if x.requires_grad:
        described(x.grad)  # DTensor may leave its collective unawaited, which later tests would see
    return [result, *[x.grad] * x.requires_grad, *(each.grad for each in model.parameters())]


def assert_alike(actual, expected):
    actual, expected = (list(zip(*map(described, each), strict=True)) for each in (actual, expected))
    assert actual[1] == expected[1], f"{actual[1]} in place of {expected[1]}"
    assert_equal(actual[0], expected[0])


def compare(collectives, make, plan, x, calls, plain=False, change=lambda model: model):
    # DTensor's caches would take an equal mesh of an earlier group for this one.
    mesh = DeviceMesh.from_group(collectives.group, device().type, mesh_dim_names=(f"group {collectives.name}",))
    reference, model = (parallelized(make, mesh, styles, plan) for styles in (theirs, ours))
    x = x(mesh) if callable(x) else x
    assert list(model.state_dict()) == list(reference.state_dict())
    assert_alike(model.state_dict().values(), reference.state_dict().values())
    expected, model = step(reference, x), change(model)
    results, fused = fused_calls(collectives, lambda: step(model, x), plain)
    assert fused == calls
    # Where a rank has no columns, PyTorch's styles replicate the gradients.
    for index, parameter in enumerate(model.parameters(), len(results) - len(list(model.parameters()))):
        assert results[index].placements in (parameter.placements, expected[index].placements), index
        expected[index] = expected[index].redistribute(placements=results[index].placements)
    assert_alike(results, expected)


def _fused_layouts():
    shard, whole = seeded(dist.get_rank(), 2, 2, 6), seeded(0, 2, 6, 6)
    with own_group() as group:
        compare(group, mlp, plan_of(ROWS_IN, ROWS_OUT), shard, BOTH_WAYS)
        compare(group, mlp, plan_of(ROWS_IN, ROWS_OUT), shard, BOTH_WAYS, change=copy.deepcopy)
        compare(group, mlp, plan_of({"input_layouts": Shard(0)}, {"output_layouts": Shard(0)}), shard, BOTH_WAYS)
        compare(group, mlp, plan_of({}, {}), whole, [REDUCE, REDUCE])
        compare(group, mlp, plan_of(ROWS_IN, WHOLE), shard, [GATHER, REDUCE, SCATTER])
        plan, spread = (
            plan_of(ROWS_IN | WHOLE, ROWS_OUT | WHOLE),
            functools.partial(distribute_tensor, whole, placements=[Shard(1)]),
        )
        compare(group, mlp, plan, spread, BOTH_WAYS)
        compare(group, lambda: mlp(7), plan, spread, BOTH_WAYS)
        compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
        compare(group, lambda: mlp(7), plan, spread, BOTH_WAYS, change=compiled)
        # A rank has no columns, for which torch 2.11 replicates the input of the activation.
        compare(group, lambda: mlp(2), plan, spread, BOTH_WAYS, None)


@pytest.mark.versions
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_styles_fuse_and_give_pytorchs_state_results_and_gradients(ranks, where):
    ranks(3, where).run(_fused_layouts)


def _other_layouts():
    shard, odd = seeded(dist.get_rank(), 2, 2, 6), seeded(0, 5, 2, 6)

    def spread(placement):
        return lambda mesh: distribute_tensor(odd, mesh, [placement])

    with own_group() as group:
        compare(group, lambda: mlp(linear=Doubled), plan_of(ROWS_IN, ROWS_OUT), shard, [], None)
        uneven = plan_of({"input_layouts": Shard(0), **WHOLE}, {"output_layouts": Shard(0), **WHOLE})
        compare(group, mlp, uneven, spread(Shard(0)), [], None)
        compare(group, mlp, plan_of({}, {}), spread(Replicate()), [REDUCE], None)
        compare(
            group, mlp, plan_of({"input_layouts": Shard(-1)}, {"output_layouts": Shard(-1)}), odd[..., :2], [], None
        )
        compare(group, mlp, plan_of(ROWS_IN, {"output_layouts": Partial()}), shard, [GATHER, SCATTER], None)
        replicating = plan_of(ROWS_IN | {"output_layouts": Replicate()}, {"input_layouts": Replicate()})
        compare(group, mlp, replicating, shard, [GATHER, REDUCE, SCATTER], None)


def test_other_layouts_and_modules_run_as_under_pytorchs_styles(ranks):
    ranks(3).run(_other_layouts)


def _after_an_embedding(backend, whole):
    def make():
        return nn.Sequential(nn.Embedding(10, 6), mlp(), mlp())

    def compile_blocks(model):
        for index in (1, 2):
            model[index] = torch.compile(model[index], backend=backend, fullgraph=True)
        output = model[0](tokens)
        assert not isinstance(output.to_local() if whole else output, AsyncCollectiveTensor)
        return model

    rows_out = {**ROWS_OUT, "use_local_output": not whole}
    tokens = torch.arange(12, device=device()).view(2, 6) % 10
    plan = {"0": ("RowwiseParallel", {"input_layouts": Replicate(), **rows_out})}
    plan |= {f"{block}.{name}": style for block in "12" for name, style in plan_of(ROWS_IN, rows_out).items()}
    with own_group() as group:
        compare(group, make, plan, tokens, [GATHER, SCATTER] * 4, None, compile_blocks)


@pytest.mark.parametrize(
    ("backend", "whole"),
    [
        *(pytest.param("aot_eager", whole, marks=pytest.mark.versions) for whole in (False, True)),
        pytest.param("tpbackend", False, marks=pytest.mark.slow),
    ],
)
def test_vocabulary_parallel_embedding_in_eager_may_feed_compiled_blocks(ranks, backend, whole):
    ranks(3).run(_after_an_embedding, backend, whole)


def test_weight_of_a_subclass_keeps_its_own_matmul(fake_group):
    mesh, x = init_device_mesh("cpu", (3,)), seeded(0, 2, 2, 6)
    layer = theirs.parallelize_module(nn.Linear(6, 6, bias=False), mesh, ours.ColwiseParallel(**ROWS_IN))
    pair = TwoTensor(seeded(1, 2, 6), seeded(2, 2, 6))
    layer.weight = nn.Parameter(DTensor.from_local(pair, mesh, [Shard(0)]), requires_grad=False)
    with mock.patch.object(ours.styles.dense, "all_gather_matmul") as fused:
        assert isinstance(layer(x), TwoTensor)
    assert not fused.called


def _tied_to_other_layouts():
    x = seeded(0, 2, 6, 6)
    with own_group() as group:
        mesh = DeviceMesh.from_group(group.group, "cpu", mesh_dim_names=(f"group {group.name}",))
        for layer, name, placement in [(0, "weight", Replicate()), (2, "weight", Shard(0)), (0, "bias", Replicate())]:
            results = []
            for styles in (ours, theirs):
                model = parallelized(mlp, mesh, styles, plan_of({}, {}))
                whole = getattr(model[layer], name).full_tensor().detach()
                setattr(model[layer], name, nn.Parameter(distribute_tensor(whole, mesh, [placement])))
                gradients = step(model, x)
                results.append([each.full_tensor() if isinstance(each, DTensor) else each + 0 for each in gradients])
            assert_equal(*results)


def test_parameters_in_other_layouts_give_what_pytorchs_styles_do(ranks):
    ranks(3).run(_tied_to_other_layouts)


def test_layers_share_one_compiled_graph(fake_group):
    mesh, graphs = init_device_mesh("cpu", (3,)), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for _ in range(3):
        block = parallelized(mlp, mesh, ours, plan_of(ROWS_IN, ROWS_OUT))
        assert torch.compile(block, backend=backend, fullgraph=True)(torch.ones(2, 2, 6)).shape == (2, 2, 6)
    assert len(graphs) == 1


def _beside_fsdp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    x, models = seeded(dist.get_rank(), 2, 2, 6), []
    for styles in (theirs, ours):
        model = parallelized(mlp, mesh["tensor"], styles, plan_of(ROWS_IN, ROWS_OUT))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh["data"])
        models.append(model)
    results, fused = fused_calls(Collectives(mesh.get_group("tensor").group_name, 2), lambda: step(models[1], x))
    assert fused == BOTH_WAYS
    assert_alike(results, step(models[0], x))
    dist.barrier()
    dist.destroy_process_group(mesh.get_group("tensor"))


@pytest.mark.slow
def test_styles_work_under_fully_shard(ranks):
    ranks(4).run(_beside_fsdp)
