"""The few calls of CUDA's driver that PyTorch and Triton do not offer, or not cheaply."""

import ctypes
import functools
from collections.abc import Callable

import torch

_ADDRESS, _WORD = ctypes.c_void_p, ctypes.c_uint32
_SIGNATURES = {
    "cuDeviceGetP2PAttribute": (ctypes.POINTER(ctypes.c_int), ctypes.c_int, ctypes.c_int, ctypes.c_int),
    "cuEventRecord": (_ADDRESS, _ADDRESS),
    "cuFuncSetAttribute": (_ADDRESS, ctypes.c_int, ctypes.c_int),
    "cuMemcpyAsync": (_ADDRESS, _ADDRESS, ctypes.c_size_t, _ADDRESS),
    "cuStreamWaitEvent": (_ADDRESS, _ADDRESS, _WORD),
    "cuStreamWaitValue32_v2": (_ADDRESS, _ADDRESS, _WORD, _WORD),
    "cuStreamWriteValue32_v2": (_ADDRESS, _ADDRESS, _WORD, _WORD),
}
_NATIVE_ATOMIC_SUPPORTED = 3  # of CUdevice_P2PAttribute
_PREFERRED_SHARED_MEMORY_CARVEOUT = 9  # of CUfunction_attribute


@functools.cache
def _function(name: str) -> Callable[..., int]:
    function = ctypes.CDLL("libcuda.so.1")[name]
    function.argtypes = _SIGNATURES[name]
    return function


def call(name: str, *arguments: object) -> None:
    if error := _function(name)(*arguments):
        raise RuntimeError(f"CUDA error {error} in {name}")


def prefer_shared_memory(kernel: int) -> None:
    """An SM changes its split of L1 and shared memory only when idle, so kernels that share one must agree on it."""
    call("cuFuncSetAttribute", kernel, _PREFERRED_SHARED_MEMORY_CARVEOUT, 100)


def has_nvlink(device: int, peer: int) -> bool:
    """Of the links between GPUs, only NVLink carries atomics."""
    supported = ctypes.c_int()
    call("cuDeviceGetP2PAttribute", supported, _NATIVE_ATOMIC_SUPPORTED, device, peer)
    return bool(supported.value)


class SideStream:
    """A stream beside the caller's."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._event = torch.cuda.Stream(device, priority=-1), torch.cuda.Event()
        self._event.record(self._stream)  # PyTorch creates an event at its first use
        self.handle: int = self._stream.cuda_stream

    def order(self, earlier: int, later: int) -> None:
        """Make what is enqueued on one stream from now on wait for what the other holds so far."""
        call("cuEventRecord", self._event.cuda_event, earlier)
        call("cuStreamWaitEvent", later, self._event.cuda_event, 0)
