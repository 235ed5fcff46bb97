"""The main job: real models, real ranks, every collective fused."""

import copy

import pytest
import torch
import torch.distributed as dist
from llama_plan import shard
from train_llama import gradient_difference, train_step

import tpbackend
from tests.support import llama
from tests.support.plugins import BUILT_IN
from tests.support.programs import assert_equal, calls_of, compile_program, observed, pending_work
from tests.support.ranks import device

FUSED = ("tpbackend::all_gather_matmul", "tpbackend::matmul_reduce_scatter")
gpu = pytest.mark.gpu


def _train_block(batch, dtype, options):
    layer, inputs = llama.block(dtype)
    arguments = inputs(batch, 7 if device().type == "cpu" else 100)
    expected = llama.step(layer, *arguments)
    compiled = torch.compile(layer, backend="tpbackend", fullgraph=True, options=options)
    tpbackend.decisions(clear=True)
    for _ in range(3):  # with CUDA graphs: warm up, record, replay
        torch.compiler.cudagraph_mark_step_begin()
        assert_equal(llama.step(compiled, *arguments), expected, 3e-2 if dtype == torch.bfloat16 else None)
    calls = calls_of(lambda: llama.step(compiled, *arguments))
    assert pending_work() == 0
    plain = sum(count for name, count in calls.items() if any(word in name for word in ("c10d", "gloo", "nccl")))
    return [(made.phase, made.outcome) for made in tpbackend.decisions()], [calls[name] for name in FUSED], plain


ALL_FUSED = ([("forward", "fused")] * 4 + [("backward", "fused")] * 4, [4, 4], 0)


@pytest.mark.parametrize(
    ("where", "size", "batch", "dtype", "options"),
    [
        pytest.param("cpu", 2, 1, torch.float32, {}, marks=pytest.mark.slow),
        pytest.param("cpu", 2, 2, torch.float32, {}, marks=pytest.mark.versions),
        ("cpu", 3, 2, torch.bfloat16, {"codegen": "eager"}),
        ("cpu", 2, 1, torch.float32, {"codegen": "eager", "kernels": "triton"}),
        pytest.param("cpu", 3, 2, torch.bfloat16, {"codegen": "eager", "kernels": "triton"}, marks=pytest.mark.slow),
        pytest.param("cuda", 2, 1, torch.float32, {}, marks=gpu),
        pytest.param("cuda", 2, 2, torch.bfloat16, {}, marks=gpu),
        pytest.param("cuda", 2, 2, torch.bfloat16, {"mode": "reduce-overhead"}, marks=gpu),
    ],
)
def test_block_fuses_8_of_8_and_a_warm_step_makes_no_c10d_call(ranks, where, size, batch, dtype, options):
    # A CUDA graph replays the fused operators without entering them.
    expected = (ALL_FUSED[0], [0, 0], 0) if options.get("mode") == "reduce-overhead" else ALL_FUSED
    assert ranks(size, where).run(_train_block, batch, dtype, options) == [expected] * size


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if f"tpbackend::{name}" in FUSED else pytest.mark.slow) for name in BUILT_IN],
)
def test_block_gives_the_same_results_with_any_one_pass_off(ranks, name):
    options = {"codegen": "eager", "verify": True, "passes": {name: False}}
    for _, fused, plain in ranks(2).run(_train_block, 2, torch.float32, options):
        assert fused == [0 if name in operator else 4 for operator in FUSED]
        assert (plain > 0) == (0 in fused)


def _infer():
    layer, inputs = llama.block()
    x, positions, _ = inputs(2, 5)
    with torch.no_grad(), observed() as compiled:
        assert_equal(compile_program(layer)(x, position_embeddings=positions), layer(x, position_embeddings=positions))
    return [(made.phase, made.outcome) for made in compiled.decisions]


def test_inference_graph_is_fused_too(ranks):
    assert ranks(2).run(_infer) == [[("inference", "fused")] * 4] * 2


def test_every_rank_reaches_the_same_decisions(fake_group):
    seen = []
    for rank in range(3):
        fake_group(rank, 3)
        layer, inputs = llama.block()
        with observed() as compiled:
            llama.step(compile_program(layer), *inputs(2, 4))
        seen.append((compiled.decisions, compiled.graphs))
    assert seen == [seen[0]] * 3
    assert [made.outcome for made in seen[0][0]] == ["fused"] * 8


def _train_model(load, dtype):
    whole, tokens = load()
    whole, tokens = whole.to(device()), tokens.to(device())
    model = shard(copy.deepcopy(whole).to(dtype), llama.mesh(), backend="tpbackend", options={"strict": True})
    allowed = 1e-4
    if dtype != torch.float32:
        # Rounding decides how close anyone can get, so the yardstick is the same sharded model, not compiled.
        eager = shard(copy.deepcopy(whole).to(dtype), llama.mesh(), disable=True)
    expected, loss = train_step(whole, tokens), train_step(model, tokens)
    if dtype != torch.float32:
        train_step(eager, tokens)
        allowed = 1.5 * gradient_difference(eager, whole)
    difference = gradient_difference(model, whole)
    if dist.get_rank() == 0:
        print(f"loss {loss:.6f}, unsharded {expected:.6f}; gradients differ by {difference:.1e}, allowed {allowed:.1e}")
    assert loss == pytest.approx(expected, rel=1e-5 if dtype == torch.float32 else 1e-2)
    assert difference < allowed
    later = []
    calls = calls_of(lambda: later.append(train_step(model, tokens)))
    assert later[0] < loss
    # The only plain gathers and scatters are those where the sequence is split and joined, outside the layers.
    assert (calls["_c10d_functional::all_gather_into_tensor"], calls["_c10d_functional::reduce_scatter_tensor"]) == (
        2,
        0,
    )
    return len(whole.model.layers), sum(calls[name] for name in FUSED)


@pytest.mark.parametrize(
    ("where", "load", "dtype"),
    [
        ("cpu", llama.smollm2, torch.float32),
        pytest.param("cuda", llama.smollm2, torch.float32, marks=gpu),
        pytest.param("cuda", llama.smollm2, torch.bfloat16, marks=gpu),
        pytest.param("cuda", llama.random_smollm2, torch.float32, marks=gpu),
    ],
)
@pytest.mark.slow
def test_smollm2_on_three_ranks_trains_as_the_unsharded_model_does(ranks, where, load, dtype):
    if load is llama.smollm2:
        try:
            load()  # one download, not three
        except OSError as error:
            pytest.skip(f"SmolLM2 cannot be downloaded: {error}")
    layers = 4 if llama.EXCERPT and load is llama.smollm2 else 30
    assert ranks(3, where).run(_train_model, load, dtype) == [(layers, 8 * layers)] * 3
