"""Index maps against what real chains do to `arange`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.chains import apply, chains
from tpbackend.graph.chains import follow, follow_all, moves_after
from tpbackend.graph.index_map import Factor, IndexMap
from tpbackend.graph.sizes import shape_of
from tpbackend.graph.views import rearrange

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4).map(tuple)


def positions(index_map, value=int):
    factors = [factor for axis in index_map.axes for factor in axis]
    flat = torch.tensor(value(index_map.offset))
    for factor in factors:
        flat = flat[..., None] + torch.arange(value(factor.size)) * value(factor.stride)
    return flat.reshape([value(size) for size in index_map.shape])


def traced(function, source, mode="fake"):
    """The graph, and the map of each node that has one."""
    module = make_fx(function, tracing_mode=mode)(source)
    first, *rest, _ = module.graph.nodes
    maps = {first: IndexMap.identity(shape_of(first))}
    for node in rest:
        if (moved := follow(node, maps)) is not None:
            maps[node] = moved
    return module, maps


def arange(shape):
    return torch.arange(math.prod(shape)).view(shape)


def test_each_map_says_what_its_chain_does_to_arange():
    proven = []

    @settings(max_examples=400)
    @given(st.data(), shapes)
    def check(data, shape):
        steps = data.draw(chains(shape))
        module, maps = traced(lambda x: apply(steps, x), arange(shape))
        run = torch.fx.Interpreter(module, garbage_collect_values=False)
        result = run.run(arange(shape))
        for node, index_map in maps.items():
            if isinstance(run.env[node], torch.Tensor):
                assert torch.equal(positions(index_map), run.env[node])
        final = maps.get(module.graph.output_node().args[0])
        proven.append(final is not None)
        if final is not None:
            assert final.covers(math.prod(shape)) == (
                result.flatten().sort().values.tolist() == arange(shape).flatten().tolist()
            )

    check()
    assert 0.5 < sum(proven) / len(proven) < 1


@settings(max_examples=100)
@given(st.data(), shapes)
def test_rearrange_turns_one_order_into_another(data, shape):
    first, second = (data.draw(chains(shape, keep_all=True)) for _ in range(2))
    module, maps = traced(lambda x: (apply(first, x), apply(second, x)), arange(shape))
    output = module.graph.output_node()
    have, want = output.args[0]
    if have in maps and want in maps:
        output.args = ((rearrange(output, have, shape_of(want), have=maps[have].flat, want=maps[want].flat), want),)
        module.recompile()
        assert torch.equal(*module(arange(shape)))


@pytest.mark.parametrize(("old", "new"), [(torch.uint8, torch.int16), (torch.int32, torch.int16)])
def test_map_after_a_view_as_another_dtype_counts_that_dtypes_elements(old, new):
    proven = []

    @settings(max_examples=60)
    @given(st.data(), shapes)
    def check(data, shape):
        shape = (*shape, 4)
        steps, source = data.draw(chains(shape)), arange((math.prod(shape) * old.itemsize // 2,)).to(new).view(old)
        moved = apply(steps, source.view(shape))
        if not moved.ndim or moved.shape[-1] * old.itemsize % 2:
            return
        module = make_fx(lambda x: apply(steps, x).clone(memory_format=torch.contiguous_format).view(new))(
            source.view(shape)
        )
        first, *_, output = module.graph.nodes
        maps = follow_all(moves_after(first, any_dtype=True), IndexMap.identity(shape))
        proven.append(output.args[0] in maps)
        if proven[-1]:
            assert torch.equal(positions(maps[output.args[0]]), module(source.view(shape)).long())

    check()
    assert 0.2 < sum(proven) / len(proven) < 1


def test_split_and_cat_move_the_rank_between_the_batch_and_the_sequence():
    module, maps = traced(lambda x: torch.cat(x.chunk(3), 1).view(-1, 7), arange((6, 5, 7)))
    rows, columns = maps[module.graph.output_node().args[0]].axes
    assert rows == (Factor(2, 35), Factor(3, 70), Factor(5, 7))
    assert columns == (Factor(7, 1),)


@pytest.mark.versions
def test_symbolic_map_holds_for_other_sizes_and_adds_no_guard():
    def chain(x):
        return torch.cat(x.split(x.shape[1], 0), 1).flatten(0, 1).T

    def source(x):
        return x.new_empty(3 * x.shape[0], x.shape[0], x.shape[1])

    module = make_fx(lambda x: chain(source(x)), tracing_mode="symbolic")(torch.empty(5, 7))
    nodes = list(module.graph.nodes)
    root = next(node for node in nodes if node.target is torch.ops.aten.new_empty.default)
    environment = root.meta["val"].fake_mode.shape_env
    guards = len(environment.guards)
    maps = {root: IndexMap.identity(shape_of(root))}
    for node in nodes[nodes.index(root) + 1 : -1]:
        if (moved := follow(node, maps)) is not None:
            maps[node] = moved
    assert len(environment.guards) == guards
    values = dict(zip(shape_of(nodes[0]), (4, 2), strict=True))
    actual = positions(maps[nodes[-1].args[0]], lambda size: size if isinstance(size, int) else int(size.subs(values)))
    assert torch.equal(actual, chain(arange((12, 4, 2))))
