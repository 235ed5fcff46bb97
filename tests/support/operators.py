"""Call the fused operators outside any graph."""

from unittest import mock

import torch.distributed as dist

from tpbackend import ops
from tpbackend.ops import replay

ENGINE, BULK = TRANSPORTS = "copy engine", "bulk copies"


def settings(kernels="triton", timeout_s=100.0, group=None, **rest):
    """`kernels` may also be a transport, which the Triton kernels then take at every size."""
    group = group or dist.group.WORLD
    if kernels in TRANSPORTS:
        kernels, rest["transport"] = "triton", kernels
    return ops.Settings(group.group_name, group.size(), kernels, timeout_s, **rest)


def overriding(**fields):
    """Change the settings of the calls in code that is already compiled."""
    parse = ops.Settings.parse
    return mock.patch.object(ops.Settings, "parse", side_effect=lambda *text: parse(*text)._replace(**fields))


def without_replays():
    """For tests that watch the launches, or that patch what a recording does not depend on."""
    return mock.patch.object(replay, "run", lambda fused, *_: fused())


def gather_matmul(shard, weights, keep, how):
    return ops.call(ops.AllGatherMatmul(how, shard, weights, shard.dtype, keep=keep))


def matmul_scatter(inputs, weights, reduction, how):
    """The inputs are `[outer, ranks * inner, k]`."""
    (outer, rows, _), dtype, matrices = inputs[0].shape, inputs[0].dtype, [each.flatten(0, 1) for each in inputs]
    sizes = {"outer": outer, "inner": rows // how.ranks}
    return ops.call(ops.MatmulReduceScatter(how, matrices, weights, dtype, reduction=reduction, **sizes))[0]


def matmul_reduce(x, weight, reduction, how):
    return ops.call(ops.MatmulAllReduce(how, [x], [weight], x.dtype, reduction=reduction))[0]
