"""Compare a program that uses PyTorch's public collectives, or DTensor, with eager."""

import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.programs import assert_equal, compile_program, observed, pending_work


def _renamed(new, old):
    """torch 2.13 has new names for the gathers and scatters."""
    return getattr(funcol, new, None) or getattr(funcol, old)


def _all_gather_on_2_11(x, dim, group):
    """There the gather refuses strided inputs, and Dynamo cannot trace it along any dimension but the first."""
    whole = funcol.all_gather_tensor(x.contiguous(), 0, group)
    return whole if dim == 0 else torch.cat(whole.chunk(whole.shape[0] // x.shape[0]), dim)


def _reduce_scatter_on_2_11(x, *arguments):
    """There it refuses strided inputs, in eager too."""
    return funcol.reduce_scatter_tensor(x.contiguous(), *arguments)


if torch.__version__ < "2.12":
    all_gather, reduce_scatter = _all_gather_on_2_11, _reduce_scatter_on_2_11
else:
    all_gather = _renamed("all_gather_single", "all_gather_tensor")
    reduce_scatter = _renamed("reduce_scatter_single", "reduce_scatter_tensor")
all_gather_autograd = _renamed("all_gather_single_autograd", "all_gather_tensor_autograd")
all_gather_coalesced = _renamed("all_gather_single_coalesced", "all_gather_into_tensor_coalesced")
reduce_scatter_autograd = _renamed("reduce_scatter_single_autograd", "reduce_scatter_tensor_autograd")
reduce_scatter_coalesced = _renamed("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced")


def local(tree):
    """Plain tensors that have arrived."""

    def plain(tensor):
        tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        return (tensor.wait() if isinstance(tensor, funcol.AsyncCollectiveTensor) else tensor).detach()

    return tree_map_only(torch.Tensor, plain, tree)


def assert_same(actual, expected):
    """Floating-point values agree up to rounding, and others exactly."""
    for ours, theirs in zip(tree_leaves(local(actual)), tree_leaves(local(expected)), strict=True):
        if theirs.is_floating_point():
            assert_equal(ours, theirs)
        else:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def layouts(tree):
    return [(getattr(leaf, "placements", None), leaf.shape, leaf.stride()) for leaf in tree_leaves(tree)]


def _step(function, inputs):
    """The outputs, the inputs afterwards, and the gradients of those that ask for one."""
    inputs = [x if x.requires_grad else x.clone() for x in inputs]
    outputs = function(*inputs)
    sources = [x for x in inputs if x.requires_grad]
    if not sources:
        return outputs, inputs, []
    parts = [each.to_local() if isinstance(each, DTensor) else each for each in tree_leaves(outputs)]
    return outputs, inputs, torch.autograd.grad(sum(part.sin().sum() for part in parts), sources)


def compare(function, *inputs, strides=False, **options):
    """Assert that the whole function compiles, and gives eager's outputs and gradients. Returns what was compiled."""
    expected = _step(function, inputs)
    values, pending = local(expected), pending_work()
    with observed() as compiled:
        actual = _step(compile_program(function, **options), inputs)
    assert_same(actual, values)
    assert pending_work() <= pending
    if strides:
        assert layouts(actual[0]) == layouts(expected[0])
    return compiled


def fused(compiled):
    """The phase and kind of each fused collective."""
    return [(decision.phase, decision.kind) for decision in compiled.decisions if decision.outcome == "fused"]
