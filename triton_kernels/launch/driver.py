"""The few calls of CUDA's driver that PyTorch and Triton do not offer, or not cheaply."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from cuda.bindings import driver as cu


class DriverError(RuntimeError):
    """A call of the driver failed."""


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """What a function of `cuda.bindings.driver` returns after its status: nothing, a value, or a list of several."""
    status, *values = function(*arguments)
    if status:
        raise DriverError(f"CUDA error {status.name} in {function.__name__}")
    return values[0] if len(values) == 1 else values


def prefer_shared_memory(kernel: int) -> None:
    """An SM changes its split of L1 and shared memory only when idle, so our kernels all ask for the same."""
    carveout = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    call(cu.cuFuncSetAttribute, kernel, carveout, 100)


def allocation_at(address: int) -> int:
    """A number that no other allocation of the process has had, or will have."""
    return int(call(cu.cuPointerGetAttribute, cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID, address))


def copy(stream: int, target: int, source: int, size: int) -> None:
    call(cu.cuMemcpyAsync, target, source, size, stream)


def write_value(stream: int, address: int, value: int) -> None:
    """Set a 32-bit word, after all that the stream holds so far."""
    call(cu.cuStreamWriteValue32, stream, address, value, 0)


def await_values(stream: int, values: dict[int, int]) -> None:
    """Hold the stream until the 32-bit word at each address has reached its value."""
    waits = [cu.CUstreamBatchMemOpParams() for _ in values]
    for wait, (address, value) in zip(waits, values.items(), strict=True):
        wait.waitValue.operation = cu.CUstreamBatchMemOpType.CU_STREAM_MEM_OP_WAIT_VALUE_32
        wait.waitValue.address, wait.waitValue.value = address, value  # flags of 0 mean "at least"
    call(cu.cuStreamBatchMemOp, stream, len(waits), waits, 0)


def capture_id(stream: int) -> int:
    """The same for all the streams of one capture, and 0 for a stream that is in none."""
    status, number, *_ = call(cu.cuStreamGetCaptureInfo, stream)
    return int(number) if status else 0


def new_stream(priority: int = 0) -> int:
    """On the current device. PyTorch's come from a pool, so the user may hold the same one."""
    return int(call(cu.cuStreamCreateWithPriority, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, priority))


def new_event() -> Any:
    return call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)


def _template(stream: int, enqueue: Callable[[], None]) -> Any:
    # In any other mode, a thread that pins memory or synchronises meanwhile would fail, and break the capture.
    call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        enqueue()
    finally:
        template = call(cu.cuStreamEndCapture, stream)
    return template


def _launcher(node: Any, early: bool) -> Callable[[int], object]:
    """Launches the kernel of a graph's node with the node's own arguments, if it may start `early` or not."""
    kernel, config, attribute = call(cu.cuGraphKernelNodeGetParams, node), cu.CUlaunchConfig(), cu.CUlaunchAttribute()
    for size in ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"):
        setattr(config, size, getattr(kernel, size))
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [attribute], int(early)
    function, arguments = cu.CUfunction(int(kernel.func)), int(kernel.kernelParams)

    def launch(stream: int) -> None:
        config.hStream = stream
        call(cu.cuLaunchKernelEx, config, function, arguments, 0)

    return launch


class Graph:
    """What `enqueue` puts on `stream`, which must be ours alone, ready to launch on any other.

    A graph takes the device's memory once it is instantiated. So one that `is_one_kernel` only keeps its arguments.
    """

    instantiated: ClassVar[weakref.WeakSet["Graph"]] = weakref.WeakSet()

    def __init__(self, stream: int, enqueue: Callable[[], None], is_one_kernel: bool, early: bool) -> None:
        template = _template(stream, enqueue)
        destroy = weakref.finalize(self, cu.cuGraphDestroy, template)
        destroy.atexit = False
        if is_one_kernel:
            (node,), _ = call(cu.cuGraphGetNodes, template, 1)
            self._launch = _launcher(node, early)
        else:
            handle = call(cu.cuGraphInstantiate, template, 0)
            destroy()
            self.instantiated.add(self)
            self._launch = functools.partial(call, cu.cuGraphLaunch, handle)
            # CUDA lets a running graph finish first.
            weakref.finalize(self, cu.cuGraphExecDestroy, handle).atexit = False

    def launch(self, stream: int) -> None:
        """The graph's device must be the current one."""
        self._launch(stream)


class SideStream:
    """A stream beside the caller's, on the current device."""

    def __init__(self) -> None:
        self.handle, self._event = new_stream(priority=-1), new_event()

    def order(self, earlier: int, later: int) -> None:
        """Make what is enqueued on one stream from now on wait for what the other holds so far."""
        call(cu.cuEventRecord, self._event, earlier)
        call(cu.cuStreamWaitEvent, later, self._event, 0)
