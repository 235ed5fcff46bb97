"""Why a group will never fuse, as far as one rank can tell without asking its peers."""

import logging
import os
import weakref

import torch.distributed as dist

from ..compat import distributed
from ..triton_kernels.device.state import MAX_RANKS
from . import loopback, topology

log = logging.getLogger(__name__)

_warned: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def warn_once(
    group: dist.ProcessGroup, reason: str, what: str = "runs plain collectives in place of fused ones"
) -> None:
    if group not in _warned:
        _warned.add(group)
        log.warning("group %r %s: %s", distributed.name_of(group), what, reason)


def has_peers_to_meet(group: dist.ProcessGroup) -> bool:
    return not (why_never_fused(group) or loopback.serves(group))


def why_never_fused(group: dist.ProcessGroup) -> str | None:
    if not loopback.plays_peers(group) and (reason := distributed.why_custom(group)):
        return reason
    if group.size() > MAX_RANKS.value:
        return f"it has {group.size()} ranks, and the kernels serve {MAX_RANKS.value} at most"
    if loopback.serves(group):
        return None
    # A launcher that starts one rank an agent, as Slurm scripts do, says nothing of hosts.
    if dist.is_torchelastic_launched() and (count := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1:
        first = dist.get_rank() - int(os.environ["LOCAL_RANK"])
        if far := [rank for rank in dist.get_process_group_ranks(group) if not first <= rank < first + count]:
            return f"global rank {far[0]} is on another host, since another torchrun has started it"
    if dist.get_backend(group) == "nccl" and (setting := topology.forbidding_setting("NVL")):
        return f"it may not use peer access, because of {setting}"
    return None


def groups_to_leave() -> dict[str, str]:
    """By name, with the reasons. A fused operator would only cost them the host's time."""
    groups = [group for group in distributed.all_groups() if not distributed.why_custom(group)]
    return {group.group_name: reason for group in groups if (reason := why_never_fused(group))}
