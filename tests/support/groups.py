"""A new group for each test, since a group remembers what its ranks have agreed."""

import contextlib
import weakref
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.programs import c10d, calls_of, wait
from tests.support.ranks import device
from tpbackend.compat import distributed
from tpbackend.runtime import groups, obstacles

# Where ranks run, and whether they launch a fused call without waiting for their peers' hosts, as they do with NCCL.
MODES = pytest.mark.parametrize(
    ("where", "commits"),
    [
        pytest.param("cpu", False, id="cpu"),
        pytest.param("cpu", True, id="cpu as on GPUs"),
        pytest.param("cuda", True, id="cuda", marks=pytest.mark.gpu),
    ],
)


class Collectives(NamedTuple):
    name: str
    size: int

    def start_gather(self, x):
        return c10d.all_gather_into_tensor(x.contiguous(), self.size, self.name)

    def start_reduce(self, x):
        return c10d.all_reduce(x.contiguous(), "sum", self.name)

    def gather(self, x, dim=0):
        whole = wait(self.start_gather(x))
        return torch.cat(whole.chunk(self.size), dim) if dim else whole

    def scatter(self, x, dim=0):
        dealt = torch.cat(x.chunk(self.size, dim)) if dim else x
        return wait(c10d.reduce_scatter_tensor(dealt.contiguous(), "sum", self.size, self.name))

    def reduce(self, x):
        return wait(self.start_reduce(x))

    @property
    def group(self):
        return distributed.resolve_group(self.name)

    @property
    def state(self):
        return groups.state_of(self.group, device())


_KEPT = 6  # more than a test uses at once
_recent = []


def new_group(commits=False, **settings):
    """It keeps only the last few, since each gloo group has a thread that wakes a hundred times a second."""
    if len(_recent) == _KEPT and (old := _recent.pop(0)()) in distributed.all_groups():
        dist.destroy_process_group(old)
    group = dist.new_group(**settings)
    if device().type == "cpu":
        _recent.append(weakref.ref(group))
    collectives = Collectives(group.group_name, group.size())
    if commits:
        collectives.state.agreement.commits = True
    return collectives


def leave_it_to_the_kernels(group):
    """As after a capture, when no host compares the ranks' calls."""
    state = groups.state_of(group, device())
    state.agreement.commits = state.peers.page.captured = True


def plain_calls(function):
    """How many plain collectives a call of `function` waits for."""
    return calls_of(function)["_c10d_functional::wait_tensor"]


@contextlib.contextmanager
def logged_warnings():
    """The texts, once the block has ended."""
    texts = []
    with mock.patch.object(obstacles.log, "warning") as warning:
        yield texts
    texts += [text % tuple(values) for (text, *values), _ in warning.call_args_list]
