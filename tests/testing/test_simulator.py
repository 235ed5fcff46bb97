"""The simulated ranks compute what real ones do, on the graphs that passes really see, and object to races."""

import functools

import pytest
import torch
import torch.distributed as dist

from tests.support.plugins import BUILT_IN
from tests.support.programs import assert_equal, compile_program, observed
from tests.support.random_programs import drawn
from tpbackend.compat.distributed import c10d
from tpbackend.compat.recording import record
from tpbackend.compat.simulated_groups import simulated_world
from tpbackend.testing import programs
from tpbackend.testing.collectives import gather, pairs, reduce, scatter, wait
from tpbackend.testing.program import inputs_of, results_of
from tpbackend.testing.simulator import Fault, simulate


def _eagerly(program):
    inputs = inputs_of(program, dist.get_rank())
    return [x.detach() for x in (*results_of(program, *inputs), *inputs)]


def _on_real_ranks(found):
    return [[x.numpy() for x in _eagerly(program)] for program in found]


def _simulated(program):
    with simulated_world(program.ranks) as world:
        inputs, modules = [inputs_of(program, rank) for rank in range(world.size)], []
        for rank, each in enumerate(inputs):
            world.become(rank)
            modules.append(record(functools.partial(results_of, program), each, for_inductor=False, dynamic=False))
        return [[*outcome.outputs, *outcome.inputs] for outcome in simulate(world, modules, inputs)]


@pytest.mark.parametrize(
    ("size", "gradients"),
    [(3, False), pytest.param(2, True, marks=pytest.mark.slow), pytest.param(4, False, marks=pytest.mark.slow)],
)
def test_values_are_those_of_real_ranks(ranks, size, gradients):
    found = drawn(programs(ranks=[size], dtypes=[torch.float64], gradients=gradients), 30, seed=0)
    found = [each for each in found if not any(cast in each.source for cast in ("half", "float()", "bfloat16"))]
    assert len(found) > 15
    for program, *real in zip(found, *ranks(size).run(_on_real_ranks, found), strict=True):
        for ours, theirs in zip(_simulated(program), real, strict=True):
            torch.testing.assert_close(
                ours, list(map(torch.from_numpy, theirs)), msg=lambda text, p=program: f"{text}\n{p}"
            )


@pytest.mark.versions
def test_recorded_graph_is_aot_autograds(fake_group):
    def function(x, w, bias):
        hidden = torch.nn.functional.linear(gather(x, 1), w, bias).relu()
        hidden[0].mul_(2)
        x.add_(1)
        return [scatter(hidden.bfloat16() @ w.bfloat16(), 1)]

    inputs = [torch.randn(2, 3, 4), torch.randn(5, 4), torch.randn(5)]
    graph = record(function, inputs, for_inductor=False, dynamic=False).graph
    with observed() as compiled:
        compile_program(function, passes=dict.fromkeys(BUILT_IN, False))(*inputs)
    assert [
        node.target.__name__.split(".")[0] for node in graph.nodes if node.op == "call_function"
    ] == compiled.operators


def _simulate(function, size=2):
    """Unlike a recorded graph, this one keeps its writes where they are."""
    graph = torch.fx.Graph()
    graph.output(graph.call_function(function, (graph.placeholder("x"),)))
    module = torch.fx.GraphModule({}, graph)
    with simulated_world(size) as world:
        return simulate(world, [module] * size, [[torch.full((4, 2), rank + 1.0)] for rank in range(size)])


def _read_through_a_view(x):
    started = gather(x, wait=False)
    return started.T[1] + 1, wait(started)


def _copied_by_a_reshape(x):
    started = gather(x, wait=False)
    return started.T.reshape(-1), wait(started)


def _sent_on(x):
    started = gather(x, wait=False)
    return reduce(started), wait(started)


def _overwritten(x):
    started = gather(x, wait=False)
    x[1:].zero_()
    return wait(started)


def _read_while_reduced_in_place(x):
    c10d.all_reduce_(x, "sum", dist.group.WORLD.group_name)
    return x * 2, wait(x)


def _returned(x):
    return reduce(x, wait=False)


def _forgotten(x):
    reduce(x, wait=False)
    return x


def _in_another_order(x):
    return [collective(x) for collective in [gather, reduce][:: 1 - 2 * dist.get_rank()]]


def _one_rank_short(x):
    return reduce(x) if dist.get_rank() else x


def _groups_in_another_order(x):
    started = [reduce(x, group=group, wait=False) for group in [None, pairs()][:: 1 - dist.get_rank() % 2 * 2]]
    return list(map(wait, started))


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (_read_through_a_view, "is read by .* before its wait"),
        (_copied_by_a_reshape, "is read by .* before its wait"),
        (_sent_on, "is read by .* before its wait"),
        (_read_while_reduced_in_place, "is read by .* before its wait"),
        (_overwritten, "still in flight"),
        (_returned, "is returned before its wait"),
        (_forgotten, "never waited for"),
        (_in_another_order, "number 1 is all_gather.* on rank 0, and all_reduce.* on rank 1"),
        (_one_rank_short, "number 1 is missing on rank 0, and all_reduce.* on rank 1"),
        (_groups_in_another_order, "'simulated' on rank 0, and .*'simulated_pairs' on rank 1"),
    ],
)
def test_race_is_a_fault(function, complaint):
    with pytest.raises(Fault, match=complaint):
        _simulate(function)


def test_views_and_other_parts_of_a_buffer_may_be_used_in_flight():
    def function(x):
        started = gather(x[:2], wait=False)
        column = started.T[0]
        x[2:].zero_()
        wait(started)
        return column + x[0, 0]

    assert_equal([each.outputs for each in _simulate(function)], [[torch.tensor([1.0, 1, 2, 2]) + n] for n in (1, 2)])
