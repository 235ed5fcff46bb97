"""torchtitan's Llama debug model, sharded and compiled by its own parallelize function."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import tpbackend
from tests.support import llama
from tests.support.programs import assert_equal, observed, on_both_kernels
from tests.support.ranks import Ranks, device

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs the `frameworks` extra")

# On torch 2.13, torchtitan's default SPMD backend and checkpointing fail under every compiler.
DEFAULTS = torch.__version__ >= "2.16"
IN_TRAINING = 10 if DEFAULTS else 8


def _build(backend, flex):
    """What torchtitan's trainer does, on one layer. Returns the model, and the context to call it in."""
    from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
    from torchtitan.distributed import ParallelDims, parallel_dims, utils
    from torchtitan.distributed.activation_checkpoint import SelectiveAC
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.common.rope import CosSinRoPE
    from torchtitan.models.llama3 import model_registry

    parallel_dims.device_type = device().type  # it assumes CUDA
    spmd_backend = "spmd_types" if DEFAULTS else "partial_dtensor"
    parallelism = ParallelismConfig(tensor_parallel_degree=dist.get_world_size(), spmd_backend=spmd_backend)
    dims = ParallelDims.from_config(parallelism, dist.get_world_size())
    utils.set_spmd_backend(spmd_backend)
    spec = model_registry("debugmodel")
    del spec.model.layers[1:]
    attention = spec.model.layers[0].attention
    if not flex:
        attention.inner_attention = ScaledDotProductAttention.Config()
    elif device().type == "cpu":  # where Inductor cannot compile FlexAttention after a complex RoPE
        attention.rope = CosSinRoPE.Config(dim=attention.rope.dim, max_seq_len=128)
    spec.model.update_from_config(config=SimpleNamespace(parallelism=parallelism))
    with torch.device("meta"):
        model = spec.model.build()
    model = spec.parallelize_fn(
        model,
        parallel_dims=dims,
        training=TrainingConfig(mixed_precision_param="bfloat16" if device().type == "cuda" else "float32"),
        parallelism=parallelism,
        compile_config=CompileConfig(enable=True, backend=backend),
        ac_config=SelectiveAC.Config() if DEFAULTS else None,
        dump_folder="",
    )
    model.to_empty(device=device())
    torch.manual_seed(0)
    with torch.no_grad():
        model.init_weights()
    return model, utils.get_spmd_context(parallel_dims=dims)


def _run(backend, flex):
    # On CPU, FlexAttention has no backward, and with AVX2 Inductor's own kernel is wrong for lengths of 8 modulo 16.
    training = device().type == "cuda" or not flex
    length = 128 if device().type == "cuda" else 16 if flex else 8
    model, context = _build(backend, flex)
    torch.manual_seed(0)
    tokens, positions = torch.randint(2048, (2, length)).to(device()), torch.arange(length).repeat(2, 1).to(device())
    masks = model.get_attention_masks(positions) if flex else None

    def step():
        model.zero_grad()
        with context(), torch.set_grad_enabled(training):
            (logits,) = llama.local([model(tokens, positions, masks)])
            if training:
                logits.float().square().mean().backward()
        return [logits.detach(), *llama.local(parameter.grad for parameter in model.parameters() if training)]

    with torch.compiler.set_stance("force_eager"):
        expected = step()
    settings = tpbackend.inductor_configs({"strict": True}) if backend == "inductor" else {}
    with observed() as seen, torch._inductor.config.patch(settings):
        for actual in on_both_kernels(step):
            assert_equal(actual, expected, 4e-2 if device().type == "cuda" else None)
    return seen.tally


def _run_flex():
    # FlexAttention's CPU kernel cannot be scalar C++, which the other tests use.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": None}):
        return _run("inductor", True)


gpu, slow = pytest.mark.gpu, pytest.mark.slow


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=gpu)])
def test_trains_with_the_backend_given_by_name(ranks, where):
    assert ranks(2, where).run(_run, "tpbackend", False) == [(IN_TRAINING, IN_TRAINING)] * 2


@pytest.mark.parametrize(
    ("where", "count"),
    [pytest.param("cpu", 4, marks=pytest.mark.slow), pytest.param("cuda", IN_TRAINING, marks=gpu)],
)
def test_flex_attention_takes_the_passes_through_inductors_settings(where, count):
    with Ranks(2, where) as fresh:  # a process asks only once which instructions it may use
        assert fresh.run(_run_flex) == [(count, count)] * 2
