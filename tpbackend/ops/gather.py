"""An all-gather, and the matmuls that read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch

from ..compat import distributed
from ..cost.model import Work
from ..cost.rates import Path
from ..runtime.messages import Message
from ..triton_kernels.device.state import Need
from ..triton_kernels.fused import gather
from ..triton_kernels.launch import scaled_rows
from ..triton_kernels.launch.operands import MAX_OPERANDS, is_promoted
from ..triton_kernels.launch.products import Epilogue, epilogue_of, multiply
from .declaration import FusedOp, Results, Settings
from .deferred import gathered_early
from .dispatch import dispatch
from .layouts import permuted, restored
from .transfer import Transfer


@dataclass
class AllGatherMatmul(FusedOp):
    """Join the ranks' shards on `inner`, into a matrix `G`. The results are its product with each weight `W`."""

    name = "all_gather_matmul"
    paths = (Path.PACKETS, Path.SERIAL, Path.OVERLAPPED)
    replayable = True

    shard: torch.Tensor  # `[outer, inner, k]`
    weights: Sequence[torch.Tensor]
    dtype: torch.dtype  # of the products
    epilogue: Sequence[torch.Tensor | None] = ()  # a row scale, a column scale and an addend for each, or nothing
    fast_accumulation: bool = False
    form: str = "G @ W"  # or "G.T @ W" or "W @ G", which contract over the gathered rows, and take no epilogue
    keep: bool = False  # `G` is the last result
    layout: Sequence[int] = ()
    deferred: str = ""  # the id of the `DeferAllGather` that stands where the program has its gather, if any does
    scales: int = 0  # that each row starts with, as `pack_scales` leaves them. They stand for the row scales.

    head_bytes = staticmethod(scaled_rows.head_bytes)  # that so many scales take

    def _term(self, gathered: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        left = gathered.T if self.form == "G.T @ W" else gathered
        return (weight, gathered) if self.form == "W @ G" else (left, weight)

    def _epilogues(self) -> list[Epilogue]:
        return [epilogue_of(self.epilogue, self.dtype, self.fast_accumulation, at) for at in range(len(self.weights))]

    def _results(self, gathered: torch.Tensor, products: Results, in_packets: Transfer | None = None) -> Results:
        """Add the products that no kernel has computed. `in_packets` is the transfer, on the low-latency path."""
        if len(products) < len(self.weights):
            matrix, epilogues = scaled_rows.unpacked(gathered, self.scales, self._epilogues())
            if in_packets:
                products = in_packets.block_scaled(Need(0), matrix, self.weights, epilogues)
            for weight, epilogue in list(zip(self.weights, epilogues, strict=True))[len(products) :]:
                products.append(multiply([self._term(matrix, weight)], epilogue))
        return [*products, gathered.contiguous()] if self.keep else products

    def fake(self) -> Results:
        outer, inner, k = self.shard.shape
        gathered = self.shard.new_empty(outer * self.settings.ranks * inner, k)
        terms = [self._term(gathered, weight) for weight in self.weights]
        return [a.new_empty(a.shape[0], b.shape[1], dtype=self.dtype) for a, b in terms] + [gathered] * self.keep

    def message(self) -> Message:
        return Message("all_gather", tuple(self.shard.shape), self.shard.dtype, layout=tuple(self.layout))

    def work(self) -> Work:
        outer, inner, k = self.shard.shape
        m, widths = outer * self.settings.ranks * inner, tuple(w.shape[self.form != "W @ G"] for w in self.weights)
        rows, depth = (m, k) if self.form == "G @ W" else (k, m)
        epilogues, itemsize = self._epilogues(), self.shard.itemsize
        in_blocks = self.scales > 1 or any(each.in_blocks for each in epilogues)
        promoted = in_blocks or any(is_promoted(self.shard.dtype, each) for each in epilogues)
        sizes = super().work()._replace(rows=rows, depths=(depth,), widths=widths, itemsize=itemsize)
        return sizes._replace(promoted=promoted, in_blocks=in_blocks)

    def stays_plain(self) -> bool:
        return bool(self.deferred and gathered_early[self.deferred])

    def plain(self) -> Results:
        shard, (group, ranks, *_) = self.shard, self.settings
        outer, inner, k = shard.shape
        if self.stays_plain():
            whole = gathered_early[self.deferred].pop(0)
        elif ranks == 1 or not shard.numel():
            return self._results(shard.repeat(1, ranks, 1).flatten(0, 1), [])
        elif outer == 1 and not self.layout:  # each view takes the host as long as a small matmul
            return self._results(distributed.all_gather(shard[0], ranks, group), [])
        else:
            whole = distributed.all_gather(restored(shard, self.layout), ranks, group)
        shards = permuted(whole.reshape(-1).view(torch.uint8 if shard.itemsize == 1 else shard.dtype), self.layout)
        gathered = shards.view(ranks, outer, inner, k).transpose(0, 1).reshape(outer * ranks * inner, k)
        return self._results(gathered.view(shard.dtype), [])

    def fused(self, transfer: Transfer) -> Results:
        shard, weights, ranks = self.shard, self.weights, self.settings.ranks
        if transfer.on_cpu or transfer.path is Path.SERIAL:
            return self._results(transfer.all_gather(shard), [])
        if transfer.path is Path.PACKETS:
            return self._results(transfer.all_gather(shard), [], transfer)
        need = gather.requirements(shard.shape, shard.dtype, ranks)
        if self.form == "G @ W":
            given = (shard, weights, self._epilogues(), self.scales)
            return self._results(*transfer.launch(need, gather.all_gather_matmul, *given))
        weight_first = self.form == "W @ G"
        taken = [weight.T if weight_first else weight for weight in takewhile(torch.numel, weights[:MAX_OPERANDS])]
        # An uneven split can leave this rank an empty weight, but its peers still need its rows.
        operands = taken or [shard.new_zeros(shard.shape[0] * ranks * shard.shape[1], 1)]
        gathered, products = transfer.launch(need, gather.all_gather_contract, shard, operands, weight_first)
        return self._results(gathered, products[: len(taken)])

    @classmethod
    def join(cls, settings: Settings, message: Message, source: torch.Tensor) -> torch.Tensor:
        (outer, inner, k), layout = message.shape, message.layout
        shard = permuted(source, layout).view(outer, inner, k)
        (gathered,) = dispatch(cls(settings, shard, [], source.dtype, keep=True, layout=layout))
        return restored(gathered.view(outer, settings.ranks, inner, k).transpose(0, 1).contiguous(), layout)
