"""A gather that the compiler has put off past other collectives, or whose shards it converts or packs first."""

import functools
import json
import operator
import threading
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compat import distributed
from ..runtime.messages import Message
from ..triton_kernels.launch import scaled_rows
from .declaration import FusedOp, Results
from .layouts import permuted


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
    # The shards are the first values. The calls treat each row by itself, or take an extreme, so they suit many shards.
    steps: str
    passed: str  # the collectives that come before the fused call
    second: torch.Tensor | None = None  # the shard of the program's next gather, if this stands for that one too
    # If the last two values are scales and float8 rows that travel as one: their `outer`, `inner`, scales in a row and
    # `k`, and how each differs from that.
    packing: Sequence[int] = ()
    scale_layout: Sequence[int] = ()
    layout: Sequence[int] = ()

    def fake(self) -> Results:
        return [self.shard.new_empty(1)]

    def message(self) -> Message:
        second = self.second is not None and self.second.numel() * self.second.itemsize
        plan = (self.steps, self.passed, second, [*self.packing], [*self.scale_layout], [*self.layout])
        rewrite = f"rewritten as {zlib.crc32(repr(plan).encode()):08x}"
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
        shards = [self.shard] if self.second is None else [self.shard, self.second]
        values = [distributed.all_gather(shard, self.settings.ranks, self.settings.group) for shard in shards]
        for name, args, kwargs in calls:
            keywords = {key: evaluated(value) for key, value in kwargs.items()}
            values.append(operator.attrgetter(name)(torch.ops)(*evaluated(args), **keywords))
        sent = [values[index] for index in results]
        if self.packing:
            sent[-2:] = [self._packed(*sent[-2:])]
        gathered_early[self.settings.call_id][:] = sent
        return self.fake()

    def _packed(self, scales: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        outer, inner, count, k = self.packing
        height = self.settings.ranks * outer * inner
        rows = permuted(rows.reshape(-1).view(torch.uint8), self.layout).view(height, k)
        return scaled_rows.packed(rows, permuted(scales.reshape(-1), self.scale_layout).view(height, count))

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
