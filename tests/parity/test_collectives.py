"""Every functional collective gives eager's values, beside collectives that fuse."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from tests.parity.comparing import (
    all_gather,
    all_gather_autograd,
    all_gather_coalesced,
    compare,
    fused,
    reduce_scatter,
    reduce_scatter_autograd,
    reduce_scatter_coalesced,
)
from tests.support.programs import randn
from tests.support.ranks import device

pytestmark = pytest.mark.parametrize(
    ("size", "where", "codegen"),
    [
        (3, "cpu", "eager"),
        pytest.param(2, "cpu", "inductor", marks=pytest.mark.slow),
        pytest.param(2, "cuda", "inductor", marks=pytest.mark.gpu),
    ],
)


def _kinds(compiled):
    return Counter(decision.kind for decision in compiled.decisions)


def _every_collective(codegen):
    group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    bitwise = ("band", "bor", "bxor") if device().type == "cpu" else ()  # NCCL has none
    sent, received = [peer + 1 for peer in range(size)], [rank + 1] * size
    ring = [(peer + 1) % size for peer in range(size)]

    def program(x, w, bits):
        return [
            all_gather(x, 1, group) @ w,
            funcol.broadcast(x, 1, group),
            [funcol.all_reduce(x, reduction, group) for reduction in ("sum", "avg", "product", "min", "max")],
            [funcol.all_reduce(bits, reduction, group) for reduction in bitwise],
            [all_gather(w, dim, group) for dim in (0, 1)],
            [all_gather(x, dim, group) for dim in (2, -1)],
            [reduce_scatter(x, how, dim, group) for dim, how in enumerate(("sum", "avg", "max"))],
            funcol.all_reduce_coalesced([x, w], "sum", group),
            all_gather_coalesced([x, w], group),
            reduce_scatter_coalesced([x, w], "sum", [1, 0], group),
            funcol.all_to_all_single(x, None, None, group),
            funcol.all_to_all_single(x[: sum(sent)], received, sent, group),
            funcol.permute_tensor(w.flatten(), ring, group),
            reduce_scatter(x @ w, "sum", 1, group),
        ]

    compiled = compare(program, randn(6, 6, 6), randn(6, 6), torch.randint(99, (6,)).to(device()), codegen=codegen)
    assert fused(compiled) == [("inference", "all_gather"), ("inference", "reduce_scatter")]
    assert _kinds(compiled)["all_reduce"] == 5 + len(bitwise)
    return set(_kinds(compiled))


def test_every_functional_collective(ranks, size, where, codegen):
    kinds = {kind + form for kind in ("all_gather", "reduce_scatter", "all_reduce") for form in ("", "_coalesced")}
    assert ranks(size, where).run(_every_collective, codegen) == [{*kinds, "broadcast", "all_to_all"}] * size


def _autograd_variants(codegen):
    group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    sent, received = [peer + 1 for peer in range(size)], [rank + 1] * size

    def program(x, up, down, y):
        hidden = all_gather_autograd(x, 1, group) @ up
        return [
            reduce_scatter_autograd(hidden.relu() @ down, "sum", 1, group),
            funcol.all_to_all_single_autograd(y[: sum(sent)], received, sent, group),
            funcol.all_reduce(y, "sum", group),
            funcol.all_reduce_coalesced([y * 2, y * 3], "sum", group),
            all_gather_coalesced([y, y * 2], group),
            reduce_scatter_coalesced([y, y * 2], "sum", [0, 0], group),
        ]

    inputs = [(randn(*shape) / 4).requires_grad_() for shape in ((2, 4, 8), (8, 6), (6, 8), (6, 2))]
    return sorted(fused(compare(program, *inputs, codegen=codegen)))


def test_autograd_variants(ranks, size, where, codegen):
    expected = [(phase, kind) for phase in ("backward", "forward") for kind in ("all_gather", "reduce_scatter")]
    assert ranks(size, where).run(_autograd_variants, codegen) == [expected] * size


def _data_dependent_splits(codegen):
    group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()

    def program(x, w, counts):
        """A mixture of experts: tokens go to their experts and come back."""
        sent, received = counts.tolist(), funcol.all_to_all_single(counts, None, None, group).tolist()
        tokens = funcol.all_to_all_single_autograd(all_gather_autograd(x, 0, group) @ w, received, sent, group)
        return funcol.all_to_all_single_autograd(tokens @ w, sent, received, group)

    counts = torch.tensor([3 * size - rank, *[0] * (size - 2), rank]).to(device())
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        compiled = compare(program, randn(3, 4).requires_grad_(), randn(4, 4).requires_grad_(), counts, codegen=codegen)
    return ("forward", "all_gather") in fused(compiled), _kinds(compiled)["all_to_all"]


def test_all_to_all_with_splits_that_depend_on_data(ranks, size, where, codegen):
    assert ranks(size, where).run(_data_dependent_splits, codegen) == [(True, 5)] * size


def _rewritten_calls(codegen):
    size = dist.get_world_size()

    def program(x, w, total, kept):
        whole, part, dealt = x.new_empty(size * 6, 4), x.new_empty(6 // size, 4), torch.empty_like(x)
        pieces, largest = [torch.empty_like(w) for _ in range(size)], x + 1
        dist.all_gather_into_tensor(whole, x)
        dist.reduce_scatter_tensor(part, x @ w)
        dist.all_reduce(total)
        dist.all_reduce(largest[:2], op=dist.ReduceOp.MAX, group=dist.group.WORLD)
        dist.all_gather(pieces, w)
        dist.all_gather_into_tensor(kept, total)
        dist.all_to_all_single(dealt, x)
        return whole @ w, part, largest, pieces, dealt

    compiled = compare(program, randn(6, 4), randn(4, 4), randn(4), randn(4 * size), codegen=codegen)
    return fused(compiled), len(compiled.decisions)


def test_calls_that_dynamo_rewrites(ranks, size, where, codegen):
    expected = [("inference", "all_gather"), ("inference", "reduce_scatter")]
    assert ranks(size, where).run(_rewritten_calls, codegen) == [(expected, 7)] * size


def _odd_tensors(codegen):
    group, old = dist.group.WORLD, torch.__version__ < "2.12"  # whose all-to-all refuses strided inputs, in eager too

    def program(x, w):
        turned = x.transpose(0, 1)
        return [
            all_gather(turned.contiguous(), 0, group) @ w.T,
            all_gather(turned, 0, group) @ w,
            all_gather(x[:, ::2], 1, group) @ w,
            reduce_scatter((x @ w).transpose(0, 1), "sum", 0, group),
            all_gather(x.view(torch.uint8), 0, group).view(torch.float32) @ w,
            all_gather(turned, 0, group),
            reduce_scatter(turned, "sum", 0, group),
            funcol.all_reduce(turned, "sum", group),
            funcol.all_reduce(turned + 1, "sum", group),
            funcol.all_reduce((x + 2)[:, ::2], "sum", group),
            funcol.all_reduce(w[0].expand(3, 4), "sum", group),
            funcol.all_reduce(x.view(torch.int32), "max", group).view(torch.float32),
            funcol.broadcast((x + 4).view(torch.uint8), 0, group).view(torch.float32),
            funcol.all_to_all_single(turned.contiguous() if old else turned, None, None, group),
        ]

    with torch.inference_mode():
        return fused(compare(program, randn(6, 6, 4), randn(4, 4), codegen=codegen))[:4]


def test_strided_inputs_and_dtype_views_under_inference_mode(ranks, size, where, codegen):
    expected = [("inference", "all_gather")] * 3 + [("inference", "reduce_scatter")]
    assert ranks(size, where).run(_odd_tensors, codegen) == [expected] * size
