"""Autograd functions that call `torch.distributed` on outputs of their own."""

import megatron_linear
import pytest
import torch
import torch.distributed as dist

from tests.support.programs import assert_equal, compile_program, observed, on_both_kernels, randn
from tests.support.ranks import device


def _train(sequence, buffer, codegen):
    dtype = torch.bfloat16 if device().type == "cuda" else torch.float32
    model = torch.nn.Sequential(*(megatron_linear.MLP(16, 24, sequence) for _ in range(2))).to(device(), dtype)
    x, gradient = randn(5, 2, 16, dtype=dtype).requires_grad_(), randn(5, 2, 16, dtype=dtype)
    space = x.new_zeros(x.numel() * dist.get_world_size() + 7).detach() if buffer else None

    def step(module):
        out = module(x)
        return out, torch.autograd.grad(out, [x, *model.parameters()], gradient), space.clone() if buffer else []

    megatron_linear.reserve(space)
    expected, compiled = step(model), compile_program(model, strict=True, codegen=codegen)
    with observed() as seen:
        for actual in on_both_kernels(lambda: step(compiled)):
            assert_equal(actual, expected)
    return seen.tally


gpu, slow = pytest.mark.gpu, pytest.mark.slow


@pytest.mark.parametrize(
    ("where", "codegen"),
    [pytest.param("cpu", "eager", marks=slow), pytest.param("cuda", "inductor", marks=gpu)],
)
@pytest.mark.parametrize(
    ("sequence", "buffer", "count"),
    [(True, False, 8), (True, True, 8), (False, False, 4)],
    ids=["sequence parallel", "global buffer", "all-reduce"],
)
def test_two_layers_fuse_forward_and_backward(ranks, where, codegen, sequence, buffer, count):
    assert ranks(2, where).run(_train, sequence, buffer, codegen) == [(count, count)] * 2


@pytest.mark.slow
def test_the_global_buffer_is_bypassed_under_inductor(ranks):
    assert ranks(2).run(_train, True, True, "inductor") == [(8, 8)] * 2
