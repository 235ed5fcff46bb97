import re

import pytest
import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import tpbackend
from tests.support import llama
from tests.support.programs import (
    assert_equal,
    c10d,
    check,
    compile_program,
    gather,
    observed,
    randn,
    reduce,
    scatter,
    start_gather,
    wait,
    world,
)
from tpbackend.pipeline.runner import Pipeline
from tpbackend.testing import check_pass, programs

UNFUSED = dict.fromkeys(("all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"), False)
OFF = {"overlap_scheduling": False}
_SHORT = {
    "wait_tensor": "wait",
    "all_gather_into_tensor": "gather",
    "reduce_scatter_tensor": "scatter",
    "all_reduce": "reduce",
}


@torch.library.custom_op("overlap_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def _short(names):
    names = [re.sub("_out$|_$|_tensor(?=$)(?<=wait_tensor)", "", name) for name in names]
    return " ".join(_SHORT.get(name, name) for name in names if name not in ("detach", "empty", "getitem"))


def _graph(function, *inputs, **options):
    module = make_fx(function, tracing_mode="fake")(*inputs)
    options["passes"] = {"collective_inplacing": False, **options.get("passes", {})}
    Pipeline.configure({"codegen": "eager", "verify": True, **options})[0](module.graph)
    return module.graph


def _order(function, *inputs, **options):
    nodes = _graph(function, *inputs, **options).nodes
    return _short(node.target.__name__.split(".")[0] for node in nodes if node.op == "call_function")


def _generated(function):
    """The result, and the matmuls, collectives and waits of each graph's generated code."""
    with observed():
        result, sources = run_and_get_code(function)
    calls = r"^ +(?:\w+ = )?(?:extern_kernels|torch\.ops\._c10d_functional|torch\.ops\.tpbackend)\.(\w+)"
    return result, [_short(re.findall(calls, source, re.MULTILINE)).replace("addmm", "mm") for source in sources]


def independent(x, w):
    before = x @ w
    return before, reduce(x.sin()).cos(), w @ w


@pytest.mark.usefixtures("fake_group")
class TestOrder:
    def test_collective_starts_early_and_is_waited_for_late(self):
        assert _order(independent, randn(4, 4), randn(4, 4), passes=OFF) == "mm sin reduce wait cos mm"
        assert _order(independent, randn(4, 4), randn(4, 4)) == "sin reduce mm mm wait cos"

    def test_all_reduce_starts_before_other_readers_of_its_input(self):
        assert _order(lambda x: (x @ x, reduce(x)), randn(4, 4)) == "reduce mm wait"

    def test_graph_with_nothing_to_gain_stays_as_it_is(self):
        def program(x, w):
            early = w.t()
            return reduce(x.sin()) @ early, w.view(-1)

        inputs = randn(4, 4), randn(4, 4)
        assert _order(program, *inputs) == _order(program, *inputs, passes=OFF) == "t sin reduce wait mm view"

    def test_collectives_of_all_groups_and_unknown_operators_keep_their_order(self):
        other = dist.new_group().group_name

        def program(x, w):
            late = reduce((x @ w).sin())
            return late.cos(), opaque(x), wait(c10d.all_reduce(w, "max", other)), gather(x)

        order = _order(program, randn(4, 4), randn(4, 4))
        assert order == "mm sin reduce opaque reduce gather wait cos wait wait"

    def test_random_numbers_are_drawn_in_their_order(self):
        def program(x):
            return torch.rand_like(x).cos(), reduce(torch.randn_like(x))

        assert _order(program, randn(4, 4)) == "rand_like randn_like reduce cos wait"

    def test_nothing_passes_a_write(self):
        def program(x, w):
            before = x @ w
            x.add_(1)
            result = reduce(w).sin()
            w.mul_(2)
            return before, result, x @ w

        assert _order(program, randn(4, 4), randn(4, 4)) == "mm add reduce wait sin mul mm"

    def test_collective_is_not_in_flight_while_inductor_may_overwrite_its_input(self):
        def program(x):
            sent = x.sin()
            result = reduce(sent).cos()
            return result, torch.slice_scatter(sent, x[:1], 0, 0, 1)

        order = _order(program, randn(4, 4)).split()
        assert order.index("wait") < order.index("slice_scatter")

    @pytest.mark.parametrize(("mib", "ahead"), [(0, 1), (1, 2), (2, 3), (512, 4)])
    def test_budget_bounds_how_many_weights_are_prefetched(self, mib, ahead):
        def program(x, *shards):
            for shard in shards:
                x = x @ gather(shard)
            return x

        shards = [torch.empty(160, 480) for _ in range(4)]  # 0.88 MiB when gathered
        order = _order(program, randn(2, 480), *shards, passes=UNFUSED, overlap_memory_mib=mib).split()
        assert order[: order.index("mm")].count("gather") == ahead

    def test_symbolic_sizes_gain_no_guard(self):
        module = make_fx(independent, tracing_mode="symbolic")(randn(6, 4), randn(4, 4))
        shapes = next(iter(module.graph.nodes)).meta["val"].fake_mode.shape_env
        guards = list(shapes.guards)
        assert tpbackend.graph.overlap_collectives(module.graph, 2**20, inductor=False) is None
        assert shapes.guards == guards
        names = [node.name for node in module.graph.nodes]
        assert names.index("all_reduce") < names.index("mm")

    @pytest.mark.parametrize("mib", [0, 512])
    def test_fused_calls_count_the_same_twins_whatever_the_budget(self, mib):
        def program(x, w):
            return gather(x).sin(), gather(x + 1) @ w, gather(x + 2).cos()

        graph = _graph(program, randn(4, 4), randn(4, 4), overlap_memory_mib=mib)
        (fused,) = [node for node in graph.nodes if "all_gather_matmul" in node.name]
        assert not fused.kwargs.get("twins")

    @pytest.mark.parametrize("option", ["reorder_for_compute_comm_overlap", "bucket_all_reduces_fx"])
    def test_it_stands_down_for_inductors_own_scheduling(self, option):
        tpbackend.decisions(clear=True)
        with torch._inductor.config.patch({option: "all" if "bucket" in option else True}):
            assert _order(independent, randn(4, 4), randn(4, 4), codegen="inductor") == "mm sin reduce wait cos mm"
        assert f"overlap_scheduling: Inductor's {option} is on" in tpbackend.decisions(clear=True)[0].reason


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), "1", True])
def test_bad_budget_is_named(bad):
    with pytest.raises(ValueError, match="'overlap_memory_mib' must be a finite number of MiB"):
        Pipeline.configure({"overlap_memory_mib": bad})


