"""A group for one test, and the calls that are fused in it.

`plain` is the number of plain collectives that it must wait for, or None for any.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.groups import new_group
from tests.support.ranks import device
from tpbackend.compat.distributed import backend_of

ALWAYS = {"fuse": "always"}
GATHER, SCATTER, REDUCE = "all_gather", "reduce_scatter", "all_reduce"


@contextlib.contextmanager
def own_group(commits=False):
    """It ends with the test, and takes its rows in `last_report` with it."""
    torch.compiler.reset()
    collectives = new_group(commits)
    yield collectives
    dist.barrier(collectives.group)
    dist.destroy_process_group(collectives.group)


def fused_calls(collectives, function, plain=False):
    """The result of a second call of `function`, and the kinds of collective that ran fused in it.

    `plain` is whether it starts plain collectives too, or None if it may.
    """
    function()
    # PyTorch's profiler would count them too, but it can crash on the events of gloo's threads.
    started, history = backend_of(collectives.group, device()).started, collectives.state.agreement.history
    with mock.patch.object(history, "note_fused", wraps=history.note_fused) as noted:
        before, result = started(), function()
    assert plain in (None, started() > before), f"{started() - before} plain collectives"
    return result, [call.args[0].kind for call in noted.call_args_list]


def seeded(seed, *shape, dtype=torch.float32):
    """The same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device(), dtype)
