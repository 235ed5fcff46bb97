"""Cut one GPU into partitions of a few SMs each, with CUDA's green contexts, or hold some of its SMs."""

import contextlib
import ctypes
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from cuda.bindings import driver as cu

from tpbackend.triton_kernels import launch
from tpbackend.triton_kernels.device import copies, ptx
from tpbackend.triton_kernels.launch.driver import call

_LONGEST_HOLD_NS = 30 * 10**9


@dataclass(frozen=True)
class Partition:
    context: Any
    multiprocessors: int

    def new_stream(self) -> torch.cuda.Stream:
        """Kernels on it run on this partition's SMs alone, also when a CUDA graph replays them."""
        handle = call(cu.cuGreenCtxStreamCreate, self.context, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
        return torch.cuda.ExternalStream(int(handle))

    def tell_libraries(self) -> None:
        """Otherwise tpbackend, cuBLASLt and this thread's cuBLAS plan their tiles for the whole GPU."""
        launch.confine(torch.device("cuda", torch.cuda.current_device()), self.multiprocessors)
        whole = torch.cuda.get_device_properties().multi_processor_count
        torch._C._set_sm_carveout_experimental(whole - self.multiprocessors)
        cublas = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}")
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
        if error := cublas.cublasSetSmCountTarget(handle, self.multiprocessors):
            raise RuntimeError(f"cuBLAS error {error}")


def partitions(count: int, multiprocessors: int) -> list[Partition]:
    """At most `count`: an H100 may have room for only seven of 16 SMs."""
    torch.zeros(1, device="cuda")
    device = call(cu.cuDeviceGet, torch.cuda.current_device())
    whole = call(cu.cuDeviceGetDevResource, device, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    groups, made, _ = call(cu.cuDevSmResourceSplitByCount, count, whole, 0, multiprocessors)
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    descriptions = [(call(cu.cuDevResourceGenerateDesc, [group], 1), group.sm.smCount) for group in groups[:made]]
    return [Partition(call(cu.cuGreenCtxCreate, each, device, flags), size) for each, size in descriptions]


@triton.jit
def _hold(words: tl.tensor, longest_ns: tl.constexpr) -> None:
    """Say that this program runs, and sleep until the host sets the first word. No matmul fits on its SM meanwhile."""
    copies.write_words(copies.reserve(48 << 10), (0, 0, 0, 0))
    tl.store(words + 1 + tl.program_id(0), 1)
    start = ptx.pause(tl.full((), 0, tl.int64))
    while (tl.load(words, volatile=True) == 0) & (ptx.pause(start) - start < longest_ns):
        ptx.on_hopper("nanosleep.u32 100000;", True)


@contextlib.contextmanager
def held(multiprocessors: int) -> Iterator[None]:
    """Keep this many SMs, as FSDP's NCCL kernels do. Nothing inside may wait for the whole device."""
    words, stream = torch.zeros(1 + multiprocessors, dtype=torch.int32, pin_memory=True), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        _hold[(multiprocessors,)](words, _LONGEST_HOLD_NS, num_warps=1)
    try:
        while not (words[1:].all() or stream.query()):
            time.sleep(0.001)
        yield
        if stream.query():
            raise RuntimeError("the SMs came free before the timing had ended")
    finally:
        words[0] = 1
        stream.synchronize()
