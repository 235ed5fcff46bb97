"""The matmul with no transport, for a few rows with block scales. cuBLAS would need those padded and transposed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..device.state import Call
from ..device.tiles import Order, in_sequence
from ..launch import ceil_div, chip_of, operands, tuning
from ..launch.products import Epilogue
from ..launch.steps import run_call
from ..transports import Hooks, Transport
from .arrivals import Weights, fusable, side_by_side


class _Params(NamedTuple):
    order: Order


def multiply_alone(
    call: Call, left: torch.Tensor, weights: Weights, epilogues: Sequence[Epilogue]
) -> list[torch.Tensor]:
    """The products with as many of the first weights as a kernel takes. It uses the state's counters, and no peer."""
    chip, (m, k) = chip_of(left.device), left.shape
    if not (count := fusable(chip, left.dtype, weights, epilogues)):
        return []
    widths = tuple([weight.shape[1] for weight in weights[:count]])
    tile = tuning.choose_tile(chip, left.itemsize, m, widths, operands.is_promoted(left.dtype, epilogues[0]), k)
    matmul = side_by_side(chip, call, operands.aligned(left), weights[:count], epilogues[:count], tile)
    order = in_sequence(ceil_div(m, tile.m), 0, tuning.BAND_ROWS // tile.m)
    run_call(call, [matmul.beside(chip, call, Transport(Hooks("alone", chip.hopper, ends_call=False), _Params(order)))])
    return [product.contiguous() for product in matmul.results]
