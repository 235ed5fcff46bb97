"""The provider for groups whose peers do not exist: PyTorch's `fake` group, and the benchmarks' rigs.

The same kernels move the same bytes and set and await the same flags. Each flag that this rank sends a peer comes back
as that peer's, so the peers seem to run in lockstep with it.
"""

import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from .agreement import Agreement
from .memory import Memory

PeerBytes = Callable[[int, int], torch.Tensor]  # from a peer's rank and a size, to that peer's slot

_rigs: weakref.WeakKeyDictionary[dist.ProcessGroup, PeerBytes] = weakref.WeakKeyDictionary()


def play_peers(group: dist.ProcessGroup, peer_bytes: PeerBytes) -> None:
    """Make `group` a loopback group whose peers' slots come from `peer_bytes`. Otherwise they equal this rank's."""
    _rigs[group] = peer_bytes


def serves(group: dist.ProcessGroup) -> bool:
    return group in _rigs or dist.get_backend(group) == "fake"


def provide(agreement: Agreement, size: int, device: torch.device) -> Memory:
    group = agreement.group
    own = torch.empty(size, dtype=torch.uint8, device=device)
    peer_bytes = _rigs.get(group, lambda rank, size: own)
    return Memory([own if rank == group.rank() else peer_bytes(rank, size) for rank in range(group.size())], True)
