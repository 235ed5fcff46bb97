"""A gather that the compiler has put off past other collectives, or whose shards it converts before they travel."""

import functools
import json
import operator
import threading
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from ..compat import distributed
from ..runtime.messages import Message
from .declaration import FusedOp, Results


class _GatheredEarly(threading.local):
    """By the id of a `DeferAllGather`: what the calls that name it would gather, if the program's gather has run."""

    def __getitem__(self, call_id: str) -> Results:
        return vars(self).setdefault(call_id, [])


gathered_early = _GatheredEarly()
_parsed = functools.cache(lambda steps: json.loads(steps.replace("'", '"')))


@dataclass
class DeferAllGather(FusedOp):
    """Stands where the program has its gather. If all ranks have rewritten that alike, it sends nothing.

    The calls that name it as `deferred` then do. Otherwise it runs the gather, and computes their data from that.
    """

    name = "defer_all_gather"

    shard: torch.Tensor
    # JSON with single quotes: the ATen calls that convert a shard, and which of their values each later call sends.
    # Value 0 is the shard. The calls treat each row by itself, or take an extreme, so they also suit many shards.
    steps: str
    passed: str  # the collectives that come before the fused call

    def fake(self) -> Results:
        return [self.shard.new_empty(1)]

    def message(self) -> Message:
        rewrite = f"rewritten as {zlib.crc32(f'{self.steps} {self.passed}'.encode()):08x}"
        return Message("all_gather", tuple(self.shard.shape), self.shard.dtype, rewrite=rewrite)

    def plain(self) -> Results:
        def evaluated(argument: Any) -> Any:
            match argument:
                case {"value": index}:
                    return values[index]
                case {"torch": name}:
                    return self.shard.device if name == "device" else getattr(torch, name)
            return list(map(evaluated, argument)) if isinstance(argument, list) else argument

        calls, results = _parsed(self.steps)
        values = [distributed.all_gather(self.shard, self.settings.ranks, self.settings.group)]
        for name, args, kwargs in calls:
            keywords = {key: evaluated(value) for key, value in kwargs.items()}
            values.append(operator.attrgetter(name)(torch.ops)(*evaluated(args), **keywords))
        gathered_early[self.settings.call_id][:] = [values[index] for index in results]
        return self.fake()

    def rewritten(self) -> Results:
        gathered_early[self.settings.call_id].clear()
        return self.fake()


@dataclass
class DeferredAllGather(FusedOp):
    """Start a plain gather of the shard's scales, or of the shard itself. Its result must be waited for."""

    name = "deferred_all_gather"

    part: torch.Tensor
    deferred: str

    def fake(self) -> Results:
        rows, *rest = self.part.shape or (1,)
        return [self.part.new_empty(rows * self.settings.ranks, *rest)]

    def stays_plain(self) -> bool:
        return True

    def plain(self) -> Results:
        if not (early := gathered_early[self.deferred]):
            group, ranks, *_ = self.settings
            return [distributed.c10d.all_gather_into_tensor(self.part.contiguous(), ranks, group)]
        result = early.pop(0)  # one extreme stands for each rank's
        return [self.fake()[0].copy_(result.view(()) if result.numel() == 1 else result)]
