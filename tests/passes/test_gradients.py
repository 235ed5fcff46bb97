"""The backward of each form of matmul is another form, and fuses too."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard

from tests.support import llama
from tests.support.programs import (
    assert_equal,
    compile_program,
    gather,
    observed,
    on_both_kernels,
    randn,
    scatter,
)
from tests.support.ranks import device


def alpha_and_beta(x, w):
    hidden = torch.addmm(w[0], gather(x).flatten(0, 1), w, alpha=2, beta=-0.5).sin()
    return scatter(torch.addmm(w[1], hidden, w.T, alpha=0.25, beta=3))


def last_dimension(x, w):
    return scatter((gather(x, 2) @ torch.cat([w, w.T]) / 4).sin() @ w, 2)


def gathered_weight(x, w):
    return F.linear(x, gather(w))


def as_bmm(x, w):
    return scatter(torch.bmm(torch.bmm(gather(x, 1), w.expand(2, 8, 8)).tanh(), w.T.expand(2, 8, 8)), 1)


def strided_input(x, w):
    """PyTorch multiplies this input batch by batch, unless the weight needs a gradient."""
    return gather(x.transpose(0, 1)).transpose(0, 1) @ w.detach() + w[0]


def logits(x, w, mesh):
    whole = DTensor.from_local(x, mesh, [Replicate()])
    return F.linear(whole, DTensor.from_local(w, mesh, [Shard(0)])).full_tensor().log_softmax(2)


def product_read_elsewhere(x, w):
    """Backward adds to the gathered gradient before it multiplies, so that gather has no matmul beside it."""
    product = x @ w
    return scatter(product, 1) + product.sin()[:, :2]


def _train(program):
    program = functools.partial(logits, mesh=llama.mesh()) if program is logits else program
    on_gpu = device().type == "cuda"
    x, w = (randn(*shape, dtype=torch.bfloat16 if on_gpu else torch.float32) / 2 for shape in [(2, 4, 8), (8, 8)])
    inputs = x.requires_grad_(), w.requires_grad_()

    def step(function):
        out = function(*inputs)
        return out, torch.autograd.grad(out, inputs, weights.view(-1)[: out.numel()].view_as(out))

    weights, compiled = (
        randn(256, dtype=x.dtype),
        compile_program(program, strict=True, codegen="inductor" if on_gpu else "eager"),
    )
    with observed() as seen:
        for actual in on_both_kernels(lambda: step(compiled)):
            assert_equal(actual, step(program), 4e-2 if on_gpu else None)
    return seen.tally


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("program", "tally"),
    [
        (alpha_and_beta, (4, 4)),
        (last_dimension, (4, 4)),
        (gathered_weight, (2, 2)),
        (as_bmm, (4, 4)),
        (strided_input, (2, 2)),
        (logits, (2, 2)),
        (product_read_elsewhere, (1, 2)),
    ],
)
def test_forward_and_backward_fuse(ranks, where, program, tally):
    assert ranks(2, where).run(_train, program) == [tally] * 2
