"""A group for one test, and the calls that are fused in it.

`plain` is the number of plain collectives that it must wait for, or None for any.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.groups import new_group, plain_calls
from tests.support.ranks import device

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


def fused_calls(collectives, function, plain=0):
    """The result of a second call of `function`, and the kinds of collective that ran fused in it."""
    function()
    history, results = collectives.state.agreement.history, []
    with mock.patch.object(history, "note_fused", wraps=history.note_fused) as noted:
        waits = plain_calls(lambda: results.append(function()))
    assert plain in (None, waits), f"{waits} plain collectives"
    return results[0], [call.args[0].kind for call in noted.call_args_list]


def seeded(seed, *shape, dtype=torch.float32):
    """The same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device(), dtype)
