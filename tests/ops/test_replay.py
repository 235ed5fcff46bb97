"""A call that comes again is replayed, and only if nothing that it depends on has changed."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.operators import ENGINE, TRANSPORTS, gather_matmul, matmul_reduce, matmul_scatter, settings
from tests.support.programs import assert_equal, randn
from tpbackend.ops import replay
from tpbackend.triton_kernels.launch import Launch, driver, steps

KERNEL = [Launch(None, 1, (), (), None)]
COPY = [steps.Branch.FORK, steps.Copy(1 << 30, 0, 4), steps.Branch.JOIN]


def _start(planned):
    if (trace := steps.trace.get()) is not None:
        trace += planned
    return []


@pytest.fixture
def replayed():
    """Makes a call on a stand-in for a GPU, and says whether that was a replay."""
    calls = {}

    def run(body, *operands, key=0):
        fused = mock.Mock(side_effect=body)
        replay.run(fused, calls, key, operands)
        return not fused.called

    with (
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=False),
        mock.patch.object(replay, "order_of", return_value=mock.Mock(run=lambda launch, _: launch(0))),
        mock.patch.object(steps, "captured", return_value=mock.Mock(spec=driver.Graph)),
    ):
        yield run


def test_third_call_is_replayed_unless_its_key_or_an_address_differs(replayed):
    x = torch.zeros(8, 4)
    assert [replayed(lambda: _start(KERNEL), x) for _ in range(4)] == [False, False, True, True]
    assert not replayed(lambda: _start(KERNEL), x[4:])
    assert not replayed(lambda: _start(KERNEL), x, key=1)


def test_replay_repeats_the_operators_that_write_to_memory_which_is_there(replayed):
    x, y = torch.eye(2), torch.zeros(2, 2)
    for value in range(4):
        x.fill_(value)
        assert replayed(lambda: [torch.mm(x, x.T, out=y)][:0], x, y) == (value > 1)
        assert y.eq(2 * value**2).all()


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda x: [x.clone()][:0], id="a temporary that PyTorch computes"),
        pytest.param(lambda x: [x], id="a result that the call has not allocated"),
        pytest.param(lambda x: _start(COPY[:2]) or [x.add_(1)][:0] or _start(COPY[2:]), id="cuBLAS beside a copy"),
    ],
)
def test_call_with_work_that_a_recording_would_lose_is_never_replayed(replayed, body):
    x = torch.zeros(4, 4)
    assert not any(replayed(lambda: body(x), x) for _ in range(8))


def test_copy_is_recorded_again_once_its_memory_is_another_allocation(replayed):
    x, buffer = torch.zeros(4), torch.zeros(16, dtype=torch.uint8)
    with (
        mock.patch.object(replay, "_ALLOCATIONS", {torch.ops.aten.alias.default}),
        mock.patch.object(torch, "empty", return_value=buffer),
    ):
        for allocation, expected in [(1, [False, False, True]), (2, [False, True, True])]:
            with mock.patch.object(driver, "allocation_at", return_value=allocation):
                assert [replayed(lambda: [buffer[...]][:0] or _start(COPY), x) for _ in range(3)] == expected


def test_oldest_calls_are_forgotten(replayed):
    x = torch.zeros(1)
    with mock.patch.object(replay, "_MOST_CALLS", 3):
        replays = [replayed(lambda: _start(KERNEL), x, key=key) for key in (0, 0, 0, 1, 2, 0, 3, 0)]
    assert replays == [0, 0, 1, 0, 0, 1, 0, 0]


def test_graphs_are_bounded_and_optional(replayed):
    x = torch.zeros(1)
    with mock.patch.object(steps, "captured", side_effect=driver.DriverError):
        assert not any(replayed(lambda: _start(KERNEL), x) for _ in range(8))
    with mock.patch.object(replay, "_MOST_GRAPHS", 0):
        assert not any(replayed(lambda: _start(COPY), x, key=1) for _ in range(8))


def _train(transport, k):
    size, rank = dist.get_world_size(), dist.get_rank()
    whole, w = randn(size, 96, k).bfloat16(), randn(k, 64).bfloat16()
    how = settings(transport, 60.0, dist.new_group())
    with mock.patch.object(driver.Graph, "launch", autospec=True, side_effect=driver.Graph.launch) as launch:
        for step in range(10):
            torch.manual_seed(step)
            whole.normal_(), w.normal_()
            rows = whole.flatten(0, 1)
            expected = rows @ w
            assert_equal(gather_matmul(whole[rank][None], [w], False, how)[0], expected)
            assert_equal(matmul_scatter([rows[None]], [w], "avg", how)[0], expected.chunk(size)[rank])
            assert_equal(matmul_reduce(rows, w, "avg", how), expected)
            del expected
    return launch.call_count


@pytest.mark.gpu
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_replays_see_new_values(ranks, transport):
    assert min(ranks(3, "cuda").run(_train, transport, 64)) >= 15
    assert min(ranks(3, "cuda").run(_train, transport, 63)) >= 15  # with the copies of the scatters' unaligned rows


@pytest.mark.gpu
def test_copies_are_not_replayed_on_memory_that_was_freed(fake_group):
    """The allocator's next block lies at the same address."""
    weight = torch.ones(1024, 1024, device="cuda")
    with mock.patch.object(driver.Graph, "launch", autospec=True, side_effect=driver.Graph.launch) as launch:
        for life in range(20):
            shard = torch.full((1, 2048, 1024), float(life), device="cuda")
            # The first call's new blocks may swap places for the second. Two calls at one address make a graph.
            for call in range(4):
                launch.reset_mock()
                product, whole = gather_matmul(shard, [weight], True, settings(ENGINE, 10.0))
                assert (product.min().item(), whole.max().item()) == (1024 * life, life)
                assert launch.called or call < 3
                del product, whole
            torch.cuda.empty_cache()
