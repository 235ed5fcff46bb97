"""`replace_experts` in transformers and torchtitan, and the code of docs/experts.md."""

import contextlib
import os
from dataclasses import fields
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import tpbackend
from tests.frameworks.test_hugging_face import _assert_generates_alike, cpu_only
from tests.frameworks.test_torchtitan import INSTALLED, TRAIN
from tests.support.pages import DOCS, Block, blocks
from tests.support.programs import assert_equal, calls_of, compile_program
from tests.support.ranks import Ranks, device
from tpbackend.parallel import replace_experts
from tpbackend.runtime.faults import PeerError

pytestmark = [pytest.mark.slow, pytest.mark.frameworks, cpu_only]
needs_torchtitan = pytest.mark.skipif(not INSTALLED, reason="run it with `make test-frameworks`")

FOR_TRANSFORMERS, FOR_TORCHTITAN, *FUNCTIONS = blocks("experts.md")
SHARED_BATCH, OWN_BATCHES = {"tp_plan": "auto", "tp_size": 2, "ep_size": 2}, {"fsdp_size": 2, "ep_size": 2}


@pytest.fixture(scope="module")
def pools():
    """Ranks of its own, since torchtitan changes a process's settings."""
    yield (made := [])
    for each in made:
        each.close()


@pytest.fixture
def pair(pools):
    if not pools or pools[-1].closed:  # as they are after a failure
        pools.append(Ranks(2))
    return pools[-1]


def _run(block, names):
    exec(compile("\n" * block.line + block.text, DOCS / "experts.md", "exec"), names)


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _functions():
    names = {}
    for block in FUNCTIONS:
        _run(block, names)
    assert_equal(names["z"], names["y"])
    assert names["router"].weight.grad.any()
    assert_equal(names["hidden8"].float(), names["hidden"], 0.1)


def test_functions_on_the_page_run(pair):
    pair.run(_functions)


def _saved(folder, kind=transformers.Qwen3MoeConfig, layers=2, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 16, "vocab_size": 64, "head_dim": 8}
    counts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    model = AutoModelForCausalLM.from_config(
        kind(num_hidden_layers=layers, initializer_range=0.1, **sizes, **counts, **more)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return str(folder)


@contextlib.contextmanager
def _as_under_torchrun():
    torch.compiler.reset()
    torch.manual_seed(0)
    _clear_sharding_prop_cache()  # or DTensor hands FSDP the equal mesh of an earlier model
    place = {"LOCAL_RANK": str(device().index or 0), "WORLD_SIZE": str(dist.get_world_size())}
    with mock.patch.dict(os.environ, place, TPBACKEND_CODEGEN="eager"):
        yield


def _load(folder, sharding):
    """The sharded model and the whole one."""
    with _as_under_torchrun():
        model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**sharding))
    return model, AutoModelForCausalLM.from_pretrained(folder).to(device())


def _assert_same_gradients(model, whole):
    assert_equal(*([_whole(weight.grad) for weight in each.parameters()] for each in (model, whole)), 1e-4)


def _train(model, whole, steps, **how):
    """Each step has a length for each batch. The whole model takes the mean over the batches, as FSDP does."""
    for lengths in steps:
        batches = [torch.randint(3, 64, (1, length)).to(device()) for length in lengths]
        own = dist.get_rank() * len(batches) // dist.get_world_size()
        model.zero_grad(), whole.zero_grad()
        loss = model(input_ids=batches[own], labels=batches[own], use_cache=False, **how).loss
        expected = torch.stack([whole(input_ids=each, labels=each, use_cache=False, **how).loss for each in batches])
        loss.backward(), expected.mean().backward()
        assert_equal(loss, expected[own])
        _assert_same_gradients(model, whole)
        with torch.no_grad():
            for weight in (*model.parameters(), *whole.parameters()):
                weight -= 0.1 * weight.grad


def _plain_calls(function):
    """Counted in gloo, since the frameworks' collectives are not all functional ones."""
    return sum(count for name, count in calls_of(function).items() if name.startswith("gloo:"))


def _plain_calls_in(layer):
    """In a forward and a backward."""
    x, weights = torch.randn(6, 32, requires_grad=True), torch.rand(6, 2, requires_grad=True)
    return _plain_calls(lambda: layer.forward(x, torch.randint(4, (6, 2)), weights).sum().backward())


