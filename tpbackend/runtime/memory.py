"""What a provider hands over.

A provider is a module with `provide(agreement, size, device) -> Memory`. All ranks of a group call it together, and it
raises `UnavailableError` on all of them or on none.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Memory:
    """Each rank's bytes, as this rank addresses them."""

    buffers: list[torch.Tensor]
    mirrored: bool = False  # no peer exists: what this rank tells a peer, that peer tells this rank
    fast_link: bool = True  # NVLink or better; the same on every rank
    owner: object = None  # keeps the buffers mapped
