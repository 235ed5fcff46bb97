import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings

# Through the environment, since the ranks' fork server does not inherit sys.path.
_FOLDERS = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "examples")]
sys.path += _FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_FOLDERS, os.environ.get("PYTHONPATH")]))
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Scalar C++ compiles in a fraction of the time, and the passes are done before Inductor vectorises.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    import tests.support.thrift  # noqa: F401

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


_pools = {}


def pytest_runtest_teardown():
    for (_, device), pool in _pools.items():
        if device == "cpu":
            pool.pause()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function, *arguments)` calls a module's function on each of three real ranks."""
    from tests.support.ranks import Ranks

    def pool(size, device="cpu"):
        if (size, device) not in _pools or _pools[size, device].closed:
            _pools[size, device] = Ranks(size, device)
        return _pools[size, device]

    yield pool
    for each in _pools.values():
        each.close()


@pytest.fixture
def fake_group():
    """`fake_group(rank, size)` makes this process one rank of a group whose peers do not exist."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def join(rank=0, size=3):
        torch.compiler.reset()
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)

    join()
    yield join
    dist.destroy_process_group()
