"""torchao's float8 linear in a sequence-parallel feed-forward layer."""

import contextlib
import math
from collections import Counter

import pytest
import torch
import torch._inductor.config
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module

from tests.support import llama
from tests.support.programs import compile_program, observed, on_both_kernels, randn, relative_error
from tests.support.ranks import device

ALL_FUSED = ({"all_gather_matmul": 2, "matmul_reduce_scatter": 2}, 0)
BFLOAT16_ROUNDING = 2**-7


class FeedForward(torch.nn.Module):
    def __init__(self, features, hidden):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(features, hidden, bias=False) for _ in range(2))
        self.down = torch.nn.Linear(hidden, features, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def _model(recipe, own_styles):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8 import float8_tensor_parallel as styles

    torch.manual_seed(0)
    layer = FeedForward(32, 64).to(device(), torch.bfloat16)
    model = convert_to_float8_training(torch.nn.Sequential(layer), config=Float8LinearConfig.from_recipe_name(recipe))
    prepare, columns, rows = PrepareModuleInput, ColwiseParallel, RowwiseParallel
    if own_styles:
        prepare, columns = styles.PrepareFloat8ModuleInput, styles.Float8ColwiseParallel
        rows = styles.Float8RowwiseParallel
    plan = {
        "0": prepare(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "0.gate": columns(),
        "0.up": columns(),
        "0.down": rows(output_layouts=Shard(1)),
    }
    return parallelize_module(model, llama.mesh(), plan)


@contextlib.contextmanager
def _float8_over_gloo():
    """gloo gathers float8 only as bytes. The fused operator knows that, but eager and Inductor do not."""

    def gather(shard, ranks, group):
        whole = shard.new_empty(ranks * len(shard), *shard.shape[1:])
        dist.all_gather(list(whole.view(torch.uint8).chunk(ranks)), shard.contiguous().view(torch.uint8))
        return whole

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("all_gather_into_tensor", gather, "CPU")
        yield


# Otherwise Inductor drops some roundings to bfloat16, and which ones depends on the graph. In float8 each can move a
# number by a whole step.
@torch._inductor.config.patch(emulate_precision_casts=True)
def _train(recipe, own_styles, codegen):
    model = _model(recipe, own_styles)
    torch.manual_seed(dist.get_rank())
    x, gradient = (randn(2, 16, 32, dtype=torch.bfloat16) for _ in range(2))

    def step(module):
        out = module(x.requires_grad_())
        return llama.local([out.detach(), *torch.autograd.grad(out, [x, *model.parameters()], gradient)])

    with _float8_over_gloo():
        expected, stock = step(model), [0.0] * 5
        if codegen == "inductor":
            stock = list(map(relative_error, step(torch.compile(model, fullgraph=True)), expected))
    compiled = compile_program(model, strict=True, codegen=codegen)
    with observed() as seen:
        for actual in on_both_kernels(lambda: step(compiled)):
            ours = list(map(relative_error, actual, expected))
            # A fused sum is rounded to bfloat16 in other places than eager's, which adds an independent error.
            assert all(a <= math.hypot(b, BFLOAT16_ROUNDING) for a, b in zip(ours, stock, strict=True)), (ours, stock)
    return Counter(name for name in seen.operators if "matmul" in name), seen.operators.count("reduce_scatter_tensor")


gpu, slow = pytest.mark.gpu, pytest.mark.slow


@pytest.mark.parametrize(
    ("where", "codegen", "recipe", "own_styles"),
    [
        pytest.param("cpu", "inductor", "tensorwise", True, marks=slow),
        pytest.param("cpu", "eager", "tensorwise", True, marks=slow),
        pytest.param("cpu", "eager", "tensorwise", False, marks=slow),
        pytest.param("cpu", "eager", "rowwise", False, marks=slow),
        pytest.param("cuda", "inductor", "tensorwise", True, marks=gpu),
        pytest.param("cuda", "inductor", "tensorwise", False, marks=gpu),
        pytest.param("cuda", "inductor", "rowwise", False, marks=gpu),
    ],
)
def test_both_gathers_and_both_scatters_fuse(ranks, where, codegen, recipe, own_styles):
    pytest.importorskip("torchao")
    if (where, recipe) == ("cpu", "rowwise") and torch.__version__ < "2.12":
        pytest.skip("this torch has no float8 matmul with row scales on CPU")
    assert ranks(2, where).run(_train, recipe, own_styles, codegen) == [ALL_FUSED] * 2
