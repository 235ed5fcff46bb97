"""Run these with pytest, once the plugin and `tpbackend[testing]` are installed."""

import pytest
import torch
import torch.distributed as dist

import tpbackend
from tpbackend.testing import Program, Ranks, check_pass
from tpbackend.testing.collectives import reduce


def inputs():
    return [torch.randn(4, 6)]


def softmax(logits):
    shifted = (logits - reduce(logits.amax(1, keepdim=True), "max")).exp()
    return shifted / reduce(shifted.sum(1, keepdim=True))


def scale(x):
    return x / reduce(x.abs().amax(), "max")


def minimum(x):
    return reduce(x, "min")


def longest(x):
    return reduce(x.argmax(1), "max")


@pytest.mark.parametrize(("function", "rewritten"), [(softmax, 1), (scale, 1), (minimum, 0), (longest, 0)])
def test_only_maxima_of_floating_point_values_are_fused(function, rewritten):
    assert check_pass("fused_max", Program(function, inputs, ranks=3), dynamic=True).rewritten == rewritten


def _plain_calls(function, options):
    """On real ranks the fused paths run too. Rank 1 leaves compiled code for one step."""
    compiled = torch.compile(function, backend="tpbackend", options={"codegen": "eager", "verify": True, **options})
    steps = [inputs() for _ in range(4)]
    expected = [function(*each) for each in steps]
    for step, each in enumerate(steps):
        dist.barrier()  # if rank 1 ran ahead after its step in eager, the next one could be plain too
        with torch.profiler.profile() as profile:
            actual = (function if (step, dist.get_rank()) == (2, 1) else compiled)(*each)
        torch.testing.assert_close(actual, expected[step])
    return sum(event.name == "c10d::allreduce_" for event in profile.events()), tpbackend.decisions()[-1].outcome


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_real_ranks_need_no_plain_collective_after_the_first_step(kernels):
    with Ranks(2) as ranks:
        assert ranks.run(_plain_calls, scale, {"kernels": kernels, "fuse": "always"}) == [(0, "fused")] * 2
