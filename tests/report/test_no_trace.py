"""`explain` leaves the model, its inputs and its compiled code as they were."""

import random

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard

import tpbackend
from tests.report.models import EAGER, compile_layers, fused_outline, outline, stack
from tests.support.llama import local
from tests.support.programs import gather, randn
from tests.support.ranks import device


class Cache:
    def __init__(self):
        self.seen, self.length = [], 0


class Restless(nn.Module):
    """Changes all that it can."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.steps = nn.Linear(4, 4), nn.BatchNorm1d(4), 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, scratch, cache, generator, fail=False):
        with torch.no_grad():
            self.linear.bias.add_(1)
        self.norm.weight.data = self.norm.weight.data * 2
        self.norm.bias = nn.Parameter(self.norm.bias.detach() + 1)
        self.norm.register_forward_hook(lambda *_: None)
        self.steps += 1
        self.total = self.total + 1
        scratch.mul_(2)
        cache.seen.append(scratch)
        cache.length += 1
        y = nn.functional.dropout(self.norm(self.linear(x))) * random.random() + torch.rand(4, generator=generator).to(
            x
        )
        if fail:
            raise KeyError("the model's own")
        return y


def _state(model, *tensors):
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return [tensor.detach().clone() for tensor in local([*model.state_dict().values(), *gradients, *tensors])]


def _assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize(
    ("place", "fail", "options"),
    [
        pytest.param("cpu", False, EAGER, marks=pytest.mark.versions),
        pytest.param("cpu", True, EAGER, marks=pytest.mark.slow),
        pytest.param("cpu", False, None, marks=pytest.mark.slow),
        pytest.param("cuda", False, None, marks=pytest.mark.gpu),
    ],
)
def test_nothing_changes(fake_group, place, fail, options):
    model, cache, generator = Restless().to(place), Cache(), torch.Generator()
    source = torch.randn(3, 4, device=place, requires_grad=True)
    x, scratch = source.exp(), torch.ones(2, device=place)
    gradient = model.linear.weight.grad = torch.ones(4, 4, device=place)
    steps = []
    model.linear.weight.register_post_accumulate_grad_hook(steps.append)

    def state():
        randomness = [torch.get_rng_state(), torch.get_device_module(place).get_rng_state() if x.is_cuda else x]
        return _state(model, x, scratch, generator.get_state(), *randomness)

    before, python_randomness = state(), random.getstate()
    if fail:
        with pytest.raises(KeyError, match="the model's own"):
            tpbackend.explain(model, x, scratch, cache, generator, fail=True, options=options)
    else:
        assert not any(
            "backward" in n for n in tpbackend.explain(model, x, scratch, cache, generator, options=options).notes
        )
    _assert_same(state(), before)
    assert model.linear.weight.grad is gradient
    assert (model.steps, cache.seen, cache.length, source.grad, steps) == (0, [], 0, None, [])
    assert not model.norm._forward_hooks
    assert random.getstate() == python_randomness
    (x.sum() + model.linear.weight.sum()).backward()  # the input's history and the hook are still there
    assert torch.equal(source.grad, x)
    assert len(steps) == 1


@pytest.mark.versions
def test_compiled_code_and_decisions_stay(fake_group):
    compiled = torch.compile(lambda x, w: gather(x) @ w, backend="tpbackend", options=EAGER, fullgraph=True)
    tpbackend.decisions(clear=True)
    tpbackend.explain(compiled, randn(7, 4), randn(4, 4))
    assert (tpbackend.decisions(), tpbackend.last_report().rows) == ([], ())

    compiled(randn(2, 4), randn(4, 4))
    decisions, report = tpbackend.decisions(), tpbackend.last_report()
    assert [row.dynamic for row in report.rows] == [False]  # as it would be had Dynamo remembered the other size
    assert tpbackend.explain(compiled, randn(2, 4), randn(4, 4)).rows == report.rows
    assert (tpbackend.decisions(), tpbackend.last_report()) == (decisions, report)

    graphs = counters["stats"]["unique_graphs"]
    compiled(randn(2, 4), randn(4, 4))
    assert counters["stats"]["unique_graphs"] == graphs
    with torch._dynamo.config.patch(recompile_limit=2):  # with fullgraph, reaching it is an error
        compiled(randn(2, 4).half(), randn(4, 4).half())
    assert len(tpbackend.decisions()) == 2


def _train_with_and_without_explain(wrapper):
    results = []
    for explained in (False, True):
        torch.compiler.reset()
        model, x = stack(2)
        compile_layers(model)
        if wrapper:
            model = nn.Sequential(wrapper(nn.Linear(6, 6, device=device())), model)
        for _ in range(2):
            if explained:
                report = tpbackend.explain(model, x)
            model(x).square().sum().backward()
        results.append(_state(model, x.grad))
    _assert_same(*results)
    return report


@pytest.mark.slow
def test_training_on_real_ranks_goes_on_as_without_it(ranks):
    for report in ranks(3).run(_train_with_and_without_explain, None):
        assert outline(report) == fused_outline(2, "Stack.layers.*")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "kinds"),
    [(fully_shard, {"all_gather", "reduce_scatter"}), (nn.parallel.DistributedDataParallel, {"all_reduce"})],
)
def test_data_parallel_training_goes_on_as_without_it(ranks, wrapper, kinds):
    for report in ranks(3).run(_train_with_and_without_explain, wrapper):
        assert {row.kind for row in report.rows if row.outcome == "outside"} >= kinds


@pytest.mark.gpu
def test_training_on_a_gpu_goes_on_as_without_it(ranks):
    for report in ranks(2, "cuda").run(_train_with_and_without_explain, None):
        assert outline(report) == fused_outline(2, "Stack.layers.*")
