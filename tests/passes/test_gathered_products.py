"""A matmul whose result is gathered."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.programs import check, check_both, gather, randn


def logits(x, w):
    return gather(F.linear(x, w, w[:, 0]), 2)


def last_token_of_the_logits(x, w):
    return gather(F.linear(x, w), 2)[:, -1:].float()


def stacked(x, w):
    return gather(F.linear(x, w))


def along_the_sequence_and_kept(x, w):
    product = F.linear(x, w)
    return gather(product, 1), product


def stacked_and_side_by_side(x, w):
    whole = gather(F.linear(x, w).transpose(0, 1))
    return whole, torch.cat(whole.chunk(3), 2)


def sliced_into_q_k_and_v(x, w):
    qkv = gather(F.linear(x, w), 2)
    q, k, v = qkv[..., :9], qkv[..., 9:12], qkv[..., 12:]
    return q[..., :4].sin(), q[:, :1].cos(), k.exp(), v.exp()


def start_sliced_and_the_whole_read(x, w):
    whole = gather(F.linear(x, w), 2)
    return whole[..., :13].sin(), whole.sum(2)


def _run(program, options):
    compiled = (check if options else check_both)(program, randn(2, 4, 8), randn(5, 8), **options)
    return compiled.decisions, compiled.operators


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("program", "cats"),
    [
        (logits, 0),
        (last_token_of_the_logits, 0),
        (stacked, 0),
        (sliced_into_q_k_and_v, 0),
        (start_sliced_and_the_whole_read, 0),
        (along_the_sequence_and_kept, 1),
        (stacked_and_side_by_side, 1),
    ],
)
def test_fuses(ranks, where, program, cats):
    for (decision,), operators in ranks(3, where).run(_run, program, {}):
        assert (decision.outcome, operators.count("matmul_all_gather"), operators.count("cat")) == ("fused", 1, cats)


@pytest.mark.versions
def test_fuses_under_inductor(ranks):
    for (decision,), operators in ranks(3).run(_run, logits, {"codegen": "inductor"}):
        assert decision.outcome == "fused"
        assert not {"cat", "clone", "addmm", "mm"} & set(operators)


def uneven_vocabulary(x, w):
    product = F.linear(x, w)
    return gather(F.pad(product[..., :3], (0, 2)) if dist.get_rank() == 2 else product, 2)[..., :13]


def uneven_and_then_sliced(x, w):
    qkv = uneven_vocabulary(x, w)
    return qkv[..., :7].sin(), qkv[..., 7:].cos()


@pytest.mark.parametrize("program", [uneven_vocabulary, uneven_and_then_sliced])
def test_uneven_shards_are_left_on_the_ranks_that_do_not_pad_too(ranks, program):
    for (decision,), operators in ranks(3).run(_run, program, {"codegen": "eager"}):
        assert decision.outcome != "fused"
        assert "matmul_all_gather" not in operators


def between_two_matmuls(x, w):
    return gather(F.linear(x, w), 1) @ w


def test_the_matmul_after_a_gather_has_precedence(ranks):
    for _, operators in ranks(3).run(_run, between_two_matmuls, {"strict": True}):
        assert [name for name in operators if "matmul" in name] == ["all_gather_matmul"]
