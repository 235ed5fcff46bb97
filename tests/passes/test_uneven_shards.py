"""Sequences that the ranks do not divide: padded before a collective, and cut back after it."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.support import llama
from tests.support.programs import assert_equal, check, check_both, compile_program, gather, observed, randn, scatter


def _gather(batch, length):
    """The padding is not zero, so a product that read it would show."""
    chunk = -(-length // 3)
    own = min(max(length - dist.get_rank() * chunk, 0), chunk)

    def program(x, w):
        whole = gather(F.pad(x, (0, 0, 0, chunk - own), value=torch.nan), 1)[:, :length].contiguous()
        return F.linear(whole, w, w[:, 0]), whole

    return check_both(program, randn(batch, own, 8), randn(5, 8)).outcomes


def padded_whole(product, chunk):
    return F.pad(product, (0, 0, 0, 3 * chunk - product.shape[1]))


def padded_by_chunks(product, chunk):
    parts = [*product.split(chunk, 1), *[product.new_zeros(len(product), 0, 5)] * 2][:3]
    return torch.cat([F.pad(part, (0, 0, 0, chunk - part.shape[1])) for part in parts], 1)


def _scatter(batch, length, pad):
    """The padding is returned too. It must be zero, though there is a bias."""

    def program(x, w):
        product = F.linear(x, w, w[:, 0]) + x[..., :5]
        return scatter(pad(product, -(-length // 3)), 1), product

    return check_both(program, randn(batch, length, 8), randn(5, 8)).outcomes


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("batch", "length", "pad"),
    [(1, 7, padded_by_chunks), (2, 8, padded_whole), (2, 4, padded_by_chunks), (3, 1, padded_by_chunks)],
)
def test_fuses(ranks, where, batch, length, pad):
    assert ranks(3, where).run(_gather, batch, length) == [["fused"]] * 3
    assert ranks(3, where).run(_scatter, batch, length, pad) == [["fused"]] * 3


def sequence_first(x, w):
    return scatter(F.pad(x.transpose(0, 1).contiguous() @ w, (0, 0, 0, 0, 0, 2)))


def uneven_columns(x, w):
    return scatter(F.pad(x @ w, (0, 1)), 2)


def padded_with_ones(x, w):
    return scatter(F.pad(x @ w, (0, 0, 0, 2), value=1), 1)


def padded_in_front(x, w):
    return scatter(F.pad(x @ w, (0, 0, 2, 0)), 1)


def padded_in_the_middle(x, w):
    return scatter(torch.cat([F.pad(part, (0, 0, 0, 3 - part.shape[1])) for part in (x @ w).split([3, 2, 2], 1)], 1), 1)


def cut_by_a_negative_pad(x, w):
    return scatter(F.pad(x @ w, (0, 0, 0, -1)), 1)


def padded_across(x, w):
    return scatter(F.pad(x.repeat(3, 1, 1) @ w, (0, 0, 0, 2)))


def biased_after_padding(x, w):
    return scatter(F.pad(x @ w, (0, 0, 0, 2)) + w[0], 1)


def zeros_shared_by_two_products(x, w):
    zeros = F.pad(torch.full((2, 0, 5), 0.0), (0, 0, 0, 2))
    return [scatter(torch.cat([*(rows[:, :4] @ w).split(2, 1), zeros], 1), 1) for rows in (x.sin(), x.cos())]


def chunk_of_a_term_read_elsewhere(x, w):
    first, second = (list((rows @ w).split(3, 1)) for rows in (x, x.sin()))
    padded = [torch.cat([a, b, F.pad(c, (0, 0, 0, 2))], 1) for a, b, c in (first, second)]
    return scatter(padded[0] + padded[1], 1), first[0]


def _run(program):
    return check(program, randn(2, 7, 8), randn(8, 5)).outcomes


def test_zeros_may_have_other_readers(ranks):
    assert ranks(3).run(_run, zeros_shared_by_two_products) == [["fused"] * 2] * 3


@pytest.mark.parametrize("program", [sequence_first, uneven_columns])
def test_other_axes_fuse(ranks, program):
    assert ranks(3).run(_run, program) == [["fused"]] * 3


@pytest.mark.parametrize(
    "program",
    [
        padded_with_ones,
        padded_in_front,
        padded_in_the_middle,
        cut_by_a_negative_pad,
        padded_across,
        biased_after_padding,
        chunk_of_a_term_read_elsewhere,
    ],
)
def test_look_alike_is_left(ranks, program):
    assert ranks(3).run(_run, program) == [["left"]] * 3


def _two_linears():
    """A function of a sequence that is sharded as a DTensor, and its mesh."""
    mesh = llama.mesh()
    w, v = (distribute_tensor(randn(*shape), mesh, [Shard(dim)]) for shape, dim in (((8, 6), 1), ((6, 8), 0)))

    def program(x):
        return ((x.redistribute(mesh, [Replicate()]) @ w).sin() @ v).redistribute(mesh, [Shard(1)]).to_local()

    return program, mesh


def _empty_shard():
    program, mesh = _two_linears()
    x = distribute_tensor(randn(2, 4, 8), mesh, [Shard(1)]).requires_grad_()

    def step(function):
        out = function(x)
        return llama.local([out, *torch.autograd.grad(out, x, x.to_local())])

    with observed() as seen:
        assert_equal(step(compile_program(program, strict=True, codegen="inductor")), step(program))
    return seen.tally


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.12", reason="this torch cannot trace uneven shards")
def test_backward_fuses_under_inductor_though_a_shard_is_empty(ranks):
    assert ranks(3).run(_empty_shard) == [(4, 4)] * 3


def _changing_lengths():
    program, mesh = _two_linears()
    compiled = compile_program(program, dynamic=True, strict=True)
    with observed() as seen:
        for length in (19, 21, 27):
            x = distribute_tensor(randn(2, length, 8), mesh, [Shard(1)])
            assert_equal(compiled(x), program(x))
    return seen.tally


@pytest.mark.versions
@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch cannot trace uneven shards of symbolic length")
def test_symbolic_uneven_lengths_fuse_and_compile_once(ranks):
    assert ranks(2).run(_changing_lengths) == [(2, 2)] * 2
