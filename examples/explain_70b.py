"""See what would fuse in Llama 3 70B on 8 GPUs. It needs no GPU, no weights and no network.

    python examples/explain_70b.py [report.html]

The fake process group stands in for seven of the ranks, and fake tensors have shapes but no memory.
"""

import argparse

import torch
import torch.distributed as dist
from llama_plan import shard
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, LlamaConfig

import tpbackend

RANKS, BATCH, TOKENS = 8, 2, 4096
LLAMA_3_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Show what tpbackend would fuse in Llama 3 70B on 8 GPUs.")
    parser.add_argument("page", nargs="?", help="also save the report here, as .html or .json")
    page = parser.parse_args().page

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_3_70B), dtype=torch.bfloat16)
        # Under the default, "auto", the report would add estimates for the CPU that these tensors claim to be on.
        shard(model, mesh, backend="tpbackend", options={"fuse": "always"})
        tokens = torch.zeros(BATCH, TOKENS, dtype=torch.long)

    report = tpbackend.explain(model, input_ids=tokens, labels=tokens, use_cache=False)
    print(report)
    if page:
        report.save(page)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
