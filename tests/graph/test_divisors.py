"""A size counts as a multiple only where the guards prove it."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tpbackend.graph import shape_of


@pytest.mark.parametrize(
    ("function", "size", "divisor"),
    [
        (lambda x: x.view(3, -1, 8), 64, 8),
        (lambda x: x.view(x.shape[0], -1, 8), 64, 8),
        (lambda x: x.view(3, -1, 8).unflatten(1, (2, -1)), 64, 16),
        (lambda x: x[:, : x.shape[1] // 8 * 8].view(3, -1, 8), 67, 1),
        (lambda x: x[:, : x.shape[1] // 8].unflatten(1, (2, -1)), 67, 1),
    ],
)
def test_view_that_infers_a_size_proves_a_divisor_and_a_slice_does_not(function, size, divisor):
    (x,) = make_fx(function, tracing_mode="symbolic")(torch.ones(3, size)).graph.find_nodes(op="placeholder")
    assert shape_of(x)[1].as_coeff_Mul()[0] == divisor
