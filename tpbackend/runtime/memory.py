"""What a provider hands over.

A provider is a module with `provide(rendezvous, size, device) -> Memory`. All ranks of a group call it together, and it
raises `UnavailableError` on all of them or on none.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Memory:
    """Each rank's bytes, as this rank addresses them."""

    buffers: list[torch.Tensor]
    mirrored: bool = False  # no peer exists: what this rank tells a peer, that peer tells this rank
    fast_link: bool = True  # NVLink or better; the same on every rank
    owner: object = None  # keeps the buffers mapped


def lasting_bytes(size: int, device: torch.device) -> torch.Tensor:
    """Memory that outlives the call. Under `mode="reduce-overhead"`, this thread's comes from the graphs' pool."""
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8, device=device)
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as other_thread:
        made = other_thread.submit(lambda: torch.empty(size, dtype=torch.uint8, device=device)).result()
    torch.cuda.synchronize(device)  # the memory comes from the default stream, whose kernels may still be using it
    return made
