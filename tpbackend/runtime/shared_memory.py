"""The provider for CPU ranks on one host."""

import contextlib
import mmap
import os
import secrets

import torch

from .agreement import Agreement
from .memory import Memory

FOLDER = "/dev/shm"


def _map(path: str, size: int, *, create: bool) -> torch.Tensor:
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL if create else 0), 0o600)
    try:
        if create:
            # Reserve the pages now: touching one that a full file system cannot supply is a SIGBUS.
            os.posix_fallocate(descriptor, 0, size)
        return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
    finally:
        os.close(descriptor)


def provide(agreement: Agreement, size: int, device: torch.device) -> Memory:
    """A private file a rank, unlinked once all have it open. That a peer can open it proves that it shares the host."""
    rank = agreement.group.rank()
    paths = [os.path.join(FOLDER, f"tpbackend-{name}") for name in agreement.exchange(secrets.token_hex(16))]
    buffers, problem = [], None
    try:
        try:
            own = _map(paths[rank], size, create=True)
        except OSError as error:
            problem = f"cannot reserve {size:,} bytes in {FOLDER} ({error.strerror})"
        agreement.require(problem)
        try:
            buffers = [own if path == paths[rank] else _map(path, size, create=False) for path in paths]
        except OSError as error:
            problem = f"cannot open a peer's shared memory ({error.strerror}), as when it is on another host"
        agreement.require(problem)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(paths[rank])
    return Memory(buffers)
