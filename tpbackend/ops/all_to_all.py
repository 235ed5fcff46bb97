"""An all-to-all of equal chunks, and the matmuls before or after it.

Both operators see the chunks as `[ranks, outer, inner, width]`. The matmul's matrix has the rank among its rows, as
`[outer * ranks * inner, width]`, or `by_columns` among its columns, as `[outer, inner * ranks * width]`. A weight may
be `[groups, k, n]`, with a matrix for each of that many equal groups of rows. Its bias is then `[groups, 1, n]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..compat import distributed
from ..cost.model import Work
from ..cost.rates import Path
from ..runtime.messages import Message
from ..triton_kernels.fused import all_to_all
from ..triton_kernels.fused.all_to_all import Chunks
from ..triton_kernels.launch.products import Epilogue, epilogue_of, multiply
from ..triton_kernels.transports import packets
from .declaration import FusedOp, Results, Settings
from .dispatch import dispatch
from .layouts import permuted, restored
from .product import ProductOp
from .transfer import Transfer

_BY_COLUMNS = "by columns"


def _message(chunks: Chunks, layout: Sequence[int]) -> Message:
    return Message("all_to_all", chunks.shape, chunks.dtype, "", tuple(layout), _BY_COLUMNS * chunks.by_columns)


def _chunks_of(message: Message) -> Chunks:
    return Chunks(*message.shape, message.dtype, message.detail == _BY_COLUMNS)  # type: ignore[call-arg,arg-type]


def _exchanged(chunks: torch.Tensor, settings: Settings) -> torch.Tensor:
    if settings.ranks == 1 or not chunks.numel():
        return chunks.clone(memory_format=torch.contiguous_format)
    return distributed.all_to_all(chunks, settings.ranks, settings.group)


@dataclass
class AllToAllMatmul(FusedOp):
    """Join the chunks that arrive into a matrix. The results are its product with each weight."""

    name = "all_to_all_matmul"
    paths = (Path.PACKETS, Path.SERIAL, Path.OVERLAPPED)
    replayable = True

    sent: torch.Tensor  # a chunk for each rank
    weights: Sequence[torch.Tensor]
    dtype: torch.dtype  # of the products
    by_columns: bool = False
    epilogue: Sequence[torch.Tensor | None] = ()  # a row scale, a column scale and an addend for each, or nothing
    fast_accumulation: bool = False
    keep: bool = False  # the matrix is the last result
    layout: Sequence[int] = ()  # leads from a chunk of the collective's input to one of `sent`

    @property
    def chunks(self) -> Chunks:
        return Chunks(*self.sent.shape, self.sent.dtype, self.by_columns)  # type: ignore[call-arg,arg-type]

    @staticmethod
    def alignment(settings: Settings, device: torch.device) -> int:
        """Either operator runs the plain collective unless the bytes of a chunk's row are a multiple of this."""
        return 16 if settings.uses_triton(device) else 1

    def _epilogues(self) -> list[Epilogue]:
        return [epilogue_of(self.epilogue, self.dtype, self.fast_accumulation, at) for at in range(len(self.weights))]

    def _results(self, matrix: torch.Tensor, products: Sequence[torch.Tensor] = ()) -> Results:
        """Add the products that no kernel has computed."""
        rest = list(zip(self.weights, self._epilogues(), strict=True))[len(products) :]
        products = [*products, *(multiply([(matrix, weight)], epilogue) for weight, epilogue in rest)]
        return [each.contiguous() for each in products + [matrix] * self.keep]

    def fake(self) -> Results:
        matrix = self.sent.new_empty(self.chunks.m, self.chunks.n)
        products = [matrix.new_empty(self.chunks.m, weight.shape[-1], dtype=self.dtype) for weight in self.weights]
        return products + [matrix] * self.keep

    def message(self) -> Message:
        return _message(self.chunks, self.layout)

    def work(self) -> Work:
        (m, k), itemsize = (self.chunks.m, self.chunks.n), self.sent.itemsize
        widths, ranks = tuple(weight.shape[-1] for weight in self.weights), self.settings.ranks
        return Work("gather", ranks, m * k * itemsize // ranks, k * itemsize, m, (k,), widths, itemsize)

    def stays_plain(self) -> bool:
        return self.chunks.segment % self.alignment(self.settings, self.sent.device) != 0

    def plain(self) -> Results:
        received = permuted(_exchanged(restored(self.sent, self.layout), self.settings), self.layout)
        return self._results(self.chunks.joined(received))

    def fused(self, transfer: Transfer) -> Results:
        chunks, rank = self.chunks, transfer.state.peers.rank
        if transfer.on_cpu:

            def read(slots: Results) -> torch.Tensor:
                return torch.stack([slot[rank] for slot in slots], chunks.rank_axis).view(chunks.m, chunks.n)

            return self._results(transfer.exchange(chunks.shape, lambda slot: slot.copy_(self.sent), read))
        if transfer.path is Path.PACKETS:
            exchange, shape = chunks.in_packets(joins=True), (chunks.m, chunks.n)
            return self._results(transfer.launch(exchange.requirements(), packets.swap, exchange, self.sent, shape))
        weights = self.weights if transfer.path is Path.OVERLAPPED else []
        operands = (chunks, self.sent, weights, self._epilogues())
        return self._results(*transfer.launch(chunks.requirements(), all_to_all.all_to_all_matmul, *operands))

    @classmethod
    def join(cls, settings: Settings, message: Message, source: torch.Tensor) -> torch.Tensor:
        chunks, layout = _chunks_of(message), message.layout
        sent = permuted(source, layout).view(chunks.shape)
        (matrix,) = dispatch(cls(settings, sent, [], sent.dtype, chunks.by_columns, keep=True, layout=layout))
        return restored(chunks.dealt(matrix).contiguous(), layout)


@dataclass
class MatmulAllToAll(ProductOp):
    """Cut the product into chunks. The first result holds those that arrive.

    `layout` leads from a chunk to one of the collective's input.
    """

    name = "matmul_all_to_all"
    kind = "all_to_all"

    outer: int = 1
    inner: int = 1
    by_columns: bool = False

    @property
    def chunks(self) -> Chunks:
        ranks, n = self.settings.ranks, self.shape[1]
        width = n // (self.inner * ranks) if self.by_columns else n
        return Chunks(ranks, self.outer, self.inner, width, self.dtype, self.by_columns)

    def fake(self) -> Results:
        shapes = [self.chunks.shape, self.shape][: 1 + self.keep]
        return [self.inputs[0].new_empty(shape, dtype=self.dtype) for shape in shapes]

    def message(self) -> Message:
        if (self.chunks.m, self.chunks.n) != self.shape:
            raise ValueError(
                f"a product of {list(self.shape)} does not divide into chunks of {list(self.chunks.shape)}"
            )
        return _message(self.chunks, self.layout)

    def work(self) -> Work:
        return super().work()._replace(row_bytes=self.shape[1] * self.dtype.itemsize)

    def stays_plain(self) -> bool:
        return self.chunks.segment % AllToAllMatmul.alignment(self.settings, self.inputs[0].device) != 0

    def send(self, product: torch.Tensor) -> torch.Tensor:
        return restored(_exchanged(permuted(self.chunks.dealt(product), self.layout), self.settings), self.layout)

    def fused(self, transfer: Transfer) -> Results:
        chunks, rank = self.chunks, transfer.state.peers.rank
        if transfer.on_cpu:
            return self.on_cpu(transfer, lambda products: torch.stack([chunks.dealt(each)[rank] for each in products]))
        if transfer.path is Path.PACKETS:
            return self.in_packets(transfer, chunks.in_packets(joins=False), chunks.shape)
        return self.in_tiles(transfer, all_to_all.matmul_all_to_all, chunks)

    @classmethod
    def join(cls, settings: Settings, message: Message, source: torch.Tensor) -> torch.Tensor:
        chunks, layout = _chunks_of(message), message.layout
        product = chunks.joined(restored(source, layout).view(chunks.shape))
        sizes = {"outer": chunks.outer, "inner": chunks.inner, "by_columns": chunks.by_columns}
        given = cls.given(settings, message._replace(detail=str(product.dtype)), product, **sizes)
        return permuted(dispatch(given)[0], layout)
