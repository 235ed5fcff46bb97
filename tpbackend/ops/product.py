"""What the operators that send a product share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import torch

from ..cost.model import Work
from ..cost.rates import Path
from ..runtime.messages import Message, dtype_named
from ..triton_kernels.fused import replicate
from ..triton_kernels.fused.product import Product
from ..triton_kernels.launch import chip_of
from ..triton_kernels.launch.operands import empty_matrix, is_promoted
from ..triton_kernels.launch.products import Epilogue, Terms, epilogue_of, multiply
from ..triton_kernels.transports import packets
from .declaration import FusedOp, Results, Settings
from .dispatch import dispatch
from .layouts import permuted, restored
from .transfer import Transfer

_FAST = " with fast accumulation"


@dataclass
class ProductOp(FusedOp):
    """Each rank computes its partial product, `sum(input @ weight)`. The first result is what the collective gives."""

    kind: ClassVar[str]  # of the collective that the program wrote
    paths = (Path.PACKETS, Path.SERIAL, Path.OVERLAPPED)
    replayable = True

    inputs: Sequence[torch.Tensor]  # each `[m, k]`, with a `k` of its own
    weights: Sequence[torch.Tensor]
    dtype: torch.dtype  # of the product
    epilogue: Sequence[torch.Tensor | None] = ()  # a row scale, a column scale and an addend, or nothing
    fast_accumulation: bool = False
    keep: bool = False  # the partial product is the second result
    layout: Sequence[int] = ()
    reduction: str = "sum"
    # If the call does the work of several reductions: the number of each one's matmuls. Each then has an epilogue. Only
    # one may have scales, and then no other has a matmul.
    merged: Sequence[int] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs[0].shape[0], self.weights[0].shape[-1]

    @property
    def most_bytes(self) -> float | None:
        return self.settings.workspace_mib and self.settings.workspace_mib * 2**20

    def send(self, product: torch.Tensor) -> torch.Tensor:
        """The program's collective. It may overwrite a product that is not kept."""
        raise NotImplementedError

    def message(self) -> Message:
        # The kind of matmul decides the tiles, which the flags count.
        kind, detail = self.kind, f"{self.inputs[0].dtype}{_FAST * self.fast_accumulation}"
        reduction = "" if kind == "all_gather" else self.reduction
        rewrite = f"{len(self.merged)} merged into one" if self.merged else ""
        return Message(kind, self.shape, self.dtype, reduction, tuple(self.layout), detail, rewrite, f"matmul_{kind}")

    def work(self) -> Work:
        (m, n), depths = self.shape, tuple(a.shape[1] for a in self.inputs)
        dtype, epilogues = self.inputs[0].dtype, self._epilogues()
        sizes = super().work()._replace(rows=m, depths=depths, widths=(n,), itemsize=dtype.itemsize)
        promoted = any(is_promoted(dtype, each) for each in epilogues)
        return sizes._replace(promoted=promoted, in_blocks=any(each.in_blocks for each in epilogues))

    def _epilogues(self) -> list[Epilogue]:
        count = len(self.merged) or 1
        return [epilogue_of(self.epilogue, self.dtype, self.fast_accumulation, at) for at in range(count)]

    def product(self) -> tuple[Terms, Epilogue]:
        """With the merged reductions' terms in one sum."""
        terms = list(zip(self.inputs, self.weights, strict=True))
        if not self.merged:
            return terms, epilogue_of(self.epilogue, self.dtype, self.fast_accumulation)
        epilogues = self._epilogues()
        addends = [each.addend for each in epilogues if each.addend is not None]
        addend: Any = sum(each.float() for each in addends) if addends[1:] else next(iter(addends), None)
        return terms, max(epilogues, key=lambda each: each.scaled)._replace(addend=addend)

    def computed(self, transfer: Transfer, exchange: packets.Exchange) -> torch.Tensor:
        """The partial product, only to be read. With nothing to multiply, that is the addend itself."""
        terms, epilogue = self.product()
        if (addend := self._ready(terms, epilogue)) is not None:
            return addend
        (a, b), *others = terms
        products = [] if others else transfer.block_scaled(exchange.requirements(), a, [b], [epilogue])
        return products[0] if products else multiply(terms, epilogue)

    def _ready(self, terms: Terms, epilogue: Epilogue) -> torch.Tensor | None:
        """The addend, if it is the whole product."""
        addend, (a, b) = epilogue.addend, terms[0]
        if addend is None or terms[1:] or a.shape[1] or b.dim() > 2 or epilogue.scaled or self.keep:
            return None
        return addend if (addend.shape, addend.dtype) == (self.shape, self.dtype) else None

    def _parts(self) -> list[tuple[Terms, Epilogue]]:
        terms, empty = list(zip(self.inputs, self.weights, strict=True)), (self.inputs[0][:, :0], self.weights[0][:0])
        sums = [terms[start:stop] or [empty] for start, stop in pairwise(accumulate(self.merged, initial=0))]
        return list(zip(sums, self._epilogues(), strict=True))

    def plainly(self, send: Callable[[torch.Tensor], torch.Tensor], *, apart: bool) -> Results:
        if self.merged and apart:
            return [functools.reduce(torch.Tensor.add_, (send(multiply(*part)) for part in self._parts()))]
        product = multiply(*self.product())
        return [send(product), product] if self.keep else [send(product)]

    def plain(self, apart: bool = True) -> Results:
        return self.plainly(self.send, apart=apart)

    def rewritten(self) -> Results:
        return self.plain(apart=False)

    def on_cpu(self, transfer: Transfer, combine: Callable[[Results], torch.Tensor]) -> Results:
        """`combine` gets every rank's partial product, and must return memory of its own."""

        def read(products: Results) -> Results:
            return [combine(products)] + ([products[transfer.state.peers.rank].clone()] if self.keep else [])

        return transfer.exchange(self.shape, functools.partial(multiply, *self.product()), read)

    def in_packets(self, transfer: Transfer, exchange: packets.Exchange, shape: tuple[int, ...]) -> Results:
        product = self.computed(transfer, exchange)
        result = transfer.launch(exchange.requirements(), packets.swap, exchange, product, shape)
        return [result, product] if self.keep else [result]

    def in_tiles(self, transfer: Transfer, launcher: Callable[..., Any], problem: Any, *rest: object) -> Results:
        (terms, epilogue), (m, n) = self.product(), self.shape
        a, b = terms[0]
        # A product that is ready takes only the copy to the slot. Peers cannot tell the two paths apart.
        if not (ready := self._ready(terms, epilogue) is not None):
            # An uneven split can leave this rank nothing to contract, but its peers still wait for its tiles.
            nothing = (m, 1), (*b.shape[:-2], 1, n)
            terms = [term for term in terms if term[0].numel()] or [(a.new_zeros(nothing[0]), b.new_zeros(nothing[1]))]
        kept = empty_matrix(m, n, a, self.dtype) if self.keep else None
        product = Product(terms, epilogue, kept, serial=ready or transfer.path is Path.SERIAL)
        result = transfer.launch(problem.requirements(chip_of(a.device)), launcher, problem, product, *rest)
        return [result] if kept is None else [result, kept.contiguous()]

    def replicated(self, transfer: Transfer, reduction: str | None, side_by_side: bool = False) -> Results:
        problem = replicate.Problem(self.settings.ranks, *self.shape, self.dtype, reduction, self.most_bytes)
        return self.in_tiles(transfer, replicate.matmul_replicate, problem, side_by_side)

    @classmethod
    def given(cls, settings: Settings, message: Message, product: torch.Tensor, **rest: Any) -> Self:
        """For a rank that has its product already. Empty operands make its tiles the same as its peers'."""
        operand, (m, n) = dtype_named(message.detail.removesuffix(_FAST)), product.shape
        terms = [product.new_empty(m, 0, dtype=operand)], [product.new_empty(0, n, dtype=operand)]
        rest.update(fast_accumulation=message.detail.endswith(_FAST), layout=message.layout)
        return cls(settings, *terms, product.dtype, [None, None, product], reduction=message.reduction, **rest)

    @classmethod
    def join(cls, settings: Settings, message: Message, source: torch.Tensor) -> torch.Tensor:
        return permuted(dispatch(cls.given(settings, message, restored(source, message.layout)))[0], message.layout)


def reduced(parts: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
    """In fp32 and in rank order, as the kernels do."""
    first, second, *rest = parts
    if not rest and reduction == "sum":
        return first + second  # which is the same, in one pass
    total = first.float() + second
    for part in rest:
        total += part
    return (total.div_(len(parts)) if reduction == "avg" else total).to(first.dtype)
