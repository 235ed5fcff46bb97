"""Time calls on the GPU and on the host."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Run = Callable[[], object]

_CALLS = 4  # in one graph
_ROUNDS = 15
_capture_stream = functools.cache(torch.cuda.Stream)


def captured(run: Run) -> torch.cuda.CUDAGraph:
    # Autograd ties tensors to the stream that first used them, so the warm-up runs where the capture will.
    stream, graph = _capture_stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(_CALLS):
            run()
    return graph


def in_turn(runs: Mapping[str, Run]) -> dict[str, float]:
    """The median microseconds of each run. They take turns, so that all meet the same clocks."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            run()  # the timed run is queued behind this one, which hides its launch
            start.record()
            run()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1000)
    return {name: statistics.median(times) for name, times in samples.items()}


def device_microseconds(runs: Mapping[str, Run]) -> dict[str, float]:
    """One call's time on the device, replayed from a CUDA graph."""
    graphs = {name: captured(run) for name, run in runs.items()}
    return {name: total / _CALLS for name, total in in_turn({n: graph.replay for n, graph in graphs.items()}).items()}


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
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    last = events[-(len(events) // (3 * _CALLS)) :]
    zero = last[0].time_range.start
    return ", ".join(f"{e.name[:16]} {e.time_range.start - zero:.0f}-{e.time_range.end - zero:.0f}" for e in last)
