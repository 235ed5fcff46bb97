"""Models that transformers shards itself give the unsharded model's losses, gradients and tokens."""

import os
import re
import subprocess
import sys
from collections import Counter
from unittest import mock

import hf_llama
import hf_plans
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import tpbackend
from tests.support.pages import DOCS, blocks
from tests.support.programs import assert_equal, compile_program
from tests.support.ranks import device

BERT, FLAN_T5 = "google-bert/bert-base-uncased", "google/flan-t5-small"
PROMPTS = ["The capital of France is a big city", "The river in Spain has a long name"]

cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="transformers puts every rank on a GPU if there is one")


def _excerpt(kind, name, folder, **layers):
    """Write a pretrained model's first layers to a folder. Returns its tokenizer."""
    try:
        model, tokenizer = (
            kind.from_pretrained(name, dtype=torch.float32, **layers),
            AutoTokenizer.from_pretrained(name),
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _load(kind, folder, plan):
    """The sharded model and the whole one."""
    sharding = DistributedConfig(tp_plan=plan, tp_size=dist.get_world_size())
    with mock.patch.dict(os.environ, LOCAL_RANK=str(device().index or 0)):
        sharded = kind.from_pretrained(folder, distributed_config=sharding)
    tpbackend.decisions(clear=True)
    return sharded, kind.from_pretrained(folder).to(device())


def _outcomes():
    """How many collectives fused in each phase, and how many did not."""
    made = tpbackend.decisions(clear=True)
    return dict(Counter(each.phase if each.outcome == "fused" else "unfused" for each in made))


def _assert_trains_alike(model, whole, tokens, **arguments):
    results = []
    for each in (model, whole):
        out = each(input_ids=tokens, labels=tokens, **arguments)
        out.loss.backward()
        # Softmax ignores a bias on the keys, so that one's gradient is only rounding error.
        gradients = [parameter.grad for name, parameter in each.named_parameters() if not name.endswith("key.bias")]
        results.append([out.loss, out.logits, *(g.full_tensor() if isinstance(g, DTensor) else g for g in gradients)])
    assert_equal(*results, 1e-4)


def _assert_generates_alike(model, whole, tokens, **arguments):
    common = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = model.generate(tokens, **common, **arguments), whole.generate(tokens, **common)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_equal(actual.logits, expected.logits)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("smollm2"))
    return folder, _excerpt(AutoModelForCausalLM, hf_llama.MODEL, folder, num_hidden_layers=1)


@pytest.mark.slow
@cpu_only
def test_example_trains_and_generates_under_torchrun(smollm2):
    folder, tokenizer = smollm2
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3", hf_llama.__file__]
    environment = {"OMP_NUM_THREADS": "1", "TPBACKEND_CODEGEN": "eager", **os.environ, "TPBACKEND_STRICT": "1"}
    run = subprocess.run([*command, folder], env=environment, capture_output=True, text=True, timeout=480)
    assert run.returncode == 0, run.stderr
    actual = run.stdout.splitlines()
    expected = hf_llama.train_and_generate(AutoModelForCausalLM.from_pretrained(folder), tokenizer)

    def losses(lines):
        return [float(loss) for loss in re.findall(r"loss (\S+)", "\n".join(lines))]

    assert losses(actual) == pytest.approx(losses(expected), rel=1e-4)
    assert losses(actual)[2] < losses(actual)[0]
    assert expected[-1] in actual
    # Only the embedding's all-reduce stays. The prompt and the later tokens have a graph each.
    assert dict(line.split(": ") for line in actual[actual.index(expected[-1]) + 1 :]) == {
        "forward all_reduce in place": "1",
        "forward all_reduce fused": "2",
        "forward all_gather fused": "1",
        "backward all_reduce fused": "6",
        "inference all_reduce in place": "2",
        "inference all_reduce fused": "4",
        "inference all_gather fused": "2",
    }