def _trains(folder, sharding, steps, arguments):
    model, whole = _load(folder, sharding)
    layer, before = model.model.layers[0].mlp.experts, model.state_dict(keep_vars=True)
    names = replace_experts(model, **arguments)
    assert names == [f"model.layers.{number}.mlp.experts" for number in range(len(model.model.layers))]
    after = model.state_dict(keep_vars=True)
    assert [(name, id(each)) for name, each in after.items()] == [(name, id(each)) for name, each in before.items()]
    _train(model, whole, steps, output_router_logits=True)  # which adds the load-balancing loss
    getattr(layer, "unshard", lambda: None)()
    return _plain_calls_in(layer)


# With tensor parallelism, a layer gathers its output and two gradients, as transformers' own does.
@pytest.mark.parametrize(
    ("sharding", "steps", "arguments", "plain"),
    [
        pytest.param(OWN_BATCHES, [(6, 6), (5, 5), (6, 6)], {}, 0, id="FSDP"),
        pytest.param(OWN_BATCHES, [(6, 2), (3, 9)], {"max_tokens": 9, "capacity": 24}, 0, id="max_tokens"),
        pytest.param(OWN_BATCHES, [(6, 2), (3, 9)], {"max_tokens": "exact", "capacity": "exact"}, 1, id="exact"),
        pytest.param(SHARED_BATCH, [(6,), (7,), (3,)], {}, 3, id="tensor parallelism"),
    ],
)
def test_qwen3_trains_fused_with_the_unsharded_losses(pair, tmp_path, sharding, steps, arguments, plain):
    assert pair.run(_trains, _saved(tmp_path), sharding, steps, arguments) == [plain] * 2


@pytest.mark.parametrize(
    ("kind", "more"),
    [(transformers.GptOssConfig, {}), (transformers.Qwen3MoeConfig, {"hidden_act": "gelu"})],
    ids=["gpt-oss", "GEGLU"],
)
def test_biases_and_other_activations_train_fused(pair, tmp_path, kind, more):
    folder = _saved(tmp_path, kind, 1, **more)
    assert pair.run(_trains, folder, OWN_BATCHES, [(6, 4), (5, 6)], {"max_tokens": 6}) == [0] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("experts_over", [2, 4])
def test_tensor_parallelism_beside_fsdp(ranks, tmp_path, experts_over):
    sharding = {"tp_plan": "auto", "tp_size": 2, "fsdp_size": 2, "ep_size": experts_over}
    assert ranks(4).run(_trains, _saved(tmp_path), sharding, [(7, 4), (3, 6)], {"max_tokens": 7}) == [3] * 4


def _page(folder, generates):
    whole = AutoModelForCausalLM.from_pretrained(folder)
    with _as_under_torchrun():
        names = {"name": folder, "tokens": (tokens := torch.randint(3, 64, (1, 7)))}
        _run(FOR_TRANSFORMERS, names)
        rows = tpbackend.last_report().rows
        if generates:
            _assert_generates_alike(names["model"], whole, tokens)
    loss = whole(input_ids=tokens, labels=tokens).loss
    loss.backward()
    assert_equal(names["loss"], loss)
    _assert_same_gradients(names["model"], whole)
    assert not [row for row in rows if row.graph_break or "replace_experts" in row.fix]
    fused = [row for row in rows if row.module.endswith("mlp.experts") and row.outcome == "fused"]
    return sorted((row.phase, row.reason.split()[-1]) for row in fused)


