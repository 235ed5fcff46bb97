"""A rank's partial product, and how it reaches the peers by bulk copies: what the operators that send one share."""

from typing import NamedTuple

import torch

from ..device.state import Call
from ..launch import Chip, operands, tuning
from ..launch.operands import MAX_OPERANDS
from ..launch.products import Epilogue, Terms
from ..launch.steps import Multiply, Step
from ..launch.tuning import Tile
from ..transports import engine, partials, sweeps
from ..transports.partials import Partials
from .matmul import Matmul, Ragged, groups_of


class Product(NamedTuple):
    """What this rank computes."""

    terms: Terms
    epilogue: Epilogue
    kept: torch.Tensor | None = None  # gets a copy of the partial product
    serial: bool = False  # cuBLAS computes it, before anything is sent
    ragged: Ragged | None = None

    def columns(self, start: int, stop: int) -> "Product":
        terms, kept = (
            [(a, b[:, start:stop]) for a, b in self.terms],
            None if self.kept is None else self.kept[:, start:stop],
        )
        return Product(terms, self.epilogue.columns(start, stop), kept, self.serial)

    def rows(self, start: int, stop: int) -> "Product":
        kept = None if self.kept is None else self.kept[start:stop]
        return Product([(a[start:stop], b) for a, b in self.terms], self.epilogue.rows(start, stop), kept, self.serial)

    @property
    def depth(self) -> int:
        return sum(b.shape[-2] for _, b in self.terms)

    @property
    def itemsize(self) -> int:
        return self.terms[0][0].itemsize

    def suits_kernel(self, chip: Chip) -> bool:
        return not self.serial and all(chip.multiplies(operand.dtype) for term in self.terms for operand in term)

    def fitted(self) -> "Product":
        """The same sum, in as many terms and such dtypes as a launch takes."""
        terms = self.terms
        if self.itemsize == 1 and len({(a.dtype, b.dtype) for a, b in terms}) > 1:
            terms = [(a.bfloat16(), b.bfloat16()) for a, b in terms]  # which holds every float8 exactly
        if len(terms) > MAX_OPERANDS:
            lefts, rights = zip(*terms[MAX_OPERANDS - 1 :], strict=True)
            terms = [*terms[: MAX_OPERANDS - 1], (torch.cat(lefts, dim=1), torch.cat(rights, dim=-2))]
        return self._replace(terms=terms)

    def tile(self, chip: Chip, transfer: float = 0.0) -> Tile:
        (a, b), promoted = self.terms[0], operands.is_promoted(self.terms[0][0].dtype, self.epilogue)
        _, _, rows = groups_of(chip, len(a), b, self.ragged)
        return tuning.choose_tile(chip, a.itemsize, rows, (b.shape[-1],), promoted, 0, transfer)

    def by_kernel(self, tile: Tile, out: torch.Tensor) -> Matmul:
        lefts, weights = [operands.aligned(a) for a, _ in self.terms], [b for _, b in self.terms]
        return Matmul(tile, lefts, weights, [out], [self.epilogue], self.kept, sums_terms=True)

    def by_library(self, out: torch.Tensor) -> Multiply:
        return Multiply(self.terms, self.epilogue, out, self.kept, self.ragged and self.ragged.ends)


def as_matrix(memory: torch.Tensor, m: int, n: int, dtype: torch.dtype) -> torch.Tensor:
    """These bytes as a product, with padded rows."""
    return memory.view(dtype).as_strided((m, n), (operands.row_bytes(n, dtype) // dtype.itemsize, 1))


def pulled(chip: Chip, call: Call, sizes: Partials, product: Product, out: torch.Tensor) -> list[Step]:
    """Write the product to this rank's slot, and fill `out` from all slots. A gather's is `[ranks, m, n]`."""
    partial = as_matrix(call.slot, sizes.m, sizes.n, sizes.dtype)
    parts_apart = out.stride(0) * out.itemsize if out.dim() == 3 else 0
    if not product.suits_kernel(chip):
        transport = partials.in_bulk(chip, call.rank, sizes, 0, out, parts_apart)
        return [engine.await_slots(chip, call), product.by_library(partial), transport.alone(chip, call)]
    product = product.fitted()
    tile = product.tile(chip, tuning.transfer_share(sizes.received, product.itemsize, product.depth))
    transport = partials.in_bulk(chip, call.rank, sizes, tile.panels, out, parts_apart)
    return [product.by_kernel(tile, partial).beside(chip, call, transport)]


def swept(chip: Chip, call: Call, target: sweeps.Target, product: Product) -> list[Step]:
    """Write the product to this rank's slot, and fill the target from all slots."""
    (a, b), dtype = product.terms[0], product.epilogue.dtype
    m, n = len(a), b.shape[-1]
    whole, (groups, blocks, _) = as_matrix(call.slot, m, n, dtype), groups_of(chip, m, b, product.ragged)
    if not product.suits_kernel(chip):
        transport = sweeps.in_bulk(chip, target, n, dtype, None, groups, blocks)
        return [engine.await_slots(chip, call), product.by_library(whole), transport.alone(chip, call)]
    product, received = product.fitted(), dtype.itemsize * (call.ranks - 1) / call.ranks
    tile = product.tile(chip, tuning.transfer_share(received, product.itemsize, product.depth))
    transport = sweeps.in_bulk(chip, target, n, dtype, tile, groups, blocks)
    return [product.by_kernel(tile, whole)._replace(groups=groups).beside(chip, call, transport)]
