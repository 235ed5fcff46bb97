"""The provider for CPU ranks on one host."""

import contextlib
import mmap
import os
import tempfile
from typing import Any

import torch

from .peers import Rendezvous, address_of, open_at
from .workspace import Memory

FOLDER = "/dev/shm"


def _map(address: list[Any], size: int) -> torch.Tensor:
    with open_at(*address) as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)


def provide(rendezvous: Rendezvous, size: int, device: torch.device) -> Memory:
    """A private file a rank. It has no name, so it goes with the last process that maps it, however that ends."""
    with contextlib.ExitStack() as stack:
        with rendezvous.on_all_ranks(f"cannot reserve {size:,} bytes in {FOLDER}", OSError):
            file = stack.enter_context(tempfile.TemporaryFile(dir=FOLDER))
            # Reserve the pages now: touching one that a full file system cannot supply is a SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
        addresses = rendezvous.exchange(address_of(file))
        with rendezvous.on_all_ranks("cannot map a peer's shared memory", OSError):
            buffers = [_map(address, size) for address in addresses]
    return Memory(buffers)
