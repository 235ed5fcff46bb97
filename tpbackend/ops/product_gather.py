"""Matmuls and the all-gather of their sum, as for logits."""

from dataclasses import dataclass

import torch

from ..compat import distributed
from ..cost.rates import Path
from ..triton_kernels.transports.packets import Exchange
from .declaration import Results
from .layouts import permuted, restored
from .product import ProductOp
from .transfer import Transfer


@dataclass
class MatmulAllGather(ProductOp):
    """Gather the partial products of all ranks."""

    name = "matmul_all_gather"
    kind = "all_gather"

    side_by_side: bool = False  # the result is `[m, ranks * n]`, and not `[ranks * m, n]`

    @property
    def gathered_shape(self) -> tuple[int, int]:
        (m, n), ranks = self.shape, self.settings.ranks
        return (m, ranks * n) if self.side_by_side else (ranks * m, n)

    def fake(self) -> Results:
        shapes = [self.gathered_shape, self.shape][: 1 + self.keep]
        return [self.inputs[0].new_empty(shape, dtype=self.dtype) for shape in shapes]

    def send(self, product: torch.Tensor) -> torch.Tensor:
        group, ranks, *_ = self.settings
        if ranks == 1 or not product.numel():
            return torch.cat([product] * ranks, int(self.side_by_side))
        stacked = restored(distributed.all_gather(permuted(product, self.layout), ranks, group), self.layout)
        return torch.cat(stacked.chunk(ranks), 1) if self.side_by_side else stacked

    def fused(self, transfer: Transfer) -> Results:
        if transfer.on_cpu:
            return self.on_cpu(transfer, lambda products: torch.cat(products, int(self.side_by_side)))
        if transfer.path is Path.PACKETS:
            (m, n), rows = self.shape, self.shape[0] if self.side_by_side else 1
            exchange = Exchange.gather(self.settings.ranks, rows, m // rows * n * self.dtype.itemsize)
            return self.in_packets(transfer, exchange, self.gathered_shape)
        return self.replicated(transfer, None, self.side_by_side)