def _tiny(config, folder, **sizes):
    torch.manual_seed(0)
    sizes |= {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    AutoModelForCausalLM.from_config(config(initializer_range=0.1, **sizes, **heads)).save_pretrained(folder)
    return str(folder)


def _run_page(number, folder, prompts):
    """Run a block of the page, then generate from more prompts. Returns the report's rows, and the outcomes."""
    torch.compiler.reset()
    tpbackend.decisions(clear=True)
    torch.manual_seed(0)
    whole, tokens = AutoModelForCausalLM.from_pretrained(folder), torch.randint(3, 64, (2, 6))
    names = {"name": folder, "tokens": tokens, "torch": torch}
    names |= {"AutoModelForCausalLM": AutoModelForCausalLM, "DistributedConfig": DistributedConfig}
    block = blocks("hugging-face.md")[number]
    environment = {"LOCAL_RANK": "0", "WORLD_SIZE": "2", "TPBACKEND_CODEGEN": "eager"}
    # The page raises the limit, which must not outlast the test.
    limits = {"recompile_limit": torch.compiler.config.recompile_limit, "fail_on_recompile_limit_hit": True}
    with mock.patch.dict(os.environ, environment), torch.compiler.config.patch(limits):
        exec(compile("\n" * block.line + block.text, DOCS / "hugging-face.md", "exec"), names)
        for shape in prompts:
            _assert_generates_alike(names["model"], whole, torch.randint(3, 64, shape))
    loss = whole(input_ids=tokens, labels=tokens).loss
    loss.backward()
    gradients = [weight.grad for weight in names["model"].parameters()]
    actual = [names["loss"], *(each.full_tensor() if isinstance(each, DTensor) else each for each in gradients)]
    assert_equal(actual, [loss, *(weight.grad for weight in whole.parameters())], 1e-4)
    assert names["generated"].tolist() == whole.generate(tokens, max_new_tokens=20).tolist()
    return tpbackend.last_report().rows, _outcomes()


@pytest.mark.slow
@pytest.mark.frameworks
@cpu_only
def test_page_trains_gemma_3_and_generates_past_dynamos_default_limit(ranks, tmp_path):
    folder = _tiny(transformers.Gemma3TextConfig, tmp_path, sliding_window=8, layer_types=["sliding_attention"])
    for _, outcomes in ranks(2).run(_run_page, 0, folder, [(1, 11), (3, 4)]):
        graphs = outcomes["unfused"]  # each keeps the embedding's all-reduce
        assert graphs > 8
        assert outcomes == {"forward": 3, "backward": 6, "inference": 3 * (graphs - 1), "unfused": graphs}


@pytest.mark.slow
@pytest.mark.frameworks
@cpu_only
def test_page_trains_experts_and_generates_and_the_report_points_to_their_replacement(ranks, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    folder = _tiny(transformers.Qwen3MoeConfig, tmp_path, **experts)
    for rows, _ in ranks(2).run(_run_page, 1, folder, []):
        fused = {(row.phase, name) for row in rows for name in row.fused_with}
        assert fused >= {("forward", "o_proj"), ("backward", "q_proj"), ("inference", "o_proj"), ("forward", "lm_head")}
        exchanges = [row for row in rows if row.kind == "all_to_all"]
        assert {row.phase for row in exchanges} == {"forward", "backward"}
        assert all("tpbackend.parallel.replace_experts(model)" in row.fix for row in exchanges)
        assert not any("remove the graph break at expert_parallel" in row.fix for row in rows)


def _compile_config(folder, tokens, codegen="inductor"):
    model, whole = _load(AutoModelForCausalLM, folder, "auto")
    config = transformers.CompileConfig(backend="tpbackend", fullgraph=True)
    config._compile_all_devices = True  # otherwise generate compiles only on a GPU
    static = {"cache_implementation": "static", "compile_config": config}
    with mock.patch.dict(os.environ, TPBACKEND_CODEGEN=codegen):
        for _ in range(2):
            _assert_generates_alike(model, whole, tokens.to(device()), **static)
    return _outcomes()


@pytest.mark.slow
@cpu_only
@pytest.mark.parametrize("codegen", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_generate_with_a_compile_config(ranks, smollm2, codegen):
    folder, tokenizer = smollm2
    tokens = tokenizer(PROMPTS, return_tensors="pt").input_ids
    assert ranks(3).run(_compile_config, folder, tokens, codegen) == [{"inference": 3, "unfused": 1}] * 3


def _compiled_forward(folder, tokens):
    (model, whole), tokens = _load(AutoModelForCausalLM, folder, "auto"), tokens.to(device())
    model.forward = compile_program(model.forward, dynamic=None, codegen="inductor", strict=True)
    _assert_trains_alike(model, whole, tokens, use_cache=False)
    trained = _outcomes()
    _assert_generates_alike(model, whole, tokens)
    return trained, _outcomes()["inference"] > 0


@pytest.mark.gpu
def test_llama_trains_and_generates_on_the_gpu(ranks, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 512}
    config = transformers.LlamaConfig(num_hidden_layers=2, initializer_range=0.1, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    arguments = str(tmp_path), torch.randint(3, 512, (2, 9))
    assert ranks(2, "cuda").run(_compile_config, *arguments) == [{"inference": 5, "unfused": 1}] * 2
    trained = {"forward": 5, "backward": 11, "unfused": 1}
    assert ranks(2, "cuda").run(_compiled_forward, *arguments) == [(trained, True)] * 2


def _bert(folder, tokens):
    model, whole = _load(AutoModelForMaskedLM, folder, hf_plans.BERT)
    model.forward = compile_program(model.forward, strict=True)
    _assert_trains_alike(model, whole, tokens)
    with torch.no_grad():
        assert_equal(model(tokens).logits, whole(tokens).logits)
    return _outcomes()


@pytest.mark.slow
@cpu_only
def test_bert_with_its_biases(ranks, tmp_path):
    tokenizer = _excerpt(AutoModelForMaskedLM, BERT, tmp_path, num_hidden_layers=1)
    tokens = tokenizer(PROMPTS, return_tensors="pt").input_ids
    assert ranks(2).run(_bert, str(tmp_path), tokens) == [{"forward": 2, "backward": 4, "inference": 2}] * 2


def _flan_t5(folder, tokens):
    model, whole = _load(AutoModelForSeq2SeqLM, folder, hf_plans.FLAN_T5)
    hf_plans.split_t5_position_bias(model)
    model.forward = compile_program(model.forward, dynamic=None, strict=True)
    _assert_trains_alike(model, whole, tokens, use_cache=False)
    trained = _outcomes()
    torch.compiler.reset()
    _assert_generates_alike(model, whole, tokens)
    return trained, _outcomes()


@pytest.mark.slow
@cpu_only
def test_flan_t5_trains_and_generates_with_a_growing_cache(ranks, tmp_path):
    tokenizer = _excerpt(AutoModelForSeq2SeqLM, FLAN_T5, tmp_path, num_layers=1, num_decoder_layers=1)
    tokens = tokenizer(PROMPTS, return_tensors="pt", padding=True).input_ids
    # Only the embeddings' all-reduces stay. The decoder compiles for a cache of no, one and many tokens.
    expected = {"forward": 6, "backward": 14, "unfused": 2}, {"inference": 3 * 4, "unfused": 3}
    assert ranks(2).run(_flan_t5, str(tmp_path), tokens) == [expected] * 2
