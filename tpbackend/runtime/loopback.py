"""The provider for groups whose peers do not exist: PyTorch's `fake` group, and the benchmarks' rigs.

The same kernels move the same bytes and set and await the same flags. Each flag that this rank sends a peer comes back
as that peer's, so the peers seem to run in lockstep with it.
"""

import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from .workspace import Memory, lasting_bytes

Rig = Callable[[int], Memory]  # from a size in bytes

_rigs: weakref.WeakKeyDictionary[dist.ProcessGroup, Rig] = weakref.WeakKeyDictionary()


def play_peers(group: dist.ProcessGroup, rig: Rig) -> None:
    """Make `group` a loopback group whose memory comes from `rig`. Otherwise each peer's slot is this rank's own."""
    _rigs[group] = rig


def plays_peers(group: dist.ProcessGroup) -> bool:
    return group in _rigs


def serves(group: dist.ProcessGroup) -> bool:
    return plays_peers(group) or dist.get_backend(group) == "fake"


def provide(group: dist.ProcessGroup, size: int, device: torch.device) -> Memory:
    if rig := _rigs.get(group):
        return rig(size)
    return Memory([lasting_bytes(size, device)] * group.size(), mirrored=True)
