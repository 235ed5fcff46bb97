"""`check_pass` as the author of a plugin uses it."""

import logging
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from hypothesis import given, settings
from hypothesis import strategies as st

import tpbackend
from tests.support.plugins import BUILT_IN
from tests.testing.faulty_passes import FAULTS, WAIT, Faulty, calls
from tpbackend import Stage
from tpbackend.graph import Kind, collectives, emit, replace
from tpbackend.runtime import journal
from tpbackend.testing import Program, check_pass, programs
from tpbackend.testing.collectives import gather, reduce

aten = torch.ops.aten


def two_matrices():
    return [torch.randn(4, 8), torch.randn(8, 6)]


ROW_PARALLEL = Program(lambda x, w: reduce(x @ w), two_matrices)


def a_pass(rewrite, stage=Stage.NORMALIZE):
    return Faulty("mine", stage, rewrite, "")


@pytest.mark.versions
def test_program_in_pytorchs_own_collectives():
    def function(x, w):
        return funcol.all_reduce(x @ w, "sum", dist.group.WORLD).softmax(-1)

    summary = check_pass(["wait_insertion", "matmul_all_reduce"], [Program(function, two_matrices, ranks=3)])
    assert (summary.programs, summary.rewritten) == (1, 1)
    assert str(summary).splitlines() == [
        "wait_insertion rewrote 0 of 1 programs (0%)",
        "matmul_all_reduce rewrote 1 of 1 programs (100%)",
    ]


def test_module_with_weights_and_dropout():
    layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 6))
    program = Program(lambda x: {"sum": reduce(layers(x * torch.tensor(2.0)))}, lambda: [torch.randn(4, 8)])
    assert check_pass("matmul_all_reduce", program).rewritten == 1


def test_ranks_with_shards_of_their_own_sizes():
    def inputs():
        return [torch.randn(4, 2 + dist.get_rank()), torch.randn(2 + dist.get_rank(), 6)]

    assert check_pass("matmul_all_reduce", Program(ROW_PARALLEL.function, inputs, ranks=3)).rewritten == 1


def test_backward_is_in_the_graph_if_inputs_learn():
    program = Program(lambda x, w: gather(x) @ w, lambda: [x.requires_grad_() for x in two_matrices()])
    assert check_pass("matmul_reduce_scatter", program).rewritten == 1


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:Raw SymInt")
def test_dynamic_sizes_catch_a_pass_that_takes_them_for_numbers():
    def flatten_before_reducing(graph):
        for wait in calls(graph, WAIT):
            if not calls(graph, aten.reshape.default):
                shape = list(wait.meta["val"].shape)
                graph.output_node().replace_input_with(wait, emit(wait.next, aten.reshape.default, wait, shape))

    assert check_pass(a_pass(flatten_before_reducing), ROW_PARALLEL).rewritten == 1
    with pytest.raises(AssertionError, match="mine"):
        check_pass(a_pass(flatten_before_reducing), ROW_PARALLEL, dynamic=True)
    assert check_pass(BUILT_IN, ROW_PARALLEL, dynamic=True).rewritten == 1


def test_pass_sees_the_operators_of_both_code_generators():
    def seen(**options):
        targets = set()
        program = Program(lambda x, w: reduce(x.t().half().view(8, 2, 2)), two_matrices)
        check_pass(a_pass(lambda graph: targets.update(node.target for node in graph.nodes)), program, options=options)
        return targets

    assert {aten.t.default, aten._to_copy.default, aten.view.default} <= seen(codegen="eager")
    inductors = {aten.permute.default, torch.ops.prims.convert_element_type.default, aten.reshape.default}
    assert inductors <= seen(codegen="inductor")
    assert seen() == seen(codegen="eager") | seen(codegen="inductor")


@torch.library.custom_op("kit_tests::reduced_product", mutates_args=())
def _reduced_product(x: torch.Tensor, w: torch.Tensor, reduction: str) -> torch.Tensor:
    return reduce(x @ w, reduction)


_reduced_product.register_fake(lambda x, w, reduction: x @ w)


def _fusing(reduction, on_rank=(0, 1)):
    def fuse(graph):
        for each in collectives(graph, Kind.ALL_REDUCE) if dist.get_rank() in on_rank else ():
            (wait,), operands = each.node.users, each.inputs[0].args
            replace(wait, emit(wait, torch.ops.kit_tests.reduced_product.default, *operands, reduction))
            graph.erase_node(each.node)

    return a_pass(fuse, Stage.FUSE)


