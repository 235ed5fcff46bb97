"""Time calls on the GPU and on the host."""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from .partitions import held

Run = Callable[[], object]

_CALLS = 4  # in one graph
_ROUNDS = 15
capture_stream = functools.cache(lambda: torch.cuda.Stream())  # the scale rig replaces this


def graph_of(run: Run, stream: torch.cuda.Stream, calls: int = 1) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin()  # `torch.cuda.graph` also collects garbage, which takes longer than most timings
        for _ in range(calls):
            run()
        graph.capture_end()
    return graph


def captured(run: Run, calls: int = _CALLS) -> torch.cuda.CUDAGraph:
    # Autograd ties tensors to the stream that first used them, so the warm-up runs where the capture will.
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        for _ in range(min(calls, 3)):
            run()
    torch.cuda.synchronize()
    return graph_of(run, capture_stream(), calls)


def in_turn(runs: Mapping[str, Run], rounds: int = _ROUNDS) -> dict[str, float]:
    """The median microseconds of each run. They take turns, so that all meet the same clocks."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            run()  # the timed run is queued behind this one, which hides its launch
            start.record()
            run()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1000)
    return {name: statistics.median(times) for name, times in samples.items()}


def device_microseconds(
    runs: Mapping[str, Run], calls: int = _CALLS, rounds: int = _ROUNDS, held_multiprocessors: int = 0
) -> dict[str, float]:
    """One call's time on the device, replayed from a CUDA graph, while another kernel may hold some SMs."""
    torch.cuda.empty_cache()  # of the last graphs' pools, which a capture could not free
    replays = {name: captured(run, calls).replay for name, run in runs.items()}
    for replay in replays.values():
        replay()
    with held(held_multiprocessors) if held_multiprocessors else contextlib.nullcontext():
        return {name: total / calls for name, total in in_turn(replays, rounds).items()}


def host_microseconds(run: Run) -> float:
    """How long a call takes to return, outside any capture. Bursts are short, so the launch queue never fills."""
    samples = []
    for _ in range(5):
        torch.cuda.synchronize()
        for _ in range(6):
            start = time.perf_counter()
            run()
            samples.append((time.perf_counter() - start) * 1e6)
    return statistics.median(samples)


def timeline(run: Run) -> str:
    """When each kernel of one replayed call starts and ends."""
    graph = captured(run)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(3):
            graph.replay()
        torch.cuda.synchronize()
        time.sleep(0.05)  # the GPU's clock may be ahead, and the profiler drops what seems to follow its end
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    last = events[-(len(events) // (3 * _CALLS)) :]
    zero = last[0].time_range.start
    return ", ".join(f"{e.name[:16]} {e.time_range.start - zero:.0f}-{e.time_range.end - zero:.0f}" for e in last)


def on_cpu_ranks(runs: Mapping[str, Run], seconds: float, rounds: range) -> dict[str, float]:
    """Each run's median microseconds on the slower rank, over as many of these rounds as fit in about that time."""

    def once(run: Run) -> float:
        dist.barrier()
        start = time.perf_counter()
        run()
        dist.all_reduce(longest := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
        return longest.item()

    count = min(max(int(seconds / sum(map(once, runs.values()))), rounds.start), rounds.stop)
    # A call is slower after one of Gloo's than after one of ours, so the order changes, alike on both ranks.
    orders = [random.Random(seed).sample(list(runs), len(runs)) for seed in range(count)]
    samples = [{name: once(runs[name]) for name in order} for order in orders]
    return {name: statistics.median(each[name] for each in samples) * 1e6 for name in runs}
