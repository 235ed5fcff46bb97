"""Float8 with scales for blocks or rows, which travel with the rows, against float64."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.functional.test_experts import Case, assert_close, drawn
from tests.support.groups import plain_calls
from tests.support.ranks import device
from tpbackend import functional
from tpbackend.cost.model import Choice
from tpbackend.cost.rates import Path
from tpbackend.ops import plans, transfer
from tpbackend.triton_kernels.launch import products

FLOAT8 = torch.float8_e4m3fn


def quantized(seed, *shape, blocks, dtype=FLOAT8):
    """Float8 numbers, a scale for each block of this size, and what the two stand for."""
    generator, (*stack, height, width) = torch.Generator().manual_seed(seed), shape
    numbers = torch.randn(shape, generator=generator).to(device(), dtype)
    counts = (-(-height // blocks[0]), -(-width // blocks[1]))
    scales = (4 ** torch.randn(*stack, *counts, generator=generator)).to(device())
    spread = scales.repeat_interleave(blocks[0], -2).repeat_interleave(blocks[1], -1)[..., :height, :width]
    return numbers, scales, numbers.double() * spread


def operands(rank, rows, k, widths, in_blocks, stack=()):
    x = quantized(rank, rows, k, blocks=(1, 128 if in_blocks else k))
    blocks = (128, 128) if in_blocks else (1, k)
    return x, [
        [each.mT for each in quantized(9 + rank + at, *stack, n, k, blocks=blocks)] for at, n in enumerate(widths)
    ]


def _dense(rows, k, widths, in_blocks, options):
    rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    everyones = [operands(peer, rows * size, k, widths, in_blocks) for peer in range(size)]
    (x, x_scale, _), weights = everyones[rank]
    numbers, scales, exact = zip(*weights, strict=True)
    how = {"x_scale": x_scale[:rows], "weight_scale": scales, "options": options}
    whole = torch.cat([each[0][2][:rows] for each in everyones])
    for product, weight in zip(functional.all_gather_matmul(x[:rows], numbers, group, **how), exact, strict=True):
        assert_close(product, whole @ weight, torch.bfloat16)
    how.update(x_scale=x_scale, weight_scale=scales[0], out_dtype=torch.float32)
    total = sum(each[0][2] @ each[1][0][2] for each in everyones)
    assert_close(functional.matmul_reduce_scatter(x, numbers[0], group, **how), total.split(rows)[rank], torch.float16)
    how["out_dtype"] = torch.bfloat16
    assert_close(functional.matmul_all_reduce(x, numbers[0], group, **how), total, torch.bfloat16)


def _experts(tokens, k, widths, in_blocks, options):
    rank, size = dist.get_rank(), dist.get_world_size()
    routers, _, _ = drawn(Case((tokens,) * size, router="skewed"))
    everyones = [operands(peer, tokens, k, widths[:1], in_blocks, (2,)) for peer in range(size)]
    ((x, x_scale, _), ((weight, weight_scale, _),)), (_, choices, router_weights, _) = everyones[rank], routers[rank]
    scales, stacks = (
        {"x_scale": x_scale, "weight_scale": weight_scale},
        torch.cat([each[1][0][2] for each in everyones]),
    )
    given = (choices, router_weights, weight, dist.group.WORLD)
    hidden, routing = functional.dispatch_matmul(x, *given, **scales, options=options)
    identity = torch.eye(widths[0], device=device()).expand(2, -1, -1).bfloat16()
    by_expert = everyones[rank][0][2] @ stacks
    expected = (by_expert[choices, torch.arange(tokens)[:, None]] * router_weights[..., None]).sum(1)
    assert_close(functional.matmul_combine(hidden, identity, routing), expected, torch.bfloat16)

    (rows, row_scale, exact), _ = operands(rank, len(hidden), k, [], in_blocks)
    actual = functional.matmul_combine(rows, weight, routing, x_scale=row_scale, weight_scale=weight_scale)
    expected = functional.matmul_combine(exact.float(), everyones[rank][1][0][2].float(), routing)
    assert_close(actual, expected.double(), torch.bfloat16)


def _all(function, shapes, kernels, fuse="always"):
    """Returns how many plain collectives the calls make, once the ranks have agreed."""
    options = {"kernels": kernels, "fuse": fuse}
    function(2, 16, (16,), False, options)
    return plain_calls(lambda: [function(*shape, options) for shape in shapes])


SMALL = [(5, 656, (136, 24), True), (3, 48, (136,), True), (5, 48, (24, 8), False)]
LARGE = [
    (300, 4096, (1536, 256, 256), True),
    (77, 1040, (520,), True),
    (256, 2048, (1024, 128), False),
    (1, 512, (128,), True),
]


@pytest.mark.parametrize("function", [_dense, _experts])
@pytest.mark.parametrize("kernels", ["aten", pytest.param("triton", marks=pytest.mark.slow)])
def test_scales_travel_with_their_rows(ranks, function, kernels):
    assert ranks(2).run(_all, function, SMALL, kernels) == [0, 0]


def _in_packets(shapes):
    """Returns how often our matmul has run by itself."""
    low_latency, alone = mock.Mock(return_value=Choice(Path.PACKETS, "")), mock.Mock(wraps=transfer.multiply_alone)
    with mock.patch.object(plans, "_choose", low_latency), mock.patch.object(transfer, "multiply_alone", alone):
        for shape in shapes:
            _dense(*shape, True, {"kernels": "triton", "timeout_s": 97})
    return alone.call_count


@pytest.mark.parametrize(
    ("where", "shapes"),
    [
        ("cpu", [(1, 272, (40, 24))]),
        pytest.param(
            "cuda", [(1, 1792, (576, 128, 128, 48)), (3, 7168, (2304,)), (70, 1040, (136,))], marks=pytest.mark.gpu
        ),
    ],
)
def test_our_matmul_takes_block_scales_on_the_low_latency_path(ranks, where, shapes):
    assert ranks(2, where).run(_in_packets, shapes) == [3 * len(shapes)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "k", "n", "left"),
    [(3, 512, 256, torch.float8_e5m2), (1, 1792, 128, FLOAT8), (77, 1024, 576, FLOAT8), (8, 1040, 48, FLOAT8)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_plain_product_uses_cublas_whatever_the_number_of_blocks(m, k, n, left, dtype):
    with (
        mock.patch(f"{__name__}.device", return_value=torch.device("cuda")),
        mock.patch.object(products, "block_scaled_mm", wraps=products.block_scaled_mm) as by_cublas,
    ):
        x, x_scale, exact = quantized(0, m, k, blocks=(1, 128), dtype=left)
        weight, weight_scale, exact_weight = (each.T for each in quantized(1, n, k, blocks=(128, 128)))
        product = products.multiply([(x, weight)], products.Epilogue(dtype, x_scale, weight_scale))
    assert by_cublas.called
    assert_close(product, exact @ exact_weight, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [_dense, _experts])
@pytest.mark.parametrize("kernels", ["auto", "aten"])
def test_gpus_multiply_with_scales(ranks, function, kernels):
    assert all((count == 0) == (kernels == "auto") for count in ranks(3, "cuda").run(_all, function, LARGE, kernels))


@pytest.mark.parametrize(
    ("x_scale", "weight_scale", "text"),
    [((4, 2), (1, 256), "weight_scale is"), ((4, 1), (2, 2), "weight_scale is"), ((4, 3), (2, 2), "x_scale is")],
)
def test_scales_for_blocks_come_in_pairs(fake_group, x_scale, weight_scale, text):
    x, weight = torch.zeros(4, 256, dtype=FLOAT8), torch.zeros(256, 256, dtype=FLOAT8)
    scales = {"x_scale": torch.ones(x_scale), "weight_scale": torch.ones(weight_scale)}
    with pytest.raises(ValueError, match=text):
        functional.all_gather_matmul(x, weight, dist.group.WORLD, **scales)
