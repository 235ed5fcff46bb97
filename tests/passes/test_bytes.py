"""A gather that sends its shards as a dtype of another size than its matmul reads."""

import pytest
import torch
import torch.distributed as dist

from tests.support.programs import assert_equal, check, compile_program, gather, observed, randn

U8, F32 = torch.uint8, torch.float32


def as_bytes(x, w):
    return gather(x.view(U8)).view(F32) @ w


def joined_as_bytes_and_read(x, w):
    whole = gather(x.view(U8), 1)
    return whole.view(F32) @ w, whole.float(), whole[..., 1::2].float()


def as_wider_words_and_read(x, w):
    stacked = gather(x.view(torch.int64))
    return torch.cat(stacked.view(F32).chunk(3), 1) @ w, (stacked % 1009).float()


def from_an_odd_address(x, w):
    packed = torch.cat([x.new_zeros(1, dtype=U8), x.view(U8).flatten()])
    return gather(packed[1:]).view(F32).view(-1, 8) @ w


def as_a_weight(x, w):
    return x @ gather(w.view(U8)).view(F32).T


def _run(program, options):
    compiled = check(program, randn(2, 4, 8), randn(8, 8), **options)
    return compiled.outcomes, compiled.matmuls


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("program", "options"),
    [
        (as_bytes, {"kernels": "triton"}),
        (joined_as_bytes_and_read, {"dynamic": True}),
        (as_wider_words_and_read, {}),
        (from_an_odd_address, {}),
        (as_a_weight, {}),
    ],
)
def test_fuses(ranks, where, program, options):
    assert ranks(3, where).run(_run, program, options) == [(["fused"], [])] * 3


def all_forms(x, w):
    forms = (as_bytes, joined_as_bytes_and_read, as_wider_words_and_read, from_an_odd_address)
    return [form(x + index, w) for index, form in enumerate(forms)]


@pytest.mark.slow
def test_fuses_under_inductor(ranks):
    assert ranks(3).run(_run, all_forms, {"codegen": "inductor"}) == [(["fused"] * 4, [])] * 3


def bytes_sent_in_planes(x, w):
    planes = x.view(U8).view(-1, 4).T
    return gather(planes, 1).T.contiguous().view(F32).view(-1, 8) @ w


def elements_across_two_shards(x, w):
    halves = torch.full((6,), 0x3C + dist.get_rank(), dtype=U8)
    return gather(halves)[:16].view(F32).view(2, 2) @ w[:2]


@pytest.mark.parametrize("program", [bytes_sent_in_planes, elements_across_two_shards])
def test_elements_that_do_not_travel_whole_are_left(ranks, program):
    assert ranks(3).run(_run, program, {}) == [(["in place"], ["mm"])] * 3


def _one_rank_in_eager():
    x, w = randn(2, 4, 8), randn(8, 8)
    function = compile_program(joined_as_bytes_and_read) if dist.get_rank() else joined_as_bytes_and_read
    with observed() as compiled:
        assert_equal(function(x, w), joined_as_bytes_and_read(x, w))
    return compiled.outcomes


def test_a_peer_in_eager_gets_the_same_bytes(ranks):
    assert ranks(3).run(_one_rank_in_eager) == [[], ["fused"], ["fused"]]
