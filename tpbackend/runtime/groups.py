"""Give each process group its workspaces: made at first use, grown on demand, and gone with the group."""

import logging
import math
import weakref
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from ..compat.distributed import resolve_group, why_custom
from ..triton_kernels.state import MAX_RANKS
from . import loopback, shared_memory, symmetric_memory
from .agreement import Agreement, UnavailableError
from .faults import PeerError
from .workspace import Workspace

log = logging.getLogger(__name__)

W = TypeVar("W", bound=Workspace)

_SLOT_STEP = 1 << 20
_FLAG_STEP = 4096


@dataclass
class _Holding(Generic[W]):
    current: W | None = None
    refused_bytes: float = math.inf  # a slot of this size could not be had
    captured: list[W] = field(default_factory=list)  # outgrown, but a CUDA graph may still replay on them


_holdings: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[type, torch.device], _Holding]]
_holdings = weakref.WeakKeyDictionary()


def workspace_for(
    kind: type[W], group_name: str, device: torch.device, slot_bytes: int, flags: int, call: str, timeout_s: float
) -> W | None:
    """A workspace of at least this size, or None if the group cannot have one. Every rank gets the same answer."""
    group = resolve_group(group_name)
    try:
        holding = _holdings[group][kind, device]
    except KeyError:
        holding = _holdings.setdefault(group, {}).setdefault((kind, device), _Holding())
    if holding.current is not None and slot_bytes <= holding.current.slot_bytes and flags <= holding.current.flags:
        return holding.current
    slot_bytes, flags = _round_up(slot_bytes, _SLOT_STEP), _round_up(flags, _FLAG_STEP)
    if slot_bytes >= holding.refused_bytes:
        return None
    try:
        # Ordinary tensors, even if the first call comes under inference_mode or a default device.
        with torch.inference_mode(False), torch.device("cpu"):
            return _grow(holding, kind, Agreement(group, call, timeout_s), device, slot_bytes, flags)
    except UnavailableError as reason:
        if holding.refused_bytes == math.inf:
            log.warning("group %r runs plain collectives in place of fused ones: %s", group_name, reason)
        holding.refused_bytes = slot_bytes
        return None


def _round_up(size: int, least_step: int) -> int:
    """Steps grow with the size, so that a slowly growing need makes few workspaces and wastes an eighth at most."""
    step = max(least_step, 1 << max(size.bit_length() - 4, 0))
    return max(-(-size // step), 1) * step


def _grow(
    holding: _Holding[W], kind: type[W], agreement: Agreement, device: torch.device, slot_bytes: int, flags: int
) -> W:
    group = agreement.group
    if not loopback.plays_peers(group) and (reason := why_custom(group)):
        raise UnavailableError(reason)
    if group.size() > MAX_RANKS.value:
        raise UnavailableError(f"it has {group.size()} ranks, and the kernels serve {MAX_RANKS.value} at most")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{agreement.call} needs a larger workspace; run it once before capturing a CUDA graph")
    if holding.current is not None:
        slot_bytes, flags = max(slot_bytes, holding.current.slot_bytes), max(flags, holding.current.flags)
        if holding.current.captured:
            holding.captured.append(holding.current)

    def meet() -> None:
        """Return once every rank's device is idle, and all want the same."""
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        if loopback.serves(group):
            return
        wish = f"{agreement.call} on {device.type} with a {kind.__name__} of {slot_bytes:,} bytes"
        for rank, other in enumerate(agreement.exchange(wish)):
            if other != wish:
                raise PeerError(f"ranks disagree: rank {group.rank()} calls {wish}, but rank {rank} calls {other}")

    meet()  # no peer still reads the old workspace
    holding.current = None
    provider = loopback if loopback.serves(group) else symmetric_memory if device.type == "cuda" else shared_memory
    memory = provider.provide(agreement, kind.size(group.size(), slot_bytes, flags), device)
    workspace = kind(memory, group.rank(), slot_bytes, flags)
    meet()  # every rank's mailboxes are ready
    holding.current = workspace
    return workspace
