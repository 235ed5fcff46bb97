"""examples/plugin, installed into a folder that other tests do not see."""

import os
import shutil
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from tests.support.llama import mesh
from tests.support.programs import assert_equal, compile_program, observed
from tests.test_install import OFFLINE, PIP, ROOT, run


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(ROOT / "examples" / "plugin", folder / "source")
    run([*PIP, "install", *OFFLINE, "--target", folder / "packages", folder / "source"])
    return folder / "packages"


@pytest.mark.slow
def test_its_own_tests_pass(installed, tmp_path):
    for file in (ROOT / "examples" / "plugin").glob("test_*.py"):
        shutil.copy(file, tmp_path)
    variables = {**os.environ, "PYTHONPATH": f"{installed}{os.pathsep}{os.environ['PYTHONPATH']}"}
    assert " passed" in run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=variables)


class Projections(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(8, 12, bias=False) for _ in range(3))

    def forward(self, x):
        return self.q(x), self.k(x), self.v(x)


def _gathers(installed, tokens, codegen):
    """How many remain, without the plugin and with it."""
    torch.manual_seed(0)
    model = parallelize_module(Projections(), mesh(), {"[qkv]": ColwiseParallel(input_layouts=Shard(1))})
    x, counts = distribute_tensor(torch.randn(2, tokens, 8), mesh(), [Shard(1)]), []
    for on in (False, True):
        torch.compiler.reset()
        with mock.patch.object(sys, "path", [installed, *sys.path]), torch.no_grad(), observed() as compiled:
            assert_equal(compile_program(model, codegen=codegen, passes={"share_gathers": on})(x), model(x))
        assert (compiled.outcomes, compiled.plain_collectives, compiled.matmuls) == (["fused"] * 3, [], [])
        counts.append(compiled.operators.count("all_gather_matmul"))
    del sys.modules["share_gathers"], sys.modules["fused_max"]
    dist.barrier()
    return counts


_UNEVEN = pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 cannot trace uneven shards")


@pytest.mark.parametrize(
    ("tokens", "codegen"),
    [
        pytest.param(4, "eager", marks=_UNEVEN, id="one rank has no tokens"),
        pytest.param(6, "eager", marks=pytest.mark.slow),
        pytest.param(4, "inductor", marks=[_UNEVEN, pytest.mark.slow]),
        pytest.param(8, "inductor", marks=[_UNEVEN, pytest.mark.slow]),
    ],
)
def test_three_gathers_become_one_fused_operator_on_every_rank(installed, ranks, tokens, codegen):
    assert ranks(3).run(_gathers, str(installed), tokens, codegen) == [[3, 1]] * 3