@pytest.mark.parametrize(
    ("passes", "mib", "gradients"),
    [
        (["overlap_scheduling"], 512, False),
        (["wait_insertion", "overlap_scheduling", "collective_inplacing"], 1e-3, True),
    ],
)
def test_random_programs_keep_their_values_and_a_second_run_changes_nothing(passes, mib, gradients):
    summary = check_pass(passes, programs(gradients=gradients), examples=50, options={"overlap_memory_mib": mib})
    assert summary.by_pass["overlap_scheduling"] >= 8


def _uneven(mib):
    """The last rank's work is too large for the budget, and only the first reads `extra`."""
    rank = dist.get_rank()

    def program(x, up, down):
        hidden = (gather(x) @ up).relu()
        local = hidden.T @ hidden
        extra = reduce(x.cos()) * 2
        result = local, scatter(hidden.cos() @ down).sin(), gather(x + 1).tanh()
        return result if rank else (*result, extra)

    width = (4, 4, 200)[rank]
    inputs = randn(2, 8), randn(8, width), randn(width, 8)
    return _short(check(program, *inputs, passes=UNFUSED, overlap_memory_mib=mib).operators)


def test_ranks_may_differ_in_their_schedules_but_not_in_the_order_of_collectives(ranks):
    orders = ranks(3).run(_uneven, 0.004)
    assert orders[1] != orders[2]
    assert [re.findall("gather|scatter|reduce", order) for order in orders] == [
        ["gather", "reduce", "scatter", "gather"]
    ] * 3


def _llama_backward():
    layer, inputs = llama.block()
    arguments = inputs(2, 4)
    torch.compiler.reset()
    compiled = compile_program(layer, passes=UNFUSED, codegen="inductor")
    actual, orders = _generated(lambda: llama.step(compiled, *arguments))
    if dist.get_backend() != "fake":
        assert_equal(actual, llama.step(layer, *arguments), 1e-4)
    return orders[-1]


def _assert_weight_gradients_are_hidden(order):
    assert order.count("scatter mm") == 2
    assert "".join(re.findall("(?:gather|scatter)(.*?)wait", order)).count("mm") == 7


@pytest.mark.slow
@pytest.mark.usefixtures("fake_group")
def test_generated_backward_of_a_llama_block_runs_all_weight_gradients_beside_collectives():
    _assert_weight_gradients_are_hidden(_llama_backward())


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_scheduled_llama_block_equals_eager(ranks, where):
    for order in ranks(2, where).run(_llama_backward):
        _assert_weight_gradients_are_hidden(order)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(whole := gather(x), w)
        return whole @ w

    @staticmethod
    def backward(context, gradient):
        whole, w = context.saved_tensors
        for_weight = whole.T @ gradient
        return scatter(gradient @ w.T), for_weight


