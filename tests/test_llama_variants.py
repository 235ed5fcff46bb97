"""Small changes to a Llama block or its plan leave every collective fused, and the values eager's."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support import llama
from tests.support.programs import assert_equal, c10d, compile_program, observed, on_both_kernels, pending_work
from tests.support.ranks import device

slow = pytest.mark.slow


def _setting():
    """The dtype, a shard's length and the code generator: as in training on a GPU, and quick on CPU."""
    return (torch.bfloat16, 100, "inductor") if device().type == "cuda" else (torch.float32, 3, "eager")


class Wrapped(torch.nn.Module):
    """A layer that `call` calls."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x, **arguments):
        return self.call(self.layer, x, **arguments)


def _compare(model, batches, *, rounded=False, codegen=None, dynamic=False):
    tolerance = 3e-2 if rounded or device().type == "cuda" else None
    compiled = compile_program(model, dynamic, strict=True, codegen=codegen or _setting()[2])
    with observed() as seen:
        for batch in batches:
            expected = llama.step(model, *batch)
            for actual in on_both_kernels(functools.partial(llama.step, compiled, *batch)):
                assert_equal(actual, expected, tolerance)
    return seen


def _all_fused(seen):
    assert (seen.plain_collectives, pending_work()) == ([], 0)
    return seen.tally


def biases(codegen):
    layer, inputs = llama.block(_setting()[0], bias=True)
    return _all_fused(_compare(layer, [inputs(2, _setting()[1])], codegen=codegen))


def autocast(codegen):
    def call(layer, x, **arguments):
        with torch.autocast(x.device.type, torch.bfloat16):
            return layer(x, **arguments)

    layer, inputs = llama.block()
    return _all_fused(_compare(Wrapped(layer, call), [inputs(2, _setting()[1])], rounded=True, codegen=codegen))


def _checkpointed(codegen, **settings):
    # On CPU, torch 2.13 cannot checkpoint SDPA beside DTensors under any backend.
    layer, inputs = llama.block(_setting()[0], attention="sdpa" if device().type == "cuda" else "eager")
    model = Wrapped(layer, functools.partial(checkpoint, use_reentrant=False, **settings))
    # A hook of transformers sets a context variable.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        return _all_fused(_compare(model, [inputs(2, _setting()[1])], codegen=codegen))


def full_checkpointing(codegen):
    return _checkpointed(codegen)


def selective_checkpointing(codegen):
    saved = [torch.ops.aten.mm.default, c10d.reduce_scatter_tensor.default]
    return _checkpointed(codegen, context_fn=functools.partial(create_selective_checkpoint_contexts, saved))


def no_sequence_parallelism(codegen):
    layer, inputs = llama.block(_setting()[0], sequence_parallel=False)
    seen = _compare(layer, [inputs(2, _setting()[1])], codegen=codegen)
    assert seen.operators.count("matmul_all_reduce") == 4
    return _all_fused(seen)


gpu = pytest.mark.gpu
VARIANTS = [
    (biases, 8),
    (autocast, 8),
    (full_checkpointing, 11),
    (selective_checkpointing, 10),
    (no_sequence_parallelism, 7),
]


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize(("variant", "count"), VARIANTS)
def test_every_collective_fuses(ranks, where, variant, count):
    assert ranks(2, where).run(variant, None) == [(count, count)] * 2


def _changing_token_counts(batch, codegen):
    layer, inputs = llama.block(_setting()[0])
    batches = [inputs(batch, _setting()[1] + more) for more in (0, 2, 1, 4)]
    seen = _compare(layer, batches, codegen=codegen, dynamic=None)
    return _all_fused(seen), len(seen.graphs) // 2


@pytest.mark.parametrize(
    ("batch", "where"),
    [
        pytest.param(1, "cpu", marks=slow),
        pytest.param(2, "cpu", marks=slow),
        *(pytest.param(batch, "cuda", marks=gpu) for batch in (1, 2)),
    ],
)
def test_changing_token_counts_compile_twice_as_under_inductor(ranks, where, batch):
    assert ranks(2, where).run(_changing_token_counts, batch, None) == [((16, 16), 2)] * 2


def _uneven(batch, length, codegen):
    layer, inputs = llama.block(_setting()[0], bias=True, dtensors=True)
    return _all_fused(_compare(layer, [inputs(batch, length)], codegen=codegen))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this torch cannot trace uneven shards")
@pytest.mark.parametrize("where", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize(("batch", "length"), [(1, 7), (2, 4)], ids=["short shard", "empty shard"])
def test_a_sequence_that_the_ranks_do_not_divide(ranks, where, batch, length):
    assert ranks(3, where).run(_uneven, batch, length, None) == [(8, 8)] * 3
