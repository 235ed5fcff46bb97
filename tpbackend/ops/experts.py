"""The operators of an expert layer: routing, dispatch and grouped matmul, and grouped matmul and combine.

Rank `r` has experts `r * local` to `(r + 1) * local`. Their rows lie in a matrix of `capacity` rows, one expert's after
another's. Rows past the last expert's hold arbitrary bits, and are never read.

On the plain path, a group of up to eight ranks gathers all tokens and reduce-scatters the sums, which takes no host
synchronisation. A larger one reads the counts on the host, and sends only what is routed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat import distributed
from ..compat.tensors import current_stream
from ..cost.rates import Path
from ..runtime.messages import Message
from ..triton_kernels.device.state import MAX_RANKS
from ..triton_kernels.fused import experts
from ..triton_kernels.fused.matmul import Ragged
from ..triton_kernels.fused.product import Product
from ..triton_kernels.launch import chip_of, scaled_rows
from ..triton_kernels.launch.products import Epilogue, epilogue_of
from ..triton_kernels.launch.ragged import multiply_ragged
from ..triton_kernels.local import routing, rows
from ..triton_kernels.transports import sweeps
from .declaration import FusedOp, Results, Settings
from .transfer import Transfer

LARGEST_GATHER = 8  # of a group whose plain path gathers all tokens


def has_local_kernels(settings: Settings, device: torch.device) -> bool:
    """Whether the steps that involve no peer run in Triton, and not in plain PyTorch."""
    return settings.uses_triton(device) and not torch.version.hip


def _stream_for(settings: Settings, device: torch.device) -> int | None:
    return current_stream(device) if has_local_kernels(settings, device) else None


@dataclass
class Route(FusedOp):
    """Tell all ranks of the router's choices. The results are `routing.Tables`."""

    name = "route"
    paths = (Path.PACKETS, Path.SERIAL)
    replayable = True

    choices: Tensor  # `[tokens, top_k]`
    weights: Tensor
    experts: int
    max_tokens: int

    @property
    def sizes(self) -> routing.Sizes:
        top_k = self.choices.shape[1]
        return routing.Sizes(self.settings.ranks, self.experts, self.max_tokens * top_k, top_k)

    def fake(self) -> Results:
        return list(routing.empty_tables(self.sizes, self.choices.numel(), self.choices))

    def message(self) -> Message:
        detail = f"{self.experts} experts, {self.max_tokens} tokens"
        return Message("all_gather", (1, 1, self.sizes.words), torch.int32, detail=detail)

    def _route(self, transfer: Transfer | None) -> Results:
        sizes, (group, ranks, *_) = self.sizes, self.settings
        fits = ranks <= MAX_RANKS.value and self.experts <= routing.MOST_EXPERTS
        stream = _stream_for(self.settings, self.choices.device) if fits else None
        listed = routing.list_choices(self.choices, self.weights, sizes, stream)[None]
        lists = transfer.all_gather(listed[None]) if transfer else distributed.all_gather(listed, ranks, group)
        rank = distributed.resolve_group(group).rank()
        return list(routing.make_tables(lists, rank, self.choices.numel(), sizes, stream))

    def plain(self) -> Results:
        return self._route(None)

    def fused(self, transfer: Transfer) -> Results:
        return self._route(transfer)


class _Tables(NamedTuple):
    """See `routing.Tables`."""

    sources: Tensor
    places: Tensor
    blocks: Tensor
    first_rows: Tensor
    ends: Tensor  # of the experts' rows


