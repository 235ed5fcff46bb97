"""Inputs at the edges give what eager gives, through every fused operator."""

import pytest
import torch
import torch.distributed as dist

from tests.support.programs import compile_program, gather, observed, on_both_kernels, reduce, scatter
from tests.support.ranks import device

NAN, INF = float("nan"), float("inf")


def _numbers(*shape, dtype=torch.float32):
    """Small and whole, so that no result is rounded."""
    return torch.randint(-3, 4, shape).to(device(), dtype)


def _not_finite():
    x, w = _numbers(6, 9), _numbers(9, 5)
    x[dist.get_rank(), 8], x[3, 0], x[4, 1], w[2, 4] = NAN, INF, INF * (-1) ** dist.get_rank(), -INF
    return x, w


def _among_nans(*shape):
    """At an odd offset, with gaps between its rows. Whatever is read beyond it spoils the result."""
    around = torch.full((shape[0] + 2, shape[1] + 7), NAN, device=device())
    return around[1:-1, 1:-6].copy_(_numbers(*shape))


# The operands, and whether all four collectives must fuse.
CASES = {
    "no rows": (lambda: (_numbers(0, 8), _numbers(8, 4)), False),
    "no columns": (lambda: (_numbers(6, 8), _numbers(8, 0)), False),
    "nothing to contract": (lambda: (_numbers(6, 0), _numbers(0, 4)), False),
    "one token a rank": (lambda: (_numbers(dist.get_world_size(), 8), _numbers(8, 4)), True),
    "NaN and infinity": (_not_finite, True),
    "integers": (lambda: (_numbers(6, 8, dtype=torch.int64) << 40, _numbers(8, 4, dtype=torch.int64)), False),
    "bytes that overflow": (lambda: (_numbers(6, 8, dtype=torch.int8) * 40, _numbers(8, 4, dtype=torch.int8)), False),
    "zero strides": (lambda: (_numbers(1, 8).expand(6, 8), _numbers(8, 1).expand(8, 4)), True),
    "one number throughout": (lambda: (_numbers(1, 1).expand(6, 8), _numbers(1, 1).expand(8, 4)), True),
    "storage offsets": (lambda: (_among_nans(6, 9), _among_nans(9, 5)), True),
}


def _program(x, w):
    shard = x[: len(x) // dist.get_world_size()]
    return gather(shard) @ w, scatter(x @ w), reduce(x[:1] @ w), gather(x[-5:] @ w, 1)


def _run(names, codegen):
    fused = {}
    for name in names:
        inputs = CASES[name][0]()
        torch.compiler.reset()
        compiled = compile_program(_program, codegen=codegen)
        with observed() as seen:
            results = [compiled(*inputs)]
        fused[name] = seen.tally == (4, 4)
        for actual in on_both_kernels(lambda: compiled(*inputs)) if fused[name] and CASES[name][1] else results:  # noqa: B023
            torch.testing.assert_close(actual, _program(*inputs), rtol=0, atol=0, equal_nan=True, msg=name)
    return fused


@pytest.mark.parametrize(
    ("where", "size", "codegen"),
    [
        pytest.param("cpu", 1, "eager", marks=pytest.mark.slow),
        ("cpu", 3, "eager"),
        pytest.param("cpu", 2, "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", 2, "eager", marks=pytest.mark.gpu),
    ],
)
def test_as_eager(ranks, where, size, codegen):
    names = ["no rows", "zero strides", "storage offsets"] if codegen == "inductor" else list(CASES)
    if where == "cuda":  # which cannot multiply integers
        names = [name for name in names if name not in ("integers", "bytes that overflow")]
    for fused in ranks(size, where).run(_run, names, codegen):
        assert [name for name in names if CASES[name][1] and not fused[name]] == []
