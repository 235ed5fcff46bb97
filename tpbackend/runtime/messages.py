"""What a call puts on the wire."""

import functools
import json
import math
import zlib
from typing import NamedTuple

import torch

from ..triton_kernels.device.state import SIGNATURE_BITS


class Message(NamedTuple):
    """Calls with equal messages pair up, whatever matmuls their ranks have.

    The first four fields describe the collective that the program wrote. `shape` has as many elements as its input.
    """

    kind: str  # "all_gather", "reduce_scatter", "all_reduce" or "all_to_all"
    shape: tuple[int, ...]
    dtype: torch.dtype
    reduction: str = ""
    layout: tuple[int, ...] = ()  # see `ops.layouts`
    detail: str = ""  # anything else that the ranks must have in common
    rewrite: str = ""  # how the call sends other data than the program's collectives do, if it does
    operator: str = ""  # by default, the name of the one that sends it
    # The dispatcher fills in the rest.
    path: str = ""
    transport: str = ""
    workspace_mib: float | None = None
    joinable: bool = False  # a peer that has the plain collective here can take part in the fused call

    @property
    def collective(self) -> str:
        return describe_collective(self.kind, math.prod(self.shape), self.dtype, self.reduction)

    def __str__(self) -> str:
        remarks = ", ".join(filter(None, [self.reduction, self.rewrite]))
        return f"{self.operator}{remarks and f' ({remarks})'} of {list(self.shape)} {self.dtype}"


def describe_collective(kind: str, elements: int, dtype: torch.dtype, reduction: str = "") -> str:
    """All that NCCL asks to be equal between ranks, of a collective whose input has this many elements."""
    if kind in ("all_gather", "all_to_all"):
        return f"{kind} of {elements * dtype.itemsize} bytes"
    return f"{kind} ({reduction}) of {elements} {dtype}"


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


@functools.lru_cache(maxsize=4096)
def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":"), default=str).encode()


def decode(text: bytes) -> Message:
    kind, shape, dtype, reduction, layout, *rest = json.loads(text)
    return Message(kind, tuple(shape), dtype_named(dtype), reduction, tuple(layout), *rest)


def sign(message: Message) -> int:
    """The number by which kernels check that their ranks are in the same call."""
    return zlib.crc32(encode(message)) % (1 << SIGNATURE_BITS.value)