@dataclass
class _Routed(FusedOp):
    paths = (Path.SERIAL, Path.OVERLAPPED)
    replayable = True

    tables: Sequence[Tensor]  # as `_Tables` lists them
    max_tokens: int
    top_k: int
    capacity: int
    weights: Sequence[Tensor]  # each `[local, k, n]`
    dtype: torch.dtype  # of the products
    epilogue: Sequence[Tensor | None]  # a row scale, a column scale and an addend for each, or nothing

    @property
    def layer(self) -> experts.Layer:
        raise NotImplementedError

    @property
    def table(self) -> _Tables:
        return _Tables(*self.tables)

    @property
    def ends(self) -> Tensor:
        return self.table.ends

    @property
    def ragged(self) -> Ragged:
        return Ragged(self.ends, self.table.blocks, min(self.max_tokens * self.top_k, self.capacity))

    @property
    def detail(self) -> str:
        return f"top {self.top_k}, capacity {self.capacity}"

    def stays_plain(self) -> bool:
        return bool(self.layer.row_bytes % 16) or self.top_k > sweeps.most_terms(chip_of(self.ends.device))

    def sources(self) -> tuple[Tensor, Tensor]:
        """Each row's choice, or 0 if the row is not in use, and whether it is."""
        used = rows.is_used(self.capacity, self.ends)
        return self.table.sources[: self.capacity].where(used, 0).long(), used

    def all_to_all_order(self) -> tuple[Tensor, Tensor, list[int], list[int]]:
        """The order in which this rank's choices travel, that of its experts' rows, and how many of each a rank has."""
        ranks, sources = self.settings.ranks, self.table.sources[: int(self.ends[-1])]
        owners, senders = self.table.places % ranks, sources // (self.max_tokens * self.top_k)
        choice_counts, row_counts = (each.bincount(minlength=ranks).tolist() for each in (owners, senders))
        return owners.argsort(stable=True), sources.argsort(), choice_counts, row_counts


