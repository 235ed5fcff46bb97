"""`unread_all_gather`: tell the peers that the group's next collective is a plain gather that they may have fused."""

import torch

from ..compat import distributed
from ..runtime import groups, loopback
from .library import define


def _run(shard: torch.Tensor, ranks: int, group: str) -> torch.Tensor:
    resolved = distributed.resolve_group(group)
    if not (distributed.why_custom(resolved) or loopback.serves(resolved)):
        groups.post_plain_gather(resolved, shard.nbytes)
    return _fake(shard, ranks, group)


def _fake(shard: torch.Tensor, ranks: int, group: str) -> torch.Tensor:
    return shard.new_empty(1)


UNREAD_ALL_GATHER = define("unread_all_gather(Tensor shard, int ranks, str group) -> Tensor", _run, _fake)
