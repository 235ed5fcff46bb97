"""Phi-3, Gemma and peft's adapters, as transformers shards them, with tiny random weights."""

import pytest
import torch
import transformers

from tests.frameworks.test_hugging_face import _assert_trains_alike, _load, cpu_only
from tests.support.programs import assert_equal, compile_program, observed

pytestmark = [pytest.mark.slow, cpu_only]

TOKENS = torch.arange(3, 13).view(2, 5)


def _saved(family, folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "head_dim": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, pad_token_id=0, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # Gemma's norms start at zero
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return str(folder)


def _phi3(folder):
    model, whole = _load(transformers.AutoModelForCausalLM, folder, "auto")
    model.forward = compile_program(model.forward, strict=True)
    with observed() as compiled:
        _assert_trains_alike(model, whole, TOKENS, use_cache=False)
    return compiled.tally


def test_phi3_fuses_all_but_its_embedding(ranks, tmp_path):
    assert ranks(2).run(_phi3, _saved("Phi3", tmp_path)) == [(10, 11)] * 2


def _gemma(folder):
    model, whole = _load(transformers.AutoModelForCausalLM, folder, "auto")
    model.forward = compile_program(model.forward, kernels="triton", fuse="auto")
    with observed() as compiled, torch.no_grad():
        assert_equal(*(each(TOKENS, use_cache=False).logits for each in (model, whole)), 1e-4)
    return compiled.operators.count("matmul_all_reduce_norm")


@pytest.mark.parametrize("family", ["Gemma", "Gemma2"])
def test_gemmas_norms_join_its_all_reduces(ranks, tmp_path, family):
    assert ranks(2).run(_gemma, _saved(family, tmp_path)) == [2] * 2


def _adapted(folder):
    import peft

    model, _ = _load(transformers.AutoModelForCausalLM, folder, "auto")
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    leaves = [torch.randn(2, 5, 32, requires_grad=True), *(each for each in model.parameters() if each.requires_grad)]

    def loss(embedded):
        return model(inputs_embeds=embedded, labels=TOKENS, use_cache=False).loss

    results = []
    with observed() as compiled:
        for function in (compile_program(loss, strict=True), loss):
            gradients = torch.autograd.grad(total := function(leaves[0]), leaves)
            results.append([total, *(getattr(each, "to_local", each.clone)() for each in gradients)])
    assert_equal(*results, 1e-4)
    return compiled.tally, [name for name in compiled.graphs[1] if "all_reduce" in name]


@pytest.mark.frameworks
def test_pefts_adapters_of_one_input_travel_together(ranks, tmp_path):
    pytest.importorskip("peft")
    backward = ["matmul_all_reduce", "matmul_all_reduce_bundle", "matmul_all_reduce_bundle"]
    assert ranks(2).run(_adapted, _saved("Llama", tmp_path)) == [((16, 16), backward)] * 2
