"""transformers' replaced expert layers on GPUs, under Inductor."""

import pytest
import torch
import transformers

from tests.frameworks.test_experts import SHARED_BATCH, _load, _saved, _train
from tests.support.programs import compile_program
from tpbackend.parallel import replace_experts


def _trains(folder):
    model, whole = _load(folder, SHARED_BATCH)
    replace_experts(model)
    _train(model, whole, [(24,), (33,)])
    for layer in model.model.layers:
        layer.mlp.forward = compile_program(layer.mlp.forward, dynamic=True, codegen="inductor")
    with torch.compiler.config.patch(recompile_limit=1):
        _train(model, whole, [(25,), (40,)])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [transformers.Qwen3MoeConfig, transformers.GptOssConfig])
def test_layers_train_with_the_unsharded_losses(ranks, tmp_path, kind):
    ranks(2, "cuda").run(_trains, _saved(tmp_path, kind))
