"""Matmuls and the reduce-scatter of their sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from ..compat import distributed
from ..cost.rates import Path
from ..runtime.messages import Message
from ..triton_kernels.fused.scatter import Problem, matmul_reduce_scatter
from ..triton_kernels.launch.products import Epilogue
from ..triton_kernels.launch.steps import Multiply
from ..triton_kernels.transports.packets import Exchange
from .declaration import Results, Settings
from .dispatch import dispatch
from .layouts import permuted, restored
from .product import ProductOp, reduced
from .transfer import Transfer


def _multiply_all(pending: list[Multiply]) -> None:
    while pending:
        pending.pop().run()


@dataclass
class MatmulReduceScatter(ProductOp):
    """Reduce the partial products, seen as `[outer, ranks, inner, n]`, and keep this rank's `[outer, inner, n]`.

    If the `outer` stretches of rows are shorter than `ranks * inner`, each is padded with rows of zeros.
    """

    name = "matmul_reduce_scatter"
    kind = "reduce_scatter"

    outer: int = 1
    inner: int = 0
    # Left and right operands, in turn, of matmuls that take no part in the sum. They run while it travels, where the
    # path allows, and their products are the last results. Peers see nothing of them.
    independent: Sequence[torch.Tensor] = ()

    @property
    def dealt_shape(self) -> tuple[int, int, int, int]:
        return self.outer, self.settings.ranks, self.inner, self.weights[0].shape[1]

    def _independent(self) -> list[Multiply]:
        pairs = zip(self.independent[::2], self.independent[1::2], strict=True)
        return [Multiply([(a, b)], Epilogue(a.dtype), a.new_empty(a.shape[0], b.shape[1])) for a, b in pairs]

    def fake(self) -> Results:
        shapes = [(self.outer, self.inner, self.shape[1]), self.shape][: 1 + self.keep]
        results = [self.inputs[0].new_empty(shape, dtype=self.dtype) for shape in shapes]
        return results + [each.out for each in self._independent()]

    def message(self) -> Message:
        self._length()  # raises before any peer relies on this call
        return super().message()._replace(shape=self.dealt_shape)

    def _length(self) -> int:
        """Of each stretch of rows, without its padding."""
        length, ranks = self.inputs[0].shape[0] // max(self.outer, 1), self.settings.ranks
        if length > ranks * self.inner:
            raise ValueError(f"a reduce-scatter's {length} rows do not divide among {ranks} ranks")
        return length

    def _results(self, scatter: Callable[[Self, list[Multiply]], Results]) -> Results:
        """`scatter` gets a call whose rows need no padding, and takes the matmuls that it runs from the list."""
        (outer, ranks, inner, n), others = self.dealt_shape, self._independent() if self.independent else []
        length, full, pending = self._length(), ranks * inner, others[:]

        def padded(rows: torch.Tensor) -> torch.Tensor:
            longer = rows.new_empty(outer, full, rows.shape[-1])
            longer[:, :length] = rows.reshape(outer, length, rows.shape[-1])
            longer[:, length:].view(torch.uint8).zero_()
            return longer.flatten(0, 1)

        even = self
        if length < full:
            # A column scale for blocks has several rows too.
            epilogue = [
                x if x is None or index % 3 == 1 or len(x) != self.shape[0] else padded(x)
                for index, x in enumerate(self.epilogue)
            ]
            even = replace(self, inputs=list(map(padded, self.inputs)), epilogue=epilogue)
        result, *kept = scatter(even, pending)
        _multiply_all(pending)
        result = result.view(outer, inner, n)
        if length < full:  # a bias, or an infinite weight, leaves something in the padding
            result[:, max(length - distributed.resolve_group(self.settings.group).rank() * inner, 0) :].zero_()
            kept = [each.view(outer, full, n)[:, :length].contiguous().view(-1, n) for each in kept]
        return [result, *kept, *[each.out for each in others]]

    def _send(self, product: torch.Tensor, pending: list[Multiply]) -> torch.Tensor:
        group, ranks, *_ = self.settings
        if ranks == 1 or not product.numel():
            return product.view(self.dealt_shape)[:, 0].clone()
        dealt = permuted(product if self.outer == 1 else product.view(self.dealt_shape).transpose(0, 1), self.layout)
        result = distributed.reduce_scatter(dealt, self.reduction, ranks, group, lambda: _multiply_all(pending))
        return restored(result, self.layout)

    def plain(self, apart: bool = True) -> Results:
        return self._results(lambda even, pending: even.plainly(lambda x: even._send(x, pending), apart=apart))

    def _scatter(self, transfer: Transfer, pending: list[Multiply]) -> Results:
        (outer, ranks, inner, n), average = self.dealt_shape, self.reduction == "avg"
        if transfer.on_cpu:
            rank, shape = transfer.state.peers.rank, self.dealt_shape
            return self.on_cpu(transfer, lambda each: reduced([x.view(shape)[:, rank] for x in each], self.reduction))
        if transfer.path is Path.PACKETS:
            exchange = Exchange.scatter(ranks, outer, inner * n * self.dtype.itemsize, average)
            return self.in_packets(transfer, exchange, (outer * inner, n))
        independent, pending[:] = pending[:], []
        problem = Problem(outer, ranks, inner, n, self.dtype, average, self.most_bytes)
        return self.in_tiles(transfer, matmul_reduce_scatter, problem, independent)

    def fused(self, transfer: Transfer) -> Results:
        return self._results(lambda even, pending: even._scatter(transfer, pending))

    @classmethod
    def join(cls, settings: Settings, message: Message, source: torch.Tensor) -> torch.Tensor:
        outer, ranks, inner, n = message.shape
        product = restored(source, message.layout).view(ranks, outer, inner, n).transpose(0, 1).reshape(-1, n)
        return permuted(dispatch(cls.given(settings, message, product, outer=outer, inner=inner))[0], message.layout)
