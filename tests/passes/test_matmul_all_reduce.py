import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.programs import check, check_both, randn, reduce


def linear(x, w):
    return reduce(F.linear(x, w))


def one_token_averaged(x, w):
    return reduce(x[:1, :1] @ w, "avg")


def bias_on_one_rank(x, w):
    return reduce(F.linear(x, w, w[0] if dist.get_rank() == 0 else None))


def permuted_sum(x, w):
    return reduce((x @ w + x.sin() @ w.T).transpose(0, 1))


def also_returned(x, w):
    product = x @ w
    return product.cos(), reduce(product), product


def _run(program, options):
    compiled = (check if options else check_both)(program, randn(2, 5, 7), randn(7, 7), **options)
    return compiled.decisions, compiled.plain_collectives + compiled.matmuls


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("program", [linear, one_token_averaged, bias_on_one_rank, permuted_sum, also_returned])
def test_fuses(ranks, where, program):
    for (decision,), left in ranks(3, where).run(_run, program, {}):
        assert (decision.outcome, left) == ("fused", [])


@pytest.mark.versions
def test_fuses_under_inductor(ranks):
    for (decision,), left in ranks(3).run(_run, also_returned, {"codegen": "inductor"}):
        assert (decision.outcome, left) == ("fused", [])


def maximum(x, w):
    return reduce(x @ w, "max")


def part_of_the_product(x, w):
    return reduce((x @ w)[1])


def through_a_function(x, w):
    return reduce((x @ w).relu())


@pytest.mark.parametrize(
    ("program", "options", "reason"),
    [
        (maximum, {}, "its reduction is max"),
        (part_of_the_product, {}, "not the matmul's whole result"),
        (through_a_function, {"strict": True}, "does not come directly from a matmul"),
        (linear, {"passes": {"matmul_all_reduce": False}}, "collective_inplacing"),
    ],
)
def test_is_left_with_its_reason(ranks, program, options, reason):
    for (decision,), left in ranks(3).run(_run, program, {"codegen": "eager", **options}):
        assert reason in decision.reason
        assert len(left) == 2


def _bits():
    def program(x, w):
        return reduce(x @ w)

    x, w = randn(9, 8, dtype=torch.bfloat16), randn(8, 5, dtype=torch.bfloat16)
    return torch.compile(program, backend="tpbackend", options={"codegen": "eager", "strict": True})(x, w).tolist()


def test_every_rank_gets_the_same_bits(ranks):
    first, *others = ranks(3).run(_bits)
    assert others == [first] * 2
