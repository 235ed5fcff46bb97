"""Ranks that send equal shapes with different meanings to one collective get eager's result or an error."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.programs import assert_equal, c10d, compile_program, meeting_after_compiling, observed, randn, wait
from tpbackend.runtime.faults import PeerError


def _programs(name):
    """For each case, what rank 0 and what rank 1 compute from two square matrices."""
    group = dist.new_group().group_name

    def gather(x, dim=0):
        whole = wait(c10d.all_gather_into_tensor(x.contiguous(), 2, group))
        return torch.cat(whole.chunk(2), 1) if dim else whole

    def scatter(x):
        return wait(c10d.reduce_scatter_tensor(x.contiguous(), "sum", 2, group))

    def reduce(x):
        return wait(c10d.all_reduce(x.contiguous(), "sum", group))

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
    }[name]


CLASHING = ["all-reduce", "all-reduce in other parts", "scatter", "gathered product", "gather"]
HARMLESS = [
    "scatter of a transpose",
    "scatter of a transposed product",
    "products side by side",
    "gather on the other side",
    "contracted gather",
]


def _compare(program, **options):
    x, w = randn(6, 6), randn(6, 6)
    expected = program(x, w)
    with observed() as seen:
        assert_equal(compile_program(program, timeout_s=60, **options)(x, w), expected)
    return seen.outcomes


def _differ(name, kernels):
    try:
        return _compare(_programs(name)[dist.get_rank()], kernels=kernels)
    except PeerError as error:
        return str(error)


@pytest.mark.parametrize("name", CLASHING)
def test_ranks_that_share_a_workspace_name_the_layout(ranks, name):
    for message in ranks(2).run(_differ, name, "aten"):
        assert "and permuted by" in message


@pytest.mark.parametrize("kernels", ["aten", "triton"])
@pytest.mark.parametrize("name", HARMLESS)
def test_ranks_that_send_in_the_same_order_fuse(ranks, name, kernels):
    assert ranks(2).run(_differ, name, kernels) == [["fused"]] * 2


def _without_a_workspace(name):
    with mock.patch("tpbackend.runtime.groups.MAX_SLOT_BYTES", 0):
        return _differ(name, "aten")


@pytest.mark.parametrize("name", CLASHING)
def test_ranks_without_a_workspace_send_what_eager_does(ranks, name):
    assert ranks(2).run(_without_a_workspace, name) == [["fused"]] * 2


def _read_a_term_on_one_rank(name):
    reduced, reads = _programs(name)[0], dist.get_rank() == 0

    def program(x, w):
        first = reduced(x, w)
        total = first + reduced(w, x)
        return (total, first) if reads else total

    with pytest.raises(PeerError) as caught:
        _compare(program)
    return str(caught.value)


@pytest.mark.parametrize("name", ["all-reduce", "scatter"])
def test_merged_reduction_does_not_pair_with_one_of_its_terms(ranks, name):
    for message in ranks(2).run(_read_a_term_on_one_rank, name):
        assert "2 merged into one" in message


def _start_reading_a_term(name, options, slot_bytes):
    """All ranks merge at first. Then rank 0 comes with a new graph, and rank 1 with the old one."""
    reduced, x, w = _programs(name)[0], randn(6, 6), randn(6, 6)

    def program(reads):
        first = reduced(x, w)
        total = first + reduced(w, x)
        return (total, first) if reads else total

    compiled = compile_program(program, timeout_s=2, **options)
    with mock.patch("tpbackend.runtime.groups.MAX_SLOT_BYTES", slot_bytes), meeting_after_compiling():
        assert_equal(compiled(False), program(False))
        expected = program(True)
        if dist.get_rank() == 0:
            return assert_equal(compiled(True), expected)
        with pytest.raises(PeerError) as caught:
            compiled(False)
    program(True)  # which rank 0 is still waiting for
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "options", "slot_bytes"),
    [
        ("all-reduce", {"passes": {"matmul_all_reduce": False}}, 1 << 30),
        ("scatter", {}, -1),
        pytest.param("all-reduce", {}, -1, marks=pytest.mark.exhaustive),
        pytest.param("scatter", {"passes": {"matmul_reduce_scatter": False}}, -1, marks=pytest.mark.exhaustive),
    ],
)
def test_merged_reduction_that_runs_plainly_does_not_pair_with_one_of_its_terms(ranks, name, options, slot_bytes):
    _, message = ranks(2).run(_start_reading_a_term, name, options, slot_bytes)
    assert "2 merged into one" in message
    assert "rank 0 did not make the call" in message


def _symbolic_on_one_rank(options):
    parts = [_programs(name)[1] for name in ("all-reduce", "gathered product", "gather", "gather on the other side")]
    return _compare(lambda x, w: [part(x, w) for part in parts], dynamic=dist.get_rank() == 0, **options)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="eager"),
        pytest.param({"codegen": "inductor"}, id="inductor", marks=[pytest.mark.slow, pytest.mark.versions]),
        pytest.param({"codegen": "inductor", "cpp_wrapper": True}, id="cpp_wrapper", marks=pytest.mark.slow),
    ],
)
def test_symbolic_layout_equals_a_static_one(ranks, options):
    assert ranks(2).run(_symbolic_on_one_rank, options) == [["fused"] * 4] * 2