def _linear_step():
    x, w, gradient = randn(4, 8).requires_grad_(), randn(8, 16).requires_grad_(), randn(8, 16)
    torch.compiler.reset()
    compiled = compile_program(lambda x, w: _Linear.apply(x, w), codegen="inductor", passes=UNFUSED)
    actual, orders = _generated(lambda: torch.autograd.grad(compiled(x, w), (x, w), gradient))
    assert_equal(actual, torch.autograd.grad(_Linear.apply(x, w), (x, w), gradient))
    return orders[-1]


def test_generated_code_computes_the_weight_gradient_while_the_scatter_is_in_flight(ranks):
    assert ranks(2).run(_linear_step) == ["mm scatter mm wait"] * 2


@pytest.mark.usefixtures("fake_group")
@pytest.mark.parametrize(("mib", "ahead"), [(0, 1), pytest.param(1, 2, marks=pytest.mark.versions)])
def test_generated_code_prefetches_within_the_budget(mib, ahead):
    def program(x, shards):
        for shard in shards:
            x = x @ gather(shard)
        return x

    compiled = compile_program(program, codegen="inductor", passes=UNFUSED, overlap_memory_mib=mib)
    _, (order,) = _generated(lambda: compiled(randn(2, 480), [randn(160, 480) for _ in range(4)]))
    assert order.partition("mm")[0].count("gather") == ahead


def _route(codegen):
    def program(x, w):
        before, chosen = x @ w, x[x[:, 0] > 0]
        sums = [wait(part) for part in c10d.all_reduce_coalesced([chosen.sum(0), x.exp()], "sum", world())]
        return before, [part.sin() for part in sums], gather(x).cos(), (chosen @ w).sum(0), w @ w

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        return _short(check(program, randn(6, 4), randn(4, 4), codegen=codegen).operators)


@pytest.mark.parametrize("codegen", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_coalesced_collectives_are_scheduled_beside_sizes_that_depend_on_data(ranks, codegen):
    for order in ranks(3).run(_route, codegen):
        assert order.index("gather") < order.index("wait")


def prefetching(layers, dim=0):
    def program(x, shard, up, down):
        weight = start_gather(shard)
        for _ in range(layers):
            x = (x @ up) @ down
        weight = wait(weight)
        return x @ (torch.cat(weight.chunk(dist.get_world_size()), dim) if dim else weight)

    return program


def _prefetch(layers):
    width = (40, 12, 2)[dist.get_rank()]
    inputs = randn(5, 12), randn(12 // dist.get_world_size(), 12), randn(12, width), randn(width, 12)
    compiled = check(prefetching(layers), *inputs, strict=True)
    return [(decision.outcome == "fused", "already hides it" in decision.reason) for decision in compiled.decisions]


def test_gather_that_whole_layers_hide_is_left_on_every_rank_even_if_strict(ranks):
    assert ranks(3).run(_prefetch, 2) == [[(False, True)]] * 3


@pytest.mark.usefixtures("fake_group")
class TestHidden:
    @staticmethod
    def fuses(program, shard=(4, 12), **options):
        order = _order(program, randn(5, 12), randn(*shard), randn(12, 7), randn(7, 12), strict=True, **options)
        return "all_gather_matmul" in order

    def test_it_takes_a_layer_of_four_matmuls_and_more_for_a_wide_weight(self):
        assert [self.fuses(prefetching(layers)) for layers in (1, 2)] == [True, False]
        assert [self.fuses(prefetching(layers), (4, 48)) for layers in (3, 4)] == [True, False]

    @pytest.mark.parametrize("options", [{"fuse": "always"}, {"passes": OFF}, {"overlap_memory_mib": 0}])
    def test_it_fuses_if_asked_to_or_if_nothing_keeps_it_in_flight(self, options):
        assert self.fuses(prefetching(2), **options)

    def test_it_fuses_if_that_spares_a_copy(self):
        assert self.fuses(prefetching(2, dim=1), (12, 4))

    def test_work_that_a_peer_might_drop_does_not_count(self):
        def program(x, shard, up, down):
            weight = start_gather(shard)
            return x @ up @ down @ up @ down @ up @ down, x @ wait(weight)

        assert self.fuses(program)

    def test_work_that_an_earlier_fusion_takes_away_does_not_count(self):
        def program(x, shard, up, down):
            first, second = start_gather(shard), start_gather(shard + 1)
            return (x @ wait(first) @ wait(first) @ wait(first) @ wait(first)) @ wait(second)

        tpbackend.decisions(clear=True)
        _order(program, randn(5, 12), randn(4, 12), randn(12, 7), randn(7, 12))
        assert not any("hides" in decision.reason for decision in tpbackend.decisions(clear=True))

    def test_generated_code_keeps_it_in_flight(self):
        compiled = compile_program(prefetching(2), codegen="inductor")
        _, orders = _generated(lambda: compiled(randn(5, 12), randn(4, 12), randn(12, 7), randn(7, 12)))
        assert orders == ["gather mm mm mm mm wait mm"]
