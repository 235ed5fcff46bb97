"""Matmuls, the all-reduce of their sum, and the residual add and RMSNorm that may follow."""

from dataclasses import dataclass

import torch

from ..compat.distributed import all_reduce_
from ..compat.tensors import current_stream
from ..cost.rates import Path
from ..triton_kernels.launch import chip_of
from ..triton_kernels.transports import packets
from .declaration import Results
from .layouts import permuted, restored
from .product import ProductOp, reduced
from .transfer import Transfer


@dataclass
class MatmulAllReduce(ProductOp):
    """Reduce the partial products over the ranks. Every rank gets the same bits."""

    name = "matmul_all_reduce"
    kind = "all_reduce"

    def fake(self) -> Results:
        return [self.inputs[0].new_empty(self.shape, dtype=self.dtype) for _ in range(1 + self.keep)]

    def send(self, product: torch.Tensor) -> torch.Tensor:
        total = product.clone() if self.keep else product
        if self.settings.ranks == 1 or not total.numel():
            return total
        return restored(all_reduce_(permuted(total, self.layout), self.reduction, self.settings.group), self.layout)

    @property
    def exchange(self) -> packets.Exchange:
        m, n = self.shape
        return packets.Exchange.all_reduce(self.settings.ranks, m, n * self.dtype.itemsize, self.reduction == "avg")

    def fused(self, transfer: Transfer) -> Results:
        if transfer.on_cpu:
            return self.on_cpu(transfer, lambda products: reduced(products, self.reduction))
        if transfer.path is Path.PACKETS:
            return self.in_packets(transfer, self.exchange, self.shape)
        return self.replicated(transfer, self.reduction)


@dataclass
class MatmulAllReduceNorm(MatmulAllReduce):
    """The results are the all-reduce's plus any residual, and the RMSNorm of that. To a peer it is the same call."""

    name = "matmul_all_reduce_norm"

    residual: torch.Tensor | None = None
    # It must be given, in the product's dtype or in float32. A dataclass allows no field without a default here.
    scale: torch.Tensor = None  # type: ignore[assignment]
    epsilon: float = 0.0
    scale_offset: float = 0.0  # is added to `scale`

    @property
    def _norm(self) -> packets.Norm:
        return packets.Norm(self.residual, self.scale, self.epsilon, self.scale_offset)

    def fake(self) -> Results:
        return [*super().fake(), *super().fake()]

    def _normalized(self, total: torch.Tensor) -> Results:
        device, row_bytes = total.device, total.shape[1] * total.itemsize
        fits = total.numel() and row_bytes % packets.WORD == 0 and row_bytes <= packets.LONGEST_NORM
        fits = fits and self.settings.uses_triton(device)
        if fits and not (torch.version.hip or 0 < chip_of(device).capability < 80):
            return packets.normalize(total, self._norm, current_stream(device))
        hidden = total if self.residual is None else total.add_(self.residual)
        scale = self.scale.float() + self.scale_offset if self.scale_offset else self.scale
        return [hidden, torch.rms_norm(hidden.to(scale.dtype), hidden.shape[1:], scale, self.epsilon).to(hidden.dtype)]

    def plain(self, apart: bool = True) -> Results:
        return self._normalized(*super().plain(apart))

    def fused(self, transfer: Transfer) -> Results:
        in_packets = transfer.path is Path.PACKETS and not transfer.on_cpu
        if not in_packets or self.exchange.words * packets.WORD > packets.LONGEST_NORM:
            return self._normalized(*super().fused(transfer))
        operands = (self.exchange, self.computed(transfer, self.exchange), self._norm)
        return transfer.launch(self.exchange.requirements(), packets.reduce_and_normalize, *operands)
