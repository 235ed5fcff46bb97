"""The provider for CPU ranks on one host."""

import contextlib
import mmap
import os
import tempfile

import torch

from .agreement import Agreement
from .hosts import host_with
from .memory import Memory

FOLDER = "/dev/shm"


def _map(path: str, identity: list[int], size: int) -> torch.Tensor:
    # In another namespace of processes, the path would lead to a stranger's file.
    if _identity(os.stat(path)) != identity:
        raise FileNotFoundError(2, "its process is out of sight")
    with open(path, "r+b", buffering=0) as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)


def _identity(status: os.stat_result) -> list[int]:
    return [status.st_dev, status.st_ino]


def provide(agreement: Agreement, size: int, device: torch.device) -> Memory:
    """A private file a rank. It has no name, so it goes with the last process that maps it, however that ends."""
    hosts = agreement.exchange(host_with(FOLDER))
    agreement.require(
        f"is on another host than some of its peers, or has another {FOLDER}" if len(set(hosts)) > 1 else None
    )
    with contextlib.ExitStack() as stack:
        buffers, place, problem = [], None, None
        try:
            descriptor = stack.enter_context(tempfile.TemporaryFile(dir=FOLDER)).fileno()
            # Reserve the pages now: touching one that a full file system cannot supply is a SIGBUS.
            os.posix_fallocate(descriptor, 0, size)
            place = [f"/proc/{os.getpid()}/fd/{descriptor}", _identity(os.fstat(descriptor))]
        except OSError as error:
            problem = f"cannot reserve {size:,} bytes in {FOLDER} ({error.strerror})"
        agreement.require(problem)
        places = agreement.exchange(place)
        try:
            buffers = [_map(path, identity, size) for path, identity in places]
        except OSError as error:
            problem = f"cannot map a peer's shared memory ({error.strerror})"
        agreement.require(problem)
    return Memory(buffers)
