"""Several groups, threads, streams and CUDA graphs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch.fx.experimental.proxy_tensor import make_fx

import tpbackend
from tests.support import exact
from tests.support.groups import new_group
from tests.support.operators import BULK, ENGINE
from tests.support.programs import assert_equal, calls_of, gather, randn, reduce, scatter
from tests.support.ranks import Ranks, device
from tpbackend.compat import distributed
from tpbackend.runtime import device_memory
from tpbackend.runtime.faults import PeerError
from tpbackend.triton_kernels.launch import steps

KERNELS = [("cpu", "aten"), ("cpu", "triton"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]


def _take_turns(kernels, calls):
    """Two threads, each with its own stream on a GPU, take turns on two groups."""
    groups, where = [dist.new_group(), dist.new_group()], device()
    local = threading.local()

    def call(seed):
        if where.type == "cuda" and not hasattr(local, "stream"):
            local.stream = torch.cuda.Stream(where)
            torch.cuda.set_stream(local.stream)
        return exact.errors(exact.OPERATORS[seed // 4 % 4], seed, kernels=kernels, group=groups[seed // 2 % 2])

    exact.operands(0, 1, 1, 1)[0].sum().item()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        wrong = [(first, second)[seed % 2].submit(call, seed).result() for seed in range(calls)]
    if where.type == "cuda":
        torch.cuda.synchronize()
    return int(sum(wrong))


@pytest.mark.parametrize(("where", "kernels"), KERNELS)
def test_threads_streams_and_groups_may_take_turns(ranks, where, kernels):
    assert ranks(2, where).run(_take_turns, kernels, 16 if where == "cpu" else 200) == [0, 0]


def _in_another_order(kernels, shared):
    first = dist.new_group()
    calls = [("all_gather_matmul", first), ("matmul_all_reduce", first if shared else dist.new_group())]
    for operator, group in calls:
        exact.errors(operator, kernels=kernels, group=group)
    operator, group = calls[dist.get_rank()]
    with pytest.raises(PeerError) as caught:
        exact.errors(operator, kernels=kernels, group=group, timeout_s=60.0 if shared else 0.5)
    return str(caught.value)


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_another_order_is_an_error(ranks, kernels):
    assert "made a different call: " in ranks(2).run(_in_another_order, kernels, True)[0]
    assert "rank 1 did not make the call" in ranks(2).run(_in_another_order, kernels, False)[0]


@triton.jit
def _hold(stop):
    """Spin until `stop` is raised. After 20 seconds, give up and count that beside it."""
    deadline = tl.extra.cuda.globaltimer() + 20 * 10**9
    while (tl.atomic_add(stop, 0) == 0) & (tl.extra.cuda.globaltimer() < deadline):
        pass
    tl.atomic_add(stop + 1, 1 - tl.atomic_add(stop, 0))


def _beside_other_kernels():
    """Until the fused calls end, another kernel keeps our matmul off all SMs but 12, and NCCL wants those too."""
    stop, other, big = torch.tensor([1, 0], device="cuda"), dist.new_group(), torch.ones(1 << 12, device="cuda")
    programs = torch.cuda.get_device_properties().multi_processor_count - 12

    def calls():
        wrong, works = 0, []
        for seed, operator in enumerate(exact.OPERATORS * 2):
            works.append(dist.all_reduce(big, dist.ReduceOp.MAX, other, async_op=True))
            wrong += exact.errors(operator, seed, 1024 + seed // 4, 1024, ENGINE if seed >= 4 else BULK)
        for work in works:
            work.wait()
        stop[:1].fill_(1)
        return int(wrong)

    _hold[programs,](stop, num_warps=32)  # loading a kernel can wait for one that runs, so all are loaded first
    wrong = calls()
    stop.zero_().tolist()
    with torch.cuda.stream(torch.cuda.Stream()):
        _hold[programs,](stop, num_warps=32)
    wrong += calls()
    torch.cuda.synchronize()
    return wrong, stop[1].item()


@pytest.mark.gpu
def test_calls_finish_while_other_kernels_hold_most_sms(ranks):
    assert ranks(2, "cuda").run(_beside_other_kernels, timeout=100) == [(0, 0)] * 2


def _replay(replays, path):
    """Three calls on two streams in a graph. Rank 1 captures again once the workspace has grown."""
    group, side = dist.new_group(), torch.cuda.Stream()
    lefts, weight = (each.clone() for each in exact.operands(0, 64, 64, 2))

    def calls():
        side.wait_stream(torch.cuda.current_stream())
        first = exact.run(exact.OPERATORS[0], lefts, weight, group=group, path=path)
        with torch.cuda.stream(side):
            second = exact.run(exact.OPERATORS[1], lefts, weight, ENGINE, group=group, path=path)
        third = exact.run(exact.OPERATORS[2], lefts, weight, group=group, path=path)
        torch.cuda.current_stream().wait_stream(side)
        return first, second, third

    calls()
    wrong, graph = 0, None
    for seed in range(replays):
        if graph is None or (seed, dist.get_rank()) == (replays // 2 + 1, 1):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results = calls()
        lefts.copy_(exact.operands(seed, 64, 64, 2)[0])
        graph.replay()
        for operator, result in zip(exact.OPERATORS, results, strict=False):
            wrong += (result != exact.expected(operator, lefts, weight)).sum()
        if seed % 50 == 0:
            larger = (120, 1024) if path == "low latency" else (2048, 1024)
            sizes = larger if seed == replays // 2 else ()
            wrong += exact.errors(exact.OPERATORS[2], seed, *sizes, group=group, path=path)
    return int(wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["overlapped", "low latency"])
def test_captured_calls_replay_among_eager_ones_and_after_the_workspace_has_grown(ranks, path):
    assert ranks(2, "cuda").run(_replay, 1000, path) == [0, 0]


def _replay_beside_another_stream(rounds):
    """A slow kernel holds up the replay on one rank and the other stream on the other."""
    group, streams, wrong = dist.new_group(), [torch.cuda.Stream(), torch.cuda.Stream()], []
    given = [[each.clone() for each in exact.operands(seed, 64, 64, 2)] for seed in (1, 2)]
    exact.run("matmul_all_reduce", *given[0], group=group)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = [exact.run("matmul_all_reduce", *given[0], group=group) for _ in range(2)]
    for _ in range(rounds):
        with torch.cuda.stream(streams[dist.get_rank()]):
            torch.cuda._sleep(2_000_000)
        for number, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                if number == 0:
                    graph.replay()
                result = exact.run("matmul_all_reduce", *given[1], group=group) if number else replayed[1]
                wrong.append((result != exact.expected("matmul_all_reduce", *given[number])).sum())
    torch.cuda.synchronize()
    return int(sum(wrong))


@pytest.mark.gpu
def test_replay_on_one_stream_keeps_its_place_among_calls_on_another(ranks):
    assert ranks(2, "cuda").run(_replay_beside_another_stream, 50, timeout=100) == [0, 0]


def _capture_without_a_warm_up():
    """The second capture follows one call, and the third is at a size that has not run."""
    group, calls = new_group(), []
    group.reduce(randn(8, 8) @ randn(8, 8))  # which sets NCCL and cuBLAS up, as any capture needs

    def program(x, w):
        return group.scatter(group.gather(x) @ w)

    x, large, w = randn(16, 64), randn(16384, 64), randn(64, 64)
    options = {"codegen": "eager", "fuse": "always"}
    step = tpbackend.optimize(make_fx(program, tracing_mode="symbolic")(x, w), options)
    for rows, warm_up in ((x, False), (x, True), (large, False)):
        if warm_up:
            step(rows, w)
        with (
            mock.patch.object(distributed, "all_gather", side_effect=distributed.all_gather) as plain,
            torch.cuda.graph(graph := torch.cuda.CUDAGraph()),
        ):
            result = step(rows, w)
        rows.normal_()
        graph.replay()
        assert_equal(result, program(rows, w))
        calls.append(plain.call_count)
    return calls


@pytest.mark.gpu
def test_capture_is_plain_without_a_warm_up_and_fused_after_one(ranks):
    assert ranks(2, "cuda").run(_capture_without_a_warm_up, timeout=100) == [[1, 0, 1]] * 2


def _train_beside_a_loader():
    def load():
        while not done.is_set():
            torch.empty(1 << 16).pin_memory().cuda(non_blocking=True).sum().item()
            torch._C._host_emptyCache()  # so that each batch is a new allocation of the driver's

    done, wrong = threading.Event(), 0
    with ThreadPoolExecutor(1) as loader, mock.patch.object(steps, "captured", side_effect=steps.captured) as captured:
        loading = loader.submit(load)
        for rows in range(8, 48):
            given = exact.operands(0, rows, 8, 3)
            for _ in range(4):
                result = exact.run("all_gather_matmul", *given)
                wrong += int((result != (given[0][0] @ given[1]).repeat(3, 1)).sum())
                del result
        done.set()
        loading.result()
    return wrong, captured.call_count


@pytest.mark.gpu
def test_our_own_captures_survive_a_thread_that_pins_memory(fake_group):
    with mock.patch("tests.support.exact.device", return_value=torch.device("cuda")):
        exact._numbers.cache_clear()
        wrong, captures = _train_beside_a_loader()
    exact._numbers.cache_clear()
    assert wrong == 0
    assert captures >= 20


def _reduce_overhead(replays, fuse):
    def program(x, weight):
        return gather(x) @ weight, scatter(x @ weight), reduce(x @ (weight + 0))

    options = {"mode": "reduce-overhead", "strict": True, "timeout_s": 100, "fuse": fuse}
    compiled, wrong = torch.compile(program, backend="tpbackend", options=options, dynamic=False), 0
    for seed in range(replays):
        lefts, weight = (each.clone() for each in exact.operands(seed, 64, 64, 2))
        for operator, result in zip(exact.OPERATORS, compiled(lefts[dist.get_rank()], weight), strict=False):
            wrong += (result != exact.expected(operator, lefts, weight)).sum()
        if seed % 50 == 0:
            wrong += exact.errors(exact.OPERATORS[2], seed, *((4000, 1024) if seed == replays // 2 else ()))
    on_the_host = calls_of(lambda: compiled(lefts[dist.get_rank()], weight))
    return int(wrong), [name for name in on_the_host if name.startswith(("tpbackend::", "_c10d"))]


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", ["auto", "always"])
def test_reduce_overhead_replays_the_fused_operators(ranks, fuse):
    ranks(2, "cuda").close()  # so that the workspace is first made while PyTorch warms the graph up
    assert ranks(2, "cuda").run(_reduce_overhead, 1000, fuse) == [(0, [])] * 2


def _after_a_subgroup():
    pair = dist.new_group([0, 1])
    wrong = exact.errors("matmul_all_reduce", group=pair) if dist.get_rank() < 2 else 0
    return int(wrong + exact.errors("matmul_all_reduce", timeout_s=30.0))


@pytest.mark.gpu
def test_ranks_with_different_histories_of_workspaces_meet():
    with Ranks(3, "cuda") as pool:
        assert pool.run(_after_a_subgroup, timeout=100) == [0] * 3


def _run_out_of_device_memory():
    group, mappings = dist.new_group(), device_memory.Mappings
    with (
        mock.patch.object(device_memory, "Mappings", lambda size, where: mappings(size << 22 * dist.get_rank(), where)),
        mock.patch("tpbackend.runtime.obstacles.log") as log,
    ):
        wrong = sum(exact.errors(operator, group=group) for operator in exact.OPERATORS)
    return int(wrong), ["rank 1 cannot allocate" in str(call.args[-1]) for call in log.warning.call_args_list]


@pytest.mark.gpu
def test_all_ranks_fall_back_when_one_has_no_device_memory(ranks):
    assert ranks(2, "cuda").run(_run_out_of_device_memory) == [(0, [True])] * 2
