"""gpt-oss under transformers' expert parallelism, whose experts an all-reduce combines in inference."""

import os
from unittest import mock

import pytest
import torch
import transformers
from transformers.distributed import DistributedConfig

from tests.frameworks.test_hugging_face import cpu_only
from tests.support.programs import assert_equal, compile_program, observed

pytestmark = [pytest.mark.slow, cpu_only]


def _decode(folder):
    sharding = DistributedConfig(tp_plan="auto", tp_size=2, ep_size=2)
    with mock.patch.dict(os.environ, LOCAL_RANK="0"):
        model = transformers.GptOssForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, distributed_config=sharding
        )
    tokens, how = torch.arange(3, 13).view(2, 5), {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(tokens, max_new_tokens=2, **how).logits
    model.forward = compile_program(model.forward, kernels="triton", fuse="auto", strict=True)
    with observed() as compiled:
        assert_equal(model.generate(tokens, max_new_tokens=2, **how).logits, expected, 1.5e-2)
    return [compiled.operators.count(name) for name in ("_grouped_mm", "matmul_all_reduce_norm")], compiled.tally


def test_generate_fuses_the_experts_all_reduce_with_the_norm_after_it(ranks, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "head_dim": 8, "num_hidden_layers": 1}
    counts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.GptOssConfig(**sizes, **counts, initializer_range=0.2)
    transformers.GptOssForCausalLM(config).save_pretrained(tmp_path)
    # For the prompt and for the next token. The logits' gather fuses too, and the embedding's all-reduce has no matmul.
    assert ranks(2).run(_decode, str(tmp_path)) == [([4, 2], (4, 6))] * 2