def _as_bytes(tensor: Tensor) -> Tensor:
    """Not every operator takes float8."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


@dataclass
class DispatchMatmul(_Routed):
    """Bring each token to the experts that it has chosen. The results are their rows' products with each weight."""

    name = "dispatch_matmul"

    tokens: Tensor  # `[tokens, k]`
    scales: int = 0  # that each token starts with, as `pack_scales` leaves them
    keep: bool = False  # the rows are the last result
    cleared: bool = False  # the products have zeros past the last expert's rows
    gated: bool = False  # the two weights give one product, `silu(first) * second`

    @property
    def layer(self) -> experts.Layer:
        sizes = (self.max_tokens, self.top_k, self.capacity, self.tokens.shape[1])
        return experts.Layer(self.settings.ranks, *sizes, self.tokens.dtype)

    def _epilogues(self) -> list[Epilogue]:
        return [epilogue_of(self.epilogue, self.dtype, False, index) for index in range(len(self.weights))]

    def _new_product(self, weight: Tensor) -> Tensor:
        return self.tokens.new_empty(self.capacity, weight.shape[2], dtype=self.dtype)

    def _results(self, matrix: Tensor, products: Sequence[Tensor] = ()) -> Results:
        """Add the products that no kernel has computed."""
        results, (left, epilogues) = list(products), scaled_rows.unpacked(matrix, self.scales, self._epilogues())
        stream, done = _stream_for(self.settings, matrix.device), 2 if self.gated and products else len(products)
        for weight, epilogue in list(zip(self.weights, epilogues, strict=True))[done:]:
            results.append(multiply_ragged([(left, weight)], epilogue, self.ends, self._new_product(weight)))
        if self.gated and results[1:]:
            results = [rows.swiglu(results, self.ends, stream)]
        results = [each.contiguous() for each in results]
        for each in results if self.cleared else ():
            rows.clear_unused(each, self.ends, stream)
        return results + [matrix] * self.keep

    def fake(self) -> Results:
        matrix = self.tokens.new_empty(self.capacity, self.tokens.shape[1])
        return [*map(self._new_product, self.weights[self.gated :])] + [matrix] * self.keep

    def message(self) -> Message:
        return Message("all_gather", (self.max_tokens, self.tokens.shape[1]), self.tokens.dtype, detail=self.detail)

    def _picked(self, everyones: Tensor) -> Tensor:
        return _as_bytes(everyones)[self.sources()[0] // self.top_k].view(self.tokens.dtype)

    def plain(self) -> Results:
        (group, ranks, *_), tokens = self.settings, _as_bytes(self.tokens)
        if ranks <= LARGEST_GATHER:
            padded = torch.nn.functional.pad(tokens, (0, 0, 0, self.max_tokens - len(tokens)))
            return self._results(self._picked(distributed.all_gather(padded, ranks, group)))
        choices, own_rows, choice_counts, row_counts = self.all_to_all_order()
        matrix = tokens.new_empty(self.capacity, tokens.shape[1])
        matrix[own_rows] = distributed.all_to_all(
            tokens[choices // self.top_k], ranks, group, (row_counts, choice_counts)
        )
        return self._results(matrix.view(self.tokens.dtype))

    def fused(self, transfer: Transfer) -> Results:
        tokens = self.tokens
        if transfer.on_cpu:
            everyones = transfer.exchange(
                self.message().shape, lambda slot: slot[: len(tokens)].copy_(tokens), torch.cat
            )
            return self._results(self._picked(everyones))
        weights = self.weights if transfer.path is Path.OVERLAPPED else []
        tables = (self.table.sources, self.table.first_rows, self.ragged)
        given = (self.layer, tokens, *tables, weights, self._epilogues(), self.scales, self.gated)
        return self._results(*transfer.launch(self.layer.to_dispatch(), experts.dispatch_matmul, *given))


@dataclass
class MatmulCombine(_Routed):
    """The result has, for each of this rank's tokens, the sum of its experts' rows of `sum(input @ weight)`."""

    name = "matmul_combine"

    inputs: Sequence[Tensor]  # each `[capacity, k]`

    @property
    def layer(self) -> experts.Layer:
        sizes = (self.max_tokens, self.top_k, self.capacity, self.weights[0].shape[2])
        return experts.Layer(self.settings.ranks, *sizes, self.dtype)

    @property
    def product(self) -> Product:
        terms = list(zip(self.inputs, self.weights, strict=True))
        return Product(terms, epilogue_of(self.epilogue, self.dtype, False), ragged=self.ragged)

    def fake(self) -> Results:
        return [self.ends.new_empty(self.table.places.shape[0] // self.top_k, self.layer.width, dtype=self.dtype)]

    def message(self) -> Message:
        shape = (self.settings.ranks * self.max_tokens, self.layer.width)
        return Message("reduce_scatter", shape, self.dtype, "sum", detail=self.detail)

    def _multiply(self, out: Tensor) -> Tensor:
        return multiply_ragged(*self.product[:2], self.ends, out)

    def _summed(self, terms: Tensor) -> Tensor:
        return terms.unflatten(0, (-1, self.top_k)).sum(1, dtype=torch.float32).to(self.dtype)

    def plain(self) -> Results:
        (group, ranks, *_), capacity, count = self.settings, self.capacity, len(self.table.places)
        product = self.ends.new_empty(capacity + 1, self.layer.width, dtype=self.dtype)
        self._multiply(product[:capacity])
        if ranks > LARGEST_GATHER:
            choices, own_rows, choice_counts, row_counts = self.all_to_all_order()
            terms = product.new_empty(count, product.shape[1])
            terms[choices] = distributed.all_to_all(product[own_rows], ranks, group, (choice_counts, row_counts))
            return [self._summed(terms)]
        # Choices that are another rank's take a last row of zeros, and rows that are not in use go to a last choice.
        (sources, used), last = self.sources(), len(self.table.sources)
        product[capacity].zero_()
        own_rows = sources.new_full((last + 1,), capacity)
        own_rows.scatter_(0, sources.where(used, last), torch.arange(capacity, device=sources.device))
        first, *others = own_rows[:last].view(-1, self.top_k).T
        total = product[first].float()
        for other in others:
            total += product[other]
        return [distributed.reduce_scatter(total.to(self.dtype), "sum", ranks, group)[: count // self.top_k]]

    def fused(self, transfer: Transfer) -> Results:
        places, layer = self.table.places, self.layer
        if not transfer.on_cpu:
            product = self.product._replace(serial=transfer.path is Path.SERIAL)
            return [transfer.launch(layer.to_combine(), experts.matmul_combine, layer, product, places)]

        def read(slots: Results) -> Tensor:
            terms = slots[0].new_empty(len(places), layer.width)
            for rank, slot in enumerate(slots):
                is_there = places % layer.ranks == rank
                terms[is_there] = slot[places[is_there] // layer.ranks]
            return self._summed(terms)

        return [transfer.exchange((self.capacity, layer.width), self._multiply, read)]
