"""Tensor and sequence parallelism for a Hugging Face Llama: `shard(model, mesh, backend="tpbackend")`."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)


def shard_layer(
    layer: torch.nn.Module,
    mesh: DeviceMesh,
    src_data_rank: int | None = 0,
    *,
    sequence_parallel: bool = True,
    dtensors: bool = False,
) -> None:
    """Split a decoder layer's weights. It then takes and returns this rank's part of the sequence, or all of it.

    With `dtensors` those are DTensors, which know the sequence's length even if the ranks do not divide it.
    """
    between = Shard(1) if sequence_parallel else Replicate()
    plan: dict[str, ParallelStyle] = {
        "self_attn.[qkv]_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(output_layouts=between, use_local_output=not dtensors),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(output_layouts=between, use_local_output=not dtensors),
    }
    if sequence_parallel:
        plan |= {
            "input_layernorm": SequenceParallel(),
            "self_attn": PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": between},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            ),
            "post_attention_layernorm": SequenceParallel(),
            "mlp": PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
        }
    parallelize_module(layer, mesh, plan, src_data_rank=src_data_rank)


def shard(model: Any, mesh: DeviceMesh, **compile_arguments: Any) -> Any:
    """Shard and compile each layer. The embedding and the head stay whole on every rank."""

    def split(layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return DTensor.from_local(inputs[0], mesh, [Replicate()]).redistribute(mesh, [Shard(1)]).to_local()

    def join(norm: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return DTensor.from_local(inputs[0], mesh, [Shard(1)]).full_tensor()

    layers = model.model.layers
    for layer in layers:
        shard_layer(layer, mesh)
        layer.forward = torch.compile(layer.forward, fullgraph=True, **compile_arguments)
    layers[0].register_forward_pre_hook(split)
    model.model.norm.register_forward_pre_hook(join)
    return model
