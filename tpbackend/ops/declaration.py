"""The declaration of a fused operator, which is all that the rest of tpbackend knows of it."""

from __future__ import annotations

import ast
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from ..cost.model import Work
from ..cost.rates import Path
from ..runtime.messages import Message

if TYPE_CHECKING:
    from .transfer import Transfer

Results = list[torch.Tensor]

_COST_KINDS = {"all_gather": "gather", "reduce_scatter": "scatter", "all_to_all": "scatter", "all_reduce": "all_reduce"}


class Settings(NamedTuple):
    """What a call of any operator has beside its operands."""

    group: str
    ranks: int
    kernels: str = "auto"
    timeout_s: float | None = None  # by default the group's own
    path: str = "overlapped"  # the one to take, as far as the operator has it, or "auto" for the cost model's choice
    profile: str | None = None  # rates for that choice, as text
    workspace_mib: float | None = None
    transport: str = ""  # "copy engine" or "bulk copies". By default each message takes the one that suits it.
    call_id: str = ""  # names the call among those of all graphs. Without one, every rank must make this very call.

    def uses_triton(self, device: torch.device) -> bool:
        return self.kernels == "triton" or (self.kernels == "auto" and device.type == "cuda")

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(text: str, group: str, ranks: int | None = None) -> Settings:
        """From the last two of `FusedOp.arguments`."""
        compiled_for, *rest = ast.literal_eval(text)
        return Settings(group, ranks or compiled_for, *rest)


@dataclass
class FusedOp:
    """A subclass declares an operator, and an instance is one call. Its further fields are the operands.

    Those are tensors, dtypes, numbers, booleans, strings, or a `Sequence` of tensors, optional tensors or ints. Results
    share no memory with the operands or with one another.
    """

    name: ClassVar[str]  # under `torch.ops.tpbackend`
    paths: ClassVar[tuple[Path, ...]] = ()  # that `fused` can take, with the one for `fuse="always"` last
    # Whether `fused` has no effect but through PyTorch's operators and the transfer, so that a recording can repeat it.
    replayable: ClassVar[bool] = False

    settings: Settings

    def fake(self) -> Results:
        """The results' shapes, from fake operands."""
        raise NotImplementedError

    def plain(self) -> Results:
        """The results, from the very collectives that the program wrote: the fallback, and what the simulator runs."""
        raise NotImplementedError

    def message(self) -> Message:
        """What crosses the link. It may depend on the operands' shapes and dtypes, and not on their values."""
        raise NotImplementedError

    def fused(self, transfer: Transfer) -> Results:
        """The results, once every rank is making a call with the same message."""
        raise NotImplementedError

    def work(self) -> Work:
        """For the cost model. An operator with matmuls adds their sizes."""
        kind, shape, dtype, *_ = self.message()
        size, ranks = torch.Size(shape).numel() * dtype.itemsize, self.settings.ranks
        row_bytes = (shape or (1,))[-1] * dtype.itemsize
        return Work(_COST_KINDS[kind], ranks, size if kind == "all_gather" else size // ranks, row_bytes)

    def rewritten(self) -> Results:
        """The results from plain collectives, once the ranks have agreed on the message's `rewrite`."""
        return self.plain()

    def stays_plain(self) -> bool:
        """Whether this call has nothing to agree on, whatever its message."""
        return False

    @classmethod
    def join(cls, settings: Settings, message: Message, source: torch.Tensor) -> torch.Tensor:
        """A plain collective's result from its input, in any shape, by making the call that the peers have launched.

        If an operator does not define this, its ranks wait for one another's hosts before each call.
        """
        raise NotImplementedError

    @property
    def arguments(self) -> list[Any]:
        """Of the PyTorch operator. Inductor takes the last for the name of the group."""
        settings, *operands = vars(self).values()
        return [*(list(each) if type(each) is tuple else each for each in operands), repr(settings[1:]), settings.group]
