"""What the operators that send a product share. Each rank computes its *partial* product, `sum(input @ weight)`.

Their results are what the collective gives this rank, then the partial product if `keep` is set.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..runtime.faults import sign
from ..runtime.groups import workspace_for
from ..runtime.host import HostWorkspace
from ..triton_kernels.products import Epilogue, Terms, multiply
from ..triton_kernels.state import Need
from .library import EPILOGUE_ARGUMENTS

PRODUCT_ARGUMENTS = f"Tensor[] inputs, Tensor[] weights, {EPILOGUE_ARGUMENTS}, bool keep"


class Partial(NamedTuple):
    terms: Terms
    epilogue: Epilogue
    keep: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.terms[0][0].shape[0], self.terms[0][1].shape[1]

    @property
    def device(self) -> torch.device:
        return self.terms[0][0].device

    def nonempty_terms(self) -> Terms:
        """An uneven split can leave this rank nothing to contract, but its peers still wait for its tiles."""
        (a, b), (m, n) = self.terms[0], self.shape
        return [term for term in self.terms if term[0].numel()] or [(a.new_zeros(m, 1), b.new_zeros(1, n))]

    def plainly(self, collective: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
        """`collective` must return memory of its own."""
        product = multiply(self.terms, self.epilogue)
        return [collective(product)] + [product] * self.keep

    def on_host(
        self, combine: Callable[[list[torch.Tensor], int], torch.Tensor], group: str, call: str, timeout_s: float
    ) -> list[torch.Tensor] | None:
        """`combine` gets every rank's partial product and this rank's number, and must return memory of its own."""
        (m, n), dtype = self.shape, self.epilogue.dtype
        workspace = workspace_for(HostWorkspace, group, self.device, Need(m * n * dtype.itemsize), call, timeout_s)
        if workspace is None:
            return None
        with workspace.call(sign(call), timeout_s) as turn:
            slots = turn.slots((m, n), dtype)
            product = multiply(self.terms, self.epilogue, slots[workspace.rank])
            turn.exchange()
            return [combine(slots, workspace.rank)] + ([product.clone()] if self.keep else [])


def reduced(parts: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
    """In fp32 and in rank order, as the kernels do."""
    first, second, *rest = parts
    if not rest and reduction == "sum":
        return first + second  # which is the same, in one pass
    total = first.float() + second
    for part in rest:
        total += part
    return (total.div_(len(parts)) if reduction == "avg" else total).to(first.dtype)