@pytest.mark.versions
def test_operator_of_a_plugin_runs_its_own_kernel():
    assert check_pass(_fusing("sum"), ROW_PARALLEL).rewritten == 1
    with pytest.raises(AssertionError, match="output 0 is wrong"):
        check_pass(_fusing("max"), ROW_PARALLEL)
    with pytest.raises(AssertionError, match=r"on rank 0, and .* inside kit_tests\.reduced_product on rank 1"):
        check_pass(_fusing("sum", on_rank=[1]), ROW_PARALLEL)


def test_pass_that_differs_on_the_last_rank_only():
    rewrite = a_pass(lambda graph: dist.get_rank() == 3 and FAULTS["reduction_in_bfloat16"].rewrite(graph))
    with pytest.raises(AssertionError, match="output 0 is wrong"):
        check_pass(rewrite, Program(ROW_PARALLEL.function, two_matrices, ranks=4))


def test_rounding_is_allowed_for_even_where_terms_cancel():
    def function(x, w):
        return reduce(x @ w + 1000) + reduce(x @ w - 1000)

    assert check_pass("merge_collectives", Program(function, two_matrices)).rewritten == 1


def test_error_in_a_pass_comes_with_the_program():
    with pytest.raises(AssertionError, match=r"(?s)ZeroDivisionError.*def function\(a0\):\n    v0 = reduce\(a0\)"):
        check_pass(a_pass(lambda graph: 1 / 0))


def test_missing_wait_is_the_programs_own_until_a_pass_supplies_it():
    program = Program(lambda x, w: gather(x, wait=False) * reduce(x @ w).sum(), two_matrices)
    assert check_pass("wait_insertion", program).rewritten == 1
    with pytest.raises(AssertionError, match="The program lacked a wait to begin with"):
        check_pass("matmul_all_reduce", program)


def test_idle_pass_gets_a_warning():
    with pytest.warns(UserWarning, match="mine rewrote none of the drawn programs"):
        assert check_pass(a_pass(lambda graph: None), examples=3).programs == 3


def test_strategy_of_ones_own_may_run_out():
    assert check_pass("matmul_all_reduce", st.just(ROW_PARALLEL)).programs == 1


@settings(max_examples=5)
@given(programs(ranks=[8], dtypes=[torch.bfloat16]))
def test_under_given(program):
    assert program.ranks == 8
    assert check_pass(BUILT_IN, program).programs == 1


def test_process_is_left_as_it_was(fake_group, caplog):
    def state():
        random = torch.get_rng_state().tolist()
        return dist.group.WORLD, dist.get_world_size(), random, tpbackend.decisions(), list(journal.events)

    before = state()
    with caplog.at_level(logging.WARNING):
        assert check_pass(BUILT_IN, ROW_PARALLEL).rewritten == 1
    assert state() == before
    assert not caplog.records


def test_only_drawing_needs_hypothesis(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis.strategies", None)
    assert check_pass("matmul_all_reduce", ROW_PARALLEL).rewritten == 1
    with pytest.raises(ImportError, match=r"pip install 'tpbackend\[testing\]'"):
        check_pass("matmul_all_reduce")


def _check(function):
    return check_pass("wait_insertion", Program(function, two_matrices))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_pass("matmul_allreduce"), "did you mean 'matmul_all_reduce'"),
        (lambda: check_pass(Faulty), "must be an object with a name, a stage"),
        (lambda: check_pass([]), "at least one pass"),
        (lambda: check_pass("wait_insertion", []), "no programs"),
        (lambda: check_pass("wait_insertion", two_matrices), "a Program, several, or a strategy"),
        (lambda: check_pass("wait_insertion", examples=0), "examples must be a positive"),
        (lambda: check_pass("wait_insertion", options={"passes": {}}), "cannot use the option 'passes'"),
        (lambda: Program(torch.mm, two_matrices()), "inputs must be a function"),
        (lambda: Program(torch.mm, two_matrices, ranks=0), "ranks must be a positive"),
        (lambda: check_pass("wait_insertion", Program(reduce, lambda: torch.ones(2))), "a list of CPU tensors"),
        (lambda: programs(ranks=4), "ranks must list group sizes"),
        (lambda: programs(dtypes=[torch.int32]), "dtypes must list"),
        (lambda: _check(lambda x, w: x.sum().item()), "depends on a tensor's values"),
        (lambda: _check(lambda x, w: reduce(x if dist.get_rank() else w)), "wrong before any pass has run"),
        (lambda: _check(lambda x, w: dist.all_reduce(x)), "use the functional collectives"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not dist.is_initialized()
