"""A rank that has a plain all-to-all, where its peers have fused theirs, pairs up with them or joins their call."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor  # registers the fake kernel of DTensor's all-to-all

from tests.agreement.test_later_changes import _change_later, _ours, _shuffled
from tests.support.groups import MODES, new_group, plain_calls
from tests.support.programs import assert_equal, c10d, compile_program, randn, wait
from tpbackend.runtime import page
from tpbackend.runtime.agreement import Agreement
from tpbackend.runtime.faults import PeerError


def _exchange(group, x, splits=None):
    splits = splits or [len(x) // group.size] * group.size
    return wait(c10d.all_to_all_single(x.contiguous(), splits, splits, group.name))


def _as_dtensor(group, x, gather_dim, shard_dim):
    return torch.ops._dtensor.shard_dim_alltoall(x, gather_dim, shard_dim, group.name)


def rows_of_a_product(group, x, w, changed):
    product = _shuffled(x @ w)
    return _exchange(group, product.relu() if changed else product)


def columns_of_a_product(group, x, w, changed):
    product = (x @ w).unflatten(2, (2, 4)).permute(2, 1, 0, 3)
    return _exchange(group, product.relu() if changed else product)


def rows_that_arrive(group, x, w, changed):
    arrived = _shuffled(_exchange(group, x).transpose(0, 1))
    return arrived * 2 if changed else arrived @ w


def columns_that_arrive(group, x, w, changed):
    arrived = _exchange(group, x.view(2, 2, 4, 4)).permute(2, 1, 0, 3).flatten(2)
    return arrived * 2 if changed else arrived @ w


def other_side(group, x, w, changed):
    return _exchange(group, x) @ w if changed else _exchange(group, x @ w)


def experts(group, x, w, changed):
    product = x @ torch.stack([w, w.T])
    return _exchange(group, (product.relu() if changed else product).transpose(0, 1))


LAYOUTS = [rows_of_a_product, columns_of_a_product, rows_that_arrive, columns_that_arrive]


@MODES
def test_rank_that_compiles_anew_alone_gets_eagers_result_and_fuses_again(ranks, where, commits):
    programs = [*LAYOUTS, other_side] if commits else [rows_that_arrive, other_side]
    calls = ranks(2, where).run(_change_later, programs, commits, 1, _ours(fuse="always"))
    assert calls == [[0] * len(programs)] * 2


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_plain_all_to_all_joins_the_kernels(ranks, where):
    programs = [*LAYOUTS, experts]
    calls = ranks(2, where).run(_change_later, programs, True, 1, _ours(kernels="triton", fuse="always"))
    assert calls == [[0] * len(programs)] * 2


def _both_forms(group, x, w):
    arrived = _as_dtensor(group, _shuffled(x @ w), 2, 1)
    return _exchange(group, arrived.sin()[..., :8].transpose(0, 1)) @ w, _as_dtensor(group, x.cos(), 1, 0) @ w


def _behind_the_peer(active=True):
    """Each plain collective starts only once a peer has launched a fused call there."""
    ask = Agreement.fused_by_peers

    def ask_late(agreement, collective):
        while page.committed(agreement.peers.page, agreement._position()) is None:
            time.sleep(0.002)
        return ask(agreement, collective)

    return mock.patch.object(Agreement, "fused_by_peers", ask_late if active else ask)


def _leave_compiled_code(commits, from_step):
    """Rank 1 runs eagerly from that step on. Returns the plain calls of the last step."""
    group, x, w = new_group(commits), randn(2, 4, 8), randn(8, 8)
    compiled, expected = compile_program(_both_forms, fuse="always"), _both_forms(group, x, w)

    def step(number):
        leaves = number >= from_step and dist.get_rank() == 1
        with _behind_the_peer(leaves and commits and from_step):
            assert_equal((_both_forms if leaves else compiled)(group, x, w), expected)

    for number in range(4):
        step(number)
    return plain_calls(lambda: step(4))


@MODES
def test_rank_that_leaves_compiled_code_gets_eagers_result(ranks, where, commits):
    calls = ranks(2, where).run(_leave_compiled_code, commits, 2, timeout=100)
    assert calls[0] == (0 if commits else 3)


@MODES
def test_rank_that_never_compiles_pairs_up(ranks, where, commits):
    assert ranks(2, where).run(_leave_compiled_code, commits, 0, timeout=100)[0] == 3


def _turn_uneven(commits, from_step):
    """Rank 1 keeps more rows for itself, so that its splits alone are uneven."""
    group, w = new_group(commits), randn(8, 8)
    compiled = compile_program(lambda x, splits: _exchange(group, x @ w, splits), fuse="always", timeout_s=20)
    steps = [[2, 2 + (step >= from_step and dist.get_rank())] for step in range(4)]
    inputs = [(randn(sum(splits), 8), splits) for splits in steps]
    for (x, splits), expected in zip(inputs, [_exchange(group, x @ w, splits) for x, splits in inputs], strict=True):
        time.sleep(0.1 * dist.get_rank())
        assert_equal(compiled(x, splits), expected)


@pytest.mark.parametrize(("commits", "from_step"), [(False, 2), (True, 0)])
def test_even_splits_pair_with_a_peers_uneven_ones(ranks, commits, from_step):
    ranks(2).run(_turn_uneven, commits, from_step, timeout=100)


def _uneven_with_as_many_bytes():
    group, x, w = new_group(commits=True), randn(4, 8), randn(8, 8)
    compiled = compile_program(lambda: _exchange(group, x @ w), fuse="always", timeout_s=20)
    compiled()
    with _behind_the_peer(dist.get_rank()), pytest.raises(PeerError) as caught:
        _exchange(group, x, [1, 3]) if dist.get_rank() else compiled()
    return str(caught.value)


def test_uneven_splits_never_join_a_launched_call(ranks):
    for message in ranks(2).run(_uneven_with_as_many_bytes, timeout=100):
        assert "uneven all_to_all (sending [1, 3] rows and receiving [1, 3])" in message
