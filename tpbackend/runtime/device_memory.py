"""The provider for the GPUs of one host.

It allocates with CUDA's driver. PyTorch's symmetric memory would fix one backend for the whole process, wait for a dead
peer for ever, and need every rank to see its peers' GPUs.
"""

import contextlib
import os
import socket
import struct
import weakref
from typing import Any

import torch
from cuda.bindings import driver as cu

from ..compat.tensors import bytes_at
from ..triton_kernels.launch.driver import DriverError, call
from . import topology
from .peers import Rendezvous
from .workspace import Memory

_SHAREABLE = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class Mappings:
    """Allocations of one size, on any GPUs, that this GPU addresses for as long as the object lives."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device, self._wanted = device, size
        self._kind = cu.CUmemAllocationProp()
        self._kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = device.index
        self._kind.requestedHandleTypes = _SHAREABLE
        recommended = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self._size = size + -size % call(cu.cuMemGetAllocationGranularity, self._kind, recommended)
        self._undo = contextlib.ExitStack()
        weakref.finalize(self, _release, self._undo, device).atexit = False

    def allocate(self) -> tuple[torch.Tensor, int]:
        """New memory on this GPU, and a file descriptor by which another process can map it."""
        try:
            handle = call(cu.cuMemCreate, self._size, self._kind, 0)
        except DriverError:
            torch.cuda.empty_cache()
            handle = call(cu.cuMemCreate, self._size, self._kind, 0)
        return self._map(handle), int(call(cu.cuMemExportToShareableHandle, handle, _SHAREABLE, 0))

    def map(self, descriptor: int) -> torch.Tensor:
        return self._map(call(cu.cuMemImportFromShareableHandle, descriptor, _SHAREABLE))

    def _map(self, handle: Any) -> torch.Tensor:
        self._undo.callback(cu.cuMemRelease, handle)
        address = call(cu.cuMemAddressReserve, self._size, 0, 0, 0)
        self._undo.callback(cu.cuMemAddressFree, address, self._size)
        call(cu.cuMemMap, address, self._size, 0, handle, 0)
        self._undo.callback(cu.cuMemUnmap, address, self._size)
        access = cu.CUmemAccessDesc()
        access.location, access.flags = self._kind.location, cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call(cu.cuMemSetAccess, address, self._size, [access], 1)
        return bytes_at(int(address), self._wanted, self._device)


def _release(undo: contextlib.ExitStack, device: torch.device) -> None:
    with undo, contextlib.suppress(RuntimeError):  # after a trap, there is nothing left to wait for
        torch.cuda.synchronize(device)


def swap_descriptors(rendezvous: Rendezvous, descriptor: int, files: contextlib.ExitStack) -> dict[int, int]:
    """Each peer's, open until `files` closes. All are sent before any is received, so no socket call blocks."""
    received: dict[int, int] = {}
    rank = rendezvous.peers.rank
    listener = files.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
    listener.bind("")  # to an address that has no file, and so leaves none behind
    listener.listen()
    addresses = rendezvous.exchange(listener.getsockname().decode())
    with rendezvous.on_all_ranks("cannot send its memory to a peer", OSError):
        for address in addresses[:rank] + addresses[rank + 1 :]:
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sender:
                sender.connect(address)
                _check_user(sender)
                socket.send_fds(sender, [bytes([rank])], [descriptor])
    with rendezvous.on_all_ranks("cannot receive its peers' memory", OSError, ValueError):
        while len(received) < len(addresses) - 1:
            with listener.accept()[0] as receiver, contextlib.suppress(PermissionError):
                _check_user(receiver)
                (peer,), (received[peer],), *_ = socket.recv_fds(receiver, 1, 1)
                files.callback(os.close, received[peer])
    return received


def _check_user(connection: socket.socket) -> None:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise PermissionError(13, "another user is at the other end")


def _obstacle(gpus: list[list[Any]], rank: int) -> str | None:
    """Why this rank should not address the others, given each one's UUID, and the kind of its GPU."""
    own, kind = gpus[rank]
    if torch.version.hip or kind[:2] < [8, 0]:
        return "has no NVIDIA GPU of compute capability 8.0 or later"
    for peer, (gpu, other_kind) in enumerate(gpus):
        if peer == rank:
            continue
        if other_kind != kind:
            return f"has another kind of GPU than rank {peer}"
        if gpu == own and os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") != "1":
            return f"shares a GPU with rank {peer}, without TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1"
        if setting := topology.forbidding_setting(topology.link_between(own, gpu)):
            return f"may not use peer access to rank {peer}, because of {setting}"
    return None


def provide(rendezvous: Rendezvous, size: int, device: torch.device) -> Memory:
    rank, gpu = rendezvous.peers.rank, torch.cuda.get_device_properties(device)
    gpus = rendezvous.exchange([str(gpu.uuid), [gpu.major, gpu.minor, gpu.multi_processor_count]])
    rendezvous.require(_obstacle(gpus, rank))
    with contextlib.ExitStack() as files, torch.cuda.device(device):
        with rendezvous.on_all_ranks(f"cannot allocate {size:,} bytes of symmetric memory", DriverError):
            mappings = Mappings(size, device)
            own, descriptor = mappings.allocate()
            files.callback(os.close, descriptor)
        descriptors = swap_descriptors(rendezvous, descriptor, files)
        with rendezvous.on_all_ranks("has no peer access to some of the group's GPUs", DriverError):
            buffers = [own if peer == rank else mappings.map(descriptors[peer]) for peer in range(len(gpus))]
    nvlink = all(topology.link_between(gpus[rank][0], other) == "NVL" for other, _ in gpus)
    return Memory(buffers, fast_link=all(rendezvous.exchange(nvlink)), owner=mappings)
