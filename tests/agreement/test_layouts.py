"""Ranks that send equal shapes with different meanings to one collective get eager's result."""

import pytest
import torch
import torch.distributed as dist

from tests.support.groups import new_group, plain_calls
from tests.support.programs import assert_equal, compile_program, observed, randn


def _programs():
    """For each case, what rank 0 and what rank 1 compute from two square matrices."""
    group = new_group()
    gather, scatter, reduce = group.gather, group.scatter, group.reduce

    def shuffled(x, parts):
        return x.unflatten(1, (parts, -1)).mT.flatten(1)

    return {
        "all-reduce": (lambda x, w: reduce(x @ w), lambda x, w: reduce((x @ w).T)),
        "all-reduce in other parts": (lambda x, w: reduce(shuffled(x @ w, 2)), lambda x, w: reduce(shuffled(x @ w, 3))),
        "scatter": (lambda x, w: scatter(x @ w), lambda x, w: scatter(shuffled(x @ w, 2))),
        "gathered product": (lambda x, w: gather(x @ w), lambda x, w: gather((x @ w).T)),
        "gather": (lambda x, w: gather(x) @ w, lambda x, w: gather(x, 1).T @ w),
        "scatter of a transpose": (lambda x, w: scatter(x @ w), lambda x, w: scatter((x @ w).T)),
        "scatter of a transposed product": (lambda x, w: scatter(x @ w), lambda x, w: scatter(w.T @ x.T)),
        "products side by side": (lambda x, w: gather(x @ w), lambda x, w: gather(x @ w, 1)),
        "gather on the other side": (lambda x, w: gather(x) @ w, lambda x, w: w @ gather(x).T),
        "contracted gather": (lambda x, w: gather(x) @ w, lambda x, w: gather(x).T @ torch.cat([w, w])),
    }


CLASHING = ["all-reduce", "all-reduce in other parts", "scatter", "gathered product", "gather"]
HARMLESS = [
    "scatter of a transpose",
    "scatter of a transposed product",
    "products side by side",
    "gather on the other side",
    "contracted gather",
]


def _compare(program, **options):
    """The decisions, and how many collectives then run plainly."""
    x, w = randn(6, 6), randn(6, 6)
    expected, compiled = program(x, w), compile_program(program, timeout_s=60, **options)
    with observed() as seen:
        assert_equal(compiled(x, w), expected)
    assert_equal(compiled(x, w), expected)
    return seen.outcomes, plain_calls(lambda: compiled(x, w))


def _differ(name, kernels):
    return _compare(_programs()[name][dist.get_rank()], kernels=kernels)


@pytest.mark.parametrize("name", CLASHING)
def test_ranks_that_send_in_different_orders_run_the_plain_collective(ranks, name):
    assert ranks(2).run(_differ, name, "aten") == [(["fused"], 1)] * 2


@pytest.mark.parametrize("kernels", ["aten", "triton"])
@pytest.mark.parametrize("name", HARMLESS)
def test_ranks_that_send_in_the_same_order_fuse(ranks, name, kernels):
    assert ranks(2).run(_differ, name, kernels) == [(["fused"], 0)] * 2


def _symbolic_on_one_rank(options):
    programs = _programs()
    parts = [programs[name][1] for name in ("all-reduce", "gathered product", "gather", "gather on the other side")]
    return _compare(lambda x, w: [part(x, w) for part in parts], dynamic=dist.get_rank() == 0, **options)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="eager"),
        pytest.param({"codegen": "inductor"}, id="inductor", marks=pytest.mark.slow),
        pytest.param({"codegen": "inductor", "cpp_wrapper": True}, id="cpp_wrapper", marks=pytest.mark.slow),
    ],
)
def test_symbolic_layout_equals_a_static_one(ranks, options):
    assert ranks(2).run(_symbolic_on_one_rank, options) == [(["fused"] * 4, 0)] * 2
