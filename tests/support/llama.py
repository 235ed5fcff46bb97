"""Llama layers and models under the example's plan, and their comparison with eager."""

import copy
import functools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from demo_setup import MODEL, TEXT
from llama_plan import shard_layer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, LlamaModel

from tests.support.ranks import device

# A folder written by `python -m tests.support.llama FOLDER`, for a machine that cannot download the model.
EXCERPT = os.environ.get("SMOLLM2_EXCERPT")

SMOLLM2_ARCHITECTURE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


@functools.cache
def _mesh(world):
    return init_device_mesh(device().type, (world.size(),))


def mesh():
    """One for each world. On torch 2.16, a second, equal mesh can break aot_autograd under any backend."""
    return _mesh(dist.group.WORLD)


def block(dtype=torch.float32, *, bias=False, sequence_parallel=True, dtensors=False, attention="sdpa"):
    """A sharded decoder layer, and a function from a batch size and a length to its inputs.

    The length is a shard's or, with `dtensors`, the whole sequence's.
    """
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 240, "num_attention_heads": 12, "num_key_value_heads": 12}
    settings = {"attention_bias": bias, "mlp_bias": bias, "attn_implementation": attention}
    model = LlamaModel(LlamaConfig(num_hidden_layers=1, vocab_size=8, initializer_range=0.1, **sizes, **settings))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    model.to(device(), dtype)
    shard_layer(model.layers[0], mesh(), sequence_parallel=sequence_parallel, dtensors=dtensors)
    sharded = sequence_parallel and not dtensors

    def inputs(batch, length):
        torch.manual_seed(dist.get_rank() if sharded else 0)
        x = torch.randn(batch, length, 96).to(device(), dtype)
        positions = torch.arange(length * (dist.get_world_size() if sharded else 1), device=device())[None]
        embeddings, gradient = model.rotary_emb(x, positions), torch.randn(x.shape).to(x)
        if dtensors:
            x, gradient = (distribute_tensor(each, mesh(), [Shard(1)], src_data_rank=None) for each in (x, gradient))
        return x.requires_grad_(), embeddings, gradient

    return model.layers[0], inputs


def step(layer, x, position_embeddings, gradient):
    """The output and every gradient, as this rank holds them."""
    out = layer(x, position_embeddings=position_embeddings)
    return local([out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], gradient)])


def local(tensors):
    return [part.to_local() if isinstance(part, DTensor) else part for part in tensors]


def smollm2():
    """The pretrained model, and 72 tokens of text."""
    if EXCERPT:
        return AutoModelForCausalLM.from_pretrained(EXCERPT, dtype=torch.float32), torch.load(
            Path(EXCERPT, "tokens.pt")
        )
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :72]
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), tokens


def random_smollm2():
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SMOLLM2_ARCHITECTURE)), torch.randint(49152, (1, 384))


def write_excerpt(folder):
    """The first four pretrained layers, with the embeddings of just the text's tokens: 28 MB."""
    model, tokens = smollm2()
    used, renumbered = tokens.unique(return_inverse=True)
    config = copy.deepcopy(model.config)
    config.update({"num_hidden_layers": 4, "vocab_size": len(used)})
    excerpt = LlamaForCausalLM(config)
    weights = model.state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = weights[name][used]
    excerpt.load_state_dict({name: weights[name] for name in excerpt.state_dict()})
    excerpt.to(torch.bfloat16).save_pretrained(folder)
    torch.save(renumbered, Path(folder, "tokens.pt"))


if __name__ == "__main__":
    write_excerpt(sys.argv[1])
