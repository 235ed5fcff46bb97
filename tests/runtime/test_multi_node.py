"""Two hosts of two ranks each, made of network, mount and UTS namespaces, and a stranger on the machine."""

import ctypes
import os
import shutil
import socket
import subprocess
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.support import exact
from tests.support.groups import logged_warnings, plain_calls
from tests.support.ranks import Ranks
from tpbackend.runtime import shared_memory

_CLONE_FS = 0x200


def _enter(hosts, rank):
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.unshare(_CLONE_FS) == 0
    for kind in ("net", "uts", "mnt"):
        with open(f"/proc/{hosts[rank // 2]}/ns/{kind}") as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"


@pytest.fixture(scope="module")
def two_hosts():
    """Each has 4 MiB in its /dev/shm."""
    unshare = ["unshare", "--net", "--mount", "--uts"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.call([*unshare, "true"]):
        pytest.skip("needs iproute2, and the right to make namespaces")
    script = "mount -t tmpfs -o size=4m tmpfs /dev/shm && ip link set lo up && echo && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*unshare, "sh", "-c", script], **pipes) as a, subprocess.Popen(a.args, **pipes) as b:
        assert a.stdout.readline() == b.stdout.readline() == b"\n"
        subprocess.check_call(f"ip link add wire netns {a.pid} type veth peer name wire netns {b.pid}".split())
        for number, host in enumerate((a, b), 1):
            for command in (f"address add 10.0.0.{number}/24 dev wire", "link set wire up"):
                subprocess.check_call(f"nsenter --net --target {host.pid} ip {command}".split())
        with Ranks(4, prepare=partial(_enter, (a.pid, b.pid))) as pool:
            yield pool


def _plain_calls_and_warnings(group, rows=4, columns=8):
    def run():
        assert [exact.errors(operator, 0, rows, columns, group=group) for operator in exact.OPERATORS] == [0] * 4

    with logged_warnings() as warnings:
        calls = plain_calls(run)
    return calls, warnings


def _across_and_within(same_name):
    socket.sethostname("node" if same_name else f"node{dist.get_rank() // 2}")
    mesh = init_device_mesh("cpu", (2, 2))
    results = [_plain_calls_and_warnings(group) for group in (dist.new_group(), mesh.get_group(0), mesh.get_group(1))]
    dist.barrier()
    dist.destroy_process_group(mesh.get_group(1))  # the next test needs the room
    dist.barrier()
    return results


@pytest.mark.parametrize("same_name", [True, False])
def test_group_across_hosts_runs_plain_collectives_and_one_within_a_host_fuses(two_hosts, same_name):
    for everyone, across, within in two_hosts.run(_across_and_within, same_name):
        for calls, (warning,) in (everyone, across):
            assert calls == 4
            assert "another host" in warning
        assert within == (0, [])


def _outgrow_shared_memory():
    group, _ = dist.new_subgroups(2)
    return [_plain_calls_and_warnings(group, *sizes) for sizes in ((1024, 1024), (4, 8))]


def test_full_shared_memory_makes_the_large_calls_plain_with_one_warning(two_hosts):
    for (calls, (warning,)), small in two_hosts.run(_outgrow_shared_memory):
        assert calls == 3  # a gather's shard still fits
        assert "cannot reserve" in warning
        assert small == (0, [])


def _let_a_stranger_try():
    def map_and_try(address, size):
        path = address[0]
        stranger = subprocess.run(["cat", path], user=65534, group=65534, capture_output=True, env={"LC_ALL": "C"})
        attempts.append((os.stat(path).st_mode & 0o777, os.stat(path).st_nlink, b"denied" in stranger.stderr))
        return map_file(address, size)

    attempts, map_file = [], shared_memory._map
    with mock.patch.object(shared_memory, "_map", map_and_try):
        assert exact.errors("matmul_all_reduce", group=dist.new_group()) == 0
    return attempts


@pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to act as another user")
def test_another_user_cannot_open_a_workspace_even_while_it_is_set_up(ranks):
    assert ranks(2).run(_let_a_stranger_try) == [[(0o600, 0, True)] * 2] * 2
