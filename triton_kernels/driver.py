"""The few calls of CUDA's driver that PyTorch and Triton do not offer, or not cheaply."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

_ADDRESS, _WORD = ctypes.c_void_p, ctypes.c_uint32
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuDeviceGetP2PAttribute": (ctypes.POINTER(ctypes.c_int), ctypes.c_int, ctypes.c_int, ctypes.c_int),
    "cuEventRecord": (_ADDRESS, _ADDRESS),
    "cuFuncSetAttribute": (_ADDRESS, ctypes.c_int, ctypes.c_int),
    "cuGraphDestroy": (_ADDRESS,),
    "cuGraphExecDestroy": (_ADDRESS,),
    "cuGraphInstantiateWithFlags": (ctypes.POINTER(_ADDRESS), _ADDRESS, ctypes.c_uint64),
    "cuGraphLaunch": (_ADDRESS, _ADDRESS),
    "cuMemcpyAsync": (_ADDRESS, _ADDRESS, ctypes.c_size_t, _ADDRESS),
    "cuPointerGetAttribute": (ctypes.POINTER(ctypes.c_uint64), ctypes.c_int, _ADDRESS),
    "cuStreamBatchMemOp_v2": (_ADDRESS, _WORD, ctypes.POINTER(ctypes.c_uint64), _WORD),
    "cuStreamBeginCapture_v2": (_ADDRESS, ctypes.c_int),
    "cuStreamCreateWithPriority": (ctypes.POINTER(_ADDRESS), _WORD, ctypes.c_int),
    "cuStreamEndCapture": (_ADDRESS, ctypes.POINTER(_ADDRESS)),
    "cuStreamGetCaptureInfo_v2": (
        _ADDRESS,
        ctypes.POINTER(ctypes.c_int),
        ctypes.POINTER(ctypes.c_uint64),
        *[_ADDRESS] * 3,
    ),
    "cuStreamWaitEvent": (_ADDRESS, _ADDRESS, _WORD),
    "cuStreamWriteValue32_v2": (_ADDRESS, _ADDRESS, _WORD, _WORD),
}
_NATIVE_ATOMIC_SUPPORTED = 3  # of CUdevice_P2PAttribute
_BUFFER_ID = 7  # of CUpointer_attribute
_NON_BLOCKING = 1  # of CUstream_flags
_WAIT_VALUE_32 = 1  # of CUstreamBatchMemOpType
_RELAXED = 2  # of CUstreamCaptureMode: other threads may go on with anything
_PREFERRED_SHARED_MEMORY_CARVEOUT = 9  # of CUfunction_attribute


@functools.cache
def _function(name: str) -> Callable[..., int]:
    function = ctypes.CDLL("libcuda.so.1")[name]
    function.argtypes = _SIGNATURES[name]
    return function


class DriverError(RuntimeError):
    """A call of the driver failed."""


def call(name: str, *arguments: object) -> None:
    if error := _function(name)(*arguments):
        raise DriverError(f"CUDA error {error} in {name}")


def prefer_shared_memory(kernel: int) -> None:
    """An SM changes its split of L1 and shared memory only when idle, so kernels that share one must agree on it."""
    call("cuFuncSetAttribute", kernel, _PREFERRED_SHARED_MEMORY_CARVEOUT, 100)


def has_nvlink(device: int, peer: int) -> bool:
    """Of the links between GPUs, only NVLink carries atomics."""
    supported = ctypes.c_int()
    call("cuDeviceGetP2PAttribute", supported, _NATIVE_ATOMIC_SUPPORTED, device, peer)
    return bool(supported.value)


def allocation_at(address: int) -> int:
    """A number that no other allocation of the process has had, or will have."""
    number = ctypes.c_uint64()
    call("cuPointerGetAttribute", number, _BUFFER_ID, address)
    return number.value


def await_values(stream: int, values: dict[int, int]) -> None:
    """Hold the stream until the 32-bit word at each address has reached its value."""
    # A CUstreamBatchMemOpParams has six 64-bit words, and flags of 0 mean "at least".
    words = [word for address, value in values.items() for word in (_WAIT_VALUE_32, address, value, 0, 0, 0)]
    call("cuStreamBatchMemOp_v2", stream, len(values), (ctypes.c_uint64 * len(words))(*words), 0)


def capture_id(stream: int) -> int:
    """The same for all the streams of one capture, and 0 for a stream that is in none."""
    status, number = ctypes.c_int(), ctypes.c_uint64()
    call("cuStreamGetCaptureInfo_v2", stream, status, number, None, None, None)
    return number.value if status.value else 0


def new_stream(priority: int = 0) -> int:
    """On the current device. PyTorch's come from a pool, so the user may hold the same one."""
    stream = _ADDRESS()
    call("cuStreamCreateWithPriority", stream, _NON_BLOCKING, priority)
    return stream.value or 0


class Graph:
    """What `enqueue` puts on `stream`, which must be ours alone, ready to launch on any other."""

    def __init__(self, device: torch.device, stream: int, enqueue: Callable[[], None]) -> None:
        template, self._handle, self._device = _ADDRESS(), _ADDRESS(), device.index
        call("cuStreamBeginCapture_v2", stream, _RELAXED)
        try:
            enqueue()
        finally:
            call("cuStreamEndCapture", stream, template)
        try:
            call("cuGraphInstantiateWithFlags", self._handle, template, 0)
        finally:
            call("cuGraphDestroy", template)
        # CUDA lets a running graph finish first.
        weakref.finalize(self, _function("cuGraphExecDestroy"), self._handle).atexit = False

    def launch(self, stream: int) -> None:
        with torch.cuda.device(self._device):  # a default stream belongs to the current device
            call("cuGraphLaunch", self._handle, stream)


class SideStream:
    """A stream beside the caller's, on the current device."""

    def __init__(self) -> None:
        self.handle, self._event = new_stream(priority=-1), torch.cuda.Event()
        self._event.record(torch.cuda.ExternalStream(self.handle))  # PyTorch creates an event at its first use

    def order(self, earlier: int, later: int) -> None:
        """Make what is enqueued on one stream from now on wait for what the other holds so far."""
        call("cuEventRecord", self._event.cuda_event, earlier)
        call("cuStreamWaitEvent", later, self._event.cuda_event, 0)
