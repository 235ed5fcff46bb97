"""Plans for two models that transformers ships without one: `DistributedConfig(tp_plan=BERT)`."""

from typing import Any

from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers.models.t5.modeling_t5 import T5Attention

# For BertForMaskedLM. The head's decoder shares its weight with the embedding, so both stay whole.
BERT = {
    "bert.encoder.layer.*.attention.self.query": "colwise",
    "bert.encoder.layer.*.attention.self.key": "colwise",
    "bert.encoder.layer.*.attention.self.value": "colwise",
    "bert.encoder.layer.*.attention.output.dense": "rowwise",
    "bert.encoder.layer.*.intermediate.dense": "colwise",
    "bert.encoder.layer.*.output.dense": "rowwise",
}

_ATTENTION = {"q": "colwise", "k": "colwise", "v": "colwise", "o": "rowwise"}
_FEED_FORWARD = {"wi_0": "colwise", "wi_1": "colwise", "wo": "rowwise"}
FLAN_T5 = {
    **dict.fromkeys(["shared", "encoder.embed_tokens", "decoder.embed_tokens"], "embedding_rowwise"),
    "lm_head": "colwise_gather_output",
    **{
        f"{stack}.block.*.layer.*.{module}.{name}": style
        for stack, module, styles in [
            ("encoder", "SelfAttention", _ATTENTION),
            ("encoder", "DenseReluDense", _FEED_FORWARD),
            ("decoder", "SelfAttention", _ATTENTION),
            ("decoder", "EncDecAttention", _ATTENTION),
            ("decoder", "DenseReluDense", _FEED_FORWARD),
        ]
        for name, style in styles.items()
    },
}


def split_t5_position_bias(model: Any) -> None:
    """Call this after loading with `FLAN_T5`. T5 has a bias for each head, and each rank needs those of its own."""
    for attention in model.modules():
        if isinstance(attention, T5Attention):
            mesh = attention.q.weight.device_mesh
            attention.n_heads //= mesh.size()
            if attention.has_relative_attention_bias:
                parallelize_module(attention.relative_attention_bias, mesh, ColwiseParallel(), src_data_rank=None)