@pytest.mark.parametrize("generates", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_page_compiles_the_whole_model_to_one_graph(pair, tmp_path, generates):
    calls = [(phase, name) for phase in ("backward", "forward") for name in ("dispatch_matmul", "matmul_combine")]
    calls.insert(2, ("backward", "matmul_reduce_scatter"))  # of the router's gradient
    assert pair.run(_page, _saved(tmp_path, layers=1), generates) == [calls] * 2


def _compiled_layer(folder):
    model, whole = _load(folder, SHARED_BATCH | {"ep_implementation": "all_to_all"})
    replace_experts(model)
    _assert_generates_alike(model, whole, torch.randint(3, 64, (1, 5)))  # then one token for two ranks
    for layer in model.model.layers:
        layer.mlp.forward = compile_program(layer.mlp.forward, dynamic=True)
    with torch.compiler.config.patch(recompile_limit=1):
        _train(model, whole, [(7,), (10,), (5,)])


@pytest.mark.parametrize(
    "kind", [transformers.GptOssConfig, pytest.param(transformers.Qwen3MoeConfig, marks=pytest.mark.exhaustive)]
)
def test_layers_generate_and_share_one_graph_for_all_lengths(pair, tmp_path, kind):
    pair.run(_compiled_layer, _saved(tmp_path, kind))


def _advice(report):
    """For the report's all-to-alls, whether it points to the call."""
    return {"tpbackend.parallel.replace_experts(model)" in row.fix for row in report.rows if row.kind == "all_to_all"}


def _stock_layers(folder):
    layers = [layer.mlp for layer in _load(folder, SHARED_BATCH)[0].model.layers]
    layers[1].gate = layers[0].gate  # so that they route alike, and nothing compiles twice
    x = torch.randn(1, 6, 32, requires_grad=True)
    assert _advice(tpbackend.explain(layers[0], x)) == {True}
    for layer in layers:
        layer.compile(backend="tpbackend", options={"codegen": "eager"})
    for layer in layers * 3:
        layer(x)
    return {row.count for row in tpbackend.last_report().rows if "replace_experts" in row.fix}


def test_reports_count_transformers_own_layers_once_and_point_to_the_call(pair, tmp_path):
    assert list(map(max, pair.run(_stock_layers, _saved(tmp_path)))) == [2, 2]


def _titan_config(folder, biases=False, **degrees):
    """torchtitan's Qwen3-MoE, made small, and optionally with gpt-oss's experts."""
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.common.activation import ClampedSwiGLU
    from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear
    from torchtitan.models.qwen3 import flavors
    from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

    from tests.frameworks import torchtitan_on_cpu

    small, layers = {"n_layers": 1, "n_heads": 2, "n_kv_heads": 2}, flavors._build_qwen3_moe_layers
    small |= {"moe_hidden_dim": 16, "num_experts": 4, "top_k": 2}
    with mock.patch.object(flavors, "_build_qwen3_moe_layers", lambda **sizes: layers(**sizes | small)):
        parallelism = ParallelismConfig(**degrees)
        config = qwen3_moe_debug(torchtitan_on_cpu.TOKENS, parallelism=parallelism, attn_backend="flex")
    moe = config.model.layers[0].feed_forward
    moe.load_balance_coeff = 1e-3
    for name in ("w13", "w2") if biases else ():
        old = getattr(moe.routed_experts, name)
        new = GptOssGroupedLinear.Config(**{field.name: getattr(old, field.name) for field in fields(old)})
        new.param_init = {**old.param_init, "bias": torch.nn.init.zeros_}
        new.sharding_config.state_shardings["bias"] = old.sharding_config.state_shardings["weight"]
        setattr(moe.routed_experts, name, new)
        moe.routed_experts.activation_fn = ClampedSwiGLU.Config()
    config.model.local_compile_regions = []  # which take long to compile
    with mock.patch.object(torchtitan_on_cpu, "llama3_debugmodel", return_value=config):
        return torchtitan_on_cpu.debug_config(folder)


def _titan_trains(config, code):
    """Each step's loss and gradient norm, the last gradients, and the experts' load-balancing biases."""
    from tests.frameworks.torchtitan_on_cpu import cpu_as_device

    def build():
        """The same weights however they are sharded, and large enough for the experts to matter."""
        trainer, generator = type(config).build(config), torch.Generator().manual_seed(0)
        for weight in trainer.engine.model_parts[0].parameters():
            whole = torch.randn(weight.shape, generator=generator) * 0.1 + (weight.dim() == 1)
            with torch.no_grad():
                weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None))
        return trainer

    names = {"config": mock.Mock(build=build)}
    with _as_under_torchrun(), cpu_as_device() as logged:
        _run(code, names)
        names["trainer"].close()
    (model,) = names["trainer"].engine.model_parts
    assert logged[-1][0] < logged[0][0]
    state = {name: _whole(each.grad) for name, each in model.named_parameters()}
    return names["trainer"], torch.tensor(logged), state, model.layers["0"].feed_forward.expert_bias_E


