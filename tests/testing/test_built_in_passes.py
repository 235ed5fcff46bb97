"""Our own passes, under the kit."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from tpbackend.plugins import BUILT_IN
from tpbackend.testing import Program, check_pass


@pytest.mark.versions
def test_all_passes_together():
    assert check_pass(BUILT_IN, examples=40).rewritten > 20


@pytest.mark.versions
def test_program_in_pytorchs_own_collectives():
    def function(x, w):
        return funcol.all_reduce(x @ w, "sum", dist.group.WORLD).softmax(-1)

    program = Program(function, lambda: [torch.randn(4, 8), torch.randn(8, 6)], ranks=3)
    assert check_pass("matmul_all_reduce", program).rewritten == 1
