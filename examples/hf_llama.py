"""Train a model under Hugging Face's own tensor-parallel plan, then generate with a KV cache.

    torchrun --nproc-per-node 3 examples/hf_llama.py [NAME_OR_FOLDER]

The compiled `forward` serves both.
"""

import argparse
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import tpbackend  # only for the report: the backend needs no import

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Each device multiplies its own slice of the weights, and then they add up what they have computed."


def train_and_generate(model: Any, tokenizer: Any) -> list[str]:
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(model.device)
    optimizer, lines = torch.optim.SGD(model.parameters(), lr=0.002, foreach=False), []
    for step in range(3):
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        lines.append(f"step {step}: loss {loss.item():.5f}")
    generated = model.generate(tokens[:, :4], max_new_tokens=12, do_sample=False, cache_implementation="static")
    return [*lines, f"generated: {tokenizer.decode(generated[0])!r}"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train and generate with tpbackend, under torchrun.")
    parser.add_argument("model", nargs="?", default=MODEL, help="a Hugging Face name, or a folder")
    name = parser.parse_args().model

    sharding = DistributedConfig(tp_plan="auto")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, distributed_config=sharding)
    torch.compiler.config.recompile_limit = 64  # generate needs several graphs for each shape of prompt
    model.forward = torch.compile(model.forward, backend="tpbackend")
    model.generation_config.disable_compile = True  # on a GPU, generate would compile forward a second time
    lines = train_and_generate(model, AutoTokenizer.from_pretrained(name))

    outcomes = Counter(f"{made.phase} {made.kind} {made.outcome}" for made in tpbackend.decisions())
    if dist.get_rank() == 0:
        print(*lines, *(f"{outcome}: {count}" for outcome, count in outcomes.items()), sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
