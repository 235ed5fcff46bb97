"""Keep the fused operators of one GPU in the order of their calls, whatever their threads, streams and CUDA graphs.

Each call waits for an event, and then records it. A graph waits for that event before its first fused call and records
it after its last, so a replay takes its place in the order when it is launched, although the host sees nothing of it.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from cuda.bindings import driver as cu

from ..compat.tensors import current_stream
from ..triton_kernels.launch.driver import call, capture_id, new_event

T = TypeVar("T")

# CUDA 13 gave these the names of their first versions.
_add_edges = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)
_remove_edges = getattr(cu, "cuGraphRemoveDependencies_v2", cu.cuGraphRemoveDependencies)


class StreamOrder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        with torch.cuda.device(device):
            self._last_call, self._last_captured_call = new_event(), new_event()
        self._stream: int | None = None  # of the last call
        self._capture, self._capture_stream = 0, 0  # the latest, and the stream of its last call
        self._recorder: Any = None  # its node that records the event, and the nodes that this one follows
        self._leaves: list[Any] = []

    def run(self, launch: Callable[[int], T], capturing: bool) -> T:
        """`launch` enqueues one call on the stream that it is given, which is the current one."""
        stream = current_stream(self._device)
        with self._lock, torch.cuda.device(self._device.index):
            self._begin(stream, capturing)
            result = launch(stream)
            self._end(stream, capturing)
        return result

    def _begin(self, stream: int, capturing: bool) -> None:
        if not capturing:
            if self._capture or stream != self._stream:
                call(cu.cuStreamWaitEvent, stream, self._last_call, 0)
        elif (capture := capture_id(stream)) != self._capture:
            self._capture, self._recorder = capture, None
            call(cu.cuStreamWaitEvent, stream, self._last_call, cu.CUevent_wait_flags.CU_EVENT_WAIT_EXTERNAL)
        elif stream != self._capture_stream:
            call(cu.cuStreamWaitEvent, stream, self._last_captured_call, 0)

    def _end(self, stream: int, capturing: bool) -> None:
        if not capturing:
            self._stream = stream
            call(cu.cuEventRecord, self._last_call, stream)
            return
        self._capture_stream = stream
        call(cu.cuEventRecord, self._last_captured_call, stream)
        # Any call may be the graph's last, so one node moves along behind them, and nothing in the graph waits for it.
        _, _, graph, leaves, *_ = call(cu.cuStreamGetCaptureInfo, stream)
        if self._recorder is None:
            self._recorder = call(cu.cuGraphAddEventRecordNode, graph, leaves, len(leaves), self._last_call)
        else:
            for change, nodes in ((_remove_edges, self._leaves), (_add_edges, leaves)):
                call(change, graph, nodes, [self._recorder] * len(nodes), None, len(nodes))
        self._leaves = leaves


order_of = functools.cache(StreamOrder)
