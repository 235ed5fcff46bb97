"""The matmul with no transport, for a few rows with block scales. cuBLAS would need those padded and transposed."""

from collections.abc import Sequence

import torch

from ..device.state import Call
from ..device.tiles import in_sequence
from ..launch import ceil_div, chip_of, operands, tuning
from ..launch.products import Epilogue
from ..launch.steps import run_call
from ..transports import Hooks, TileOrder, Transport
from .arrivals import Weights, fusable, side_by_side


def multiply_alone(
    call: Call, left: torch.Tensor, weights: Weights, epilogues: Sequence[Epilogue]
) -> list[torch.Tensor]:
    """The products with as many of the first weights as a kernel takes. It uses the state's counters, and no peer."""
    chip = chip_of(left.device)
    if not (count := fusable(chip, left.dtype, weights, epilogues)):
        return []
    (tile,) = tuning.candidates(chip, left.itemsize, promoted=True)
    matmul = side_by_side(chip, call, operands.aligned(left), weights[:count], epilogues[:count], tile)
    order = TileOrder(in_sequence(ceil_div(len(left), tile.m), 0, tuning.BAND_ROWS // tile.m))
    run_call(call, [matmul.beside(chip, call, Transport(Hooks("alone", chip.hopper, ends_call=False), order))])
    return [product.contiguous() for product in matmul.results]
