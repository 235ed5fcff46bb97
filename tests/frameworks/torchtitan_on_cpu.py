"""torchtitan's Llama debug model, and what its trainers need to run with no GPU, tokenizer or data set."""

import contextlib
import os
import time
from collections import defaultdict
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.experiments.graph_trainer.configs import to_graph_trainer_config
from torchtitan.experiments.graph_trainer.llama3.model import GraphTrainerLlama3Model
from torchtitan.models.common.attention import InnerAttention
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

STEPS, TOKENS = 3, 16


class Attention(InnerAttention):
    """torchtitan's own have no backward on CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, **_):  # its sharding goes by these names
        heads = [x.transpose(0, 1) for x in (q_THK, k_THK, v_THV)]
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1)


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    encode = decode = get_vocab_size = None

    def __init__(self, config, **_):
        super().__init__()


class RandomTokens(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    state_dict = load_state_dict = None

    def __init__(self, config, dp_rank, **_):
        self.tokens = torch.randint(2048, (TOKENS + 1,), generator=torch.Generator().manual_seed(dp_rank))

    def __iter__(self):
        while True:  # the same batch, so that the loss falls
            yield TokenizedTrainingMicrobatch(
                input=self.tokens[:-1].clone(),
                labels=self.tokens[1:].clone(),
                positions=torch.arange(TOKENS),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )


def debug_config(folder, graph_trainer=False):
    """Tensor parallelism over two ranks, and FSDP over the rest."""
    config = llama3_debugmodel(TOKENS, parallelism=ParallelismConfig(tensor_parallel_degree=2), attn_backend="flex")
    del config.model.layers[1:]
    attention = config.model.layers[0].attention
    attention.inner_attention = Attention.Config(sharding_config=attention.inner_attention.sharding_config)
    config.tokenizer, config.dataloader, config.dump_folder = NoTokenizer.Config(), RandomTokens.Config(), str(folder)
    config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = STEPS, TOKENS
    config.training.mixed_precision_param, config.training.disable_cuda_graphs = "float32", True
    config.debug.seed, config.loss.num_chunks = 0, 2
    return to_graph_trainer_config(config, GraphTrainerLlama3Model.Config) if graph_trainer else config


@contextlib.contextmanager
def cpu_as_device():
    """Yields a list that gets each step's loss and gradient norm."""
    module, logged, mm = mock.MagicMock(), [], torch.mm
    module.device_count.return_value, module.get_device_name.return_value = 1, "CPU"
    module.get_device_properties.return_value.total_memory = 1 << 30
    module.memory_stats.return_value = defaultdict(int)
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_for_gloo(model, factor):
        set_factor(model, factor)
        model.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums

    patches = [
        mock.patch.object(FSDPModule, "set_gradient_divide_factor", set_factor_for_gloo),
        mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank())),
        mock.patch("torchtitan.distributed.parallelism_context.device_type", "cpu"),
        mock.patch("torchtitan.components.optim.optim.device_module", module),
        mock.patch("torchtitan.distributed.utils.set_pg_timeouts"),
        mock.patch("torchtitan.trainer.time", wraps=time, sleep=mock.Mock()),  # rank 0 sleeps for 2 s at the end
        mock.patch.object(
            MetricsProcessor, "log", lambda _, step, loss, most, norm, **rest: logged.append((loss, norm))
        ),
        # The async layers ask for float32, which the operands are, and CPUs have no kernel that takes the argument.
        mock.patch("torch.mm", lambda a, b, out_dtype=None, **rest: mm(a, b, **rest)),
    ]
    for name in ("tools.utils", "observability.metrics", "distributed.utils"):
        patches.append(mock.patch.multiple(f"torchtitan.{name}", device_type="cpu", device_module=module))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield logged