def _titan(folder, biases, degrees):
    from torchtitan.distributed.activation_remat import FullActivationRematConfig

    from tests.frameworks.torchtitan_on_cpu import RandomTokens

    # Under FSDP alone each rank runs the whole model. It gets the batch that it has with tensor parallelism.
    start, tp = RandomTokens.__init__, degrees.get("tensor_parallel_degree", 1)
    with mock.patch.object(
        RandomTokens, "__init__", lambda self, config, dp_rank, **_: start(self, config, dp_rank // tp)
    ):
        whole, *expected = _titan_trains(_titan_config(folder, biases), Block(0, TRAIN))
    with pytest.raises(ValueError, match=r"routed_experts \(RoutedExperts\): it is not expert-parallel"):
        replace_experts(whole.engine.model_parts)
    config = _titan_config(folder, biases, **degrees)
    if biases:
        config.activation_remat = FullActivationRematConfig()
    trainer, *actual = _titan_trains(config, FOR_TORCHTITAN)
    torch.testing.assert_close(actual[0], expected[0], rtol=2e-3, atol=0)
    assert_equal(actual[1], expected[1], 2e-2)  # the experts multiply in bfloat16
    assert expected[2].any()
    assert_equal(actual[2], expected[2])

    block = trainer.engine.model_parts[0].layers["0"]
    layer = block.feed_forward.routed_experts
    block.unshard()

    def step(function):
        torch.manual_seed(0)
        x, scores = torch.randn(6, 256, requires_grad=True), torch.rand(6, 2, requires_grad=True)
        y = function(x, scores, choices := torch.randint(4, (6, 2)), choices.flatten().bincount(minlength=4))
        return y, *torch.autograd.grad(y.sum(), [x, scores, *layer.parameters()])

    with trainer.engine.parallelism_context.activate_spmd():
        assert_equal(step(compile_program(layer)), step(layer), 1e-2)
        with layer.w2.register_forward_hook(print), pytest.raises(ValueError, match="its w2 has hooks"):
            replace_experts(block)
        return _plain_calls(lambda: step(layer))


@needs_torchtitan
@pytest.mark.parametrize(
    ("biases", "degrees"),
    [
        pytest.param(False, {}, id="Qwen3"),
        pytest.param(True, {}, id="gpt-oss's experts, recomputed"),
        pytest.param(False, {"tensor_parallel_degree": 2}, id="tensor parallelism"),
    ],
)
def test_torchtitan_trains_fused_with_the_unsharded_losses(pair, tmp_path, biases, degrees):
    assert pair.run(_titan, tmp_path, biases, {"expert_parallel_degree": 2, **degrees}) == [0] * 2


def _titan_advice(folder):
    from tests.frameworks.torchtitan_on_cpu import cpu_as_device

    with _as_under_torchrun(), cpu_as_device():
        trainer = _titan_config(folder, expert_parallel_degree=2).build()
        (block := trainer.engine.model_parts[0].layers["0"]).unshard()
        x, choices = torch.randn(6, 256, requires_grad=True), torch.randint(4, (6, 2))
        inputs = x, torch.rand(6, 2), choices, choices.flatten().bincount(minlength=4)
        with trainer.engine.parallelism_context.activate_spmd():
            report = tpbackend.explain(block.feed_forward.routed_experts, *inputs)
        trainer.close()
    return _advice(report)


@needs_torchtitan
def test_explain_points_from_torchtitans_layer_to_the_call(pair, tmp_path):
    assert pair.run(_titan_advice, tmp_path) == [{True}] * 2


def _refusals(folder):
    model, whole = _load(folder, OWN_BATCHES)
    first, second = (layer.mlp.experts for layer in model.model.layers)
    stock = first.forward
    with pytest.raises(ValueError, match="no expert-parallel layer"):
        replace_experts(whole)
    for change, cause in [
        (mock.patch.object(second, "has_post_expert_norm", True), "it normalises"),
        (mock.patch.object(second, "forward", lambda *given: stock(*given)), "its forward is not"),
        (mock.patch.dict(second._parameters, down_proj=second.down_proj.double()), "its down_proj is torch.float64"),
    ]:
        with change, pytest.raises(ValueError, match=rf"model.layers.1.mlp.experts \(\w+Experts\): {cause}"):
            replace_experts(model)
    for arguments, text in [
        ({"capacity": 1.5}, "capacity must be an integer"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"options": {"kernel": "aten"}}, "did you mean 'kernels'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            replace_experts(model, **arguments)
    too_many_ranks = mock.patch("tpbackend.runtime.obstacles.MAX_RANKS", mock.Mock(value=1))
    with too_many_ranks, pytest.raises(ValueError, match="pass max_tokens"):
        replace_experts(model)
    assert first.forward is stock
    with pytest.raises(ValueError, match="it runs AllReduceEP"):
        replace_experts(_load(folder, SHARED_BATCH | {"ep_implementation": "all_reduce"})[0])

    def call(tokens):
        first.forward(torch.ones(tokens, 32), torch.zeros(tokens, 2).long(), torch.ones(tokens, 2))

    first.unshard()
    replace_experts(model, max_tokens=4, capacity=8)
    with pytest.raises(ValueError, match="got 5 tokens, and replace_experts had max_tokens=4"):
        call(5)
    with pytest.raises(RuntimeError, match="more rows than the capacity of 8"):
        call(3)
    replace_experts(model)
    call(5), call(5)
    with pytest.raises(PeerError) as caught:
        call(5 + dist.get_rank())
    assert "max_tokens" in caught.value.__notes__[0]


def test_what_cannot_be_served_is_named_and_nothing_changes(pair, tmp_path):
    pair.run(_refusals, _saved(tmp_path), timeout=100)
    pair.close()  # its group has broken off
