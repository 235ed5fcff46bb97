"""torchtitan's trainers take a few steps under the code of docs/torchtitan.md, and under none of ours."""

import importlib.util
import os
import warnings
from collections import Counter
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from packaging.version import Version
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import tpbackend
from tests.support import llama
from tests.support.fused_calls import fused_calls
from tests.support.pages import blocks
from tests.support.programs import assert_equal, observed
from tests.support.ranks import Ranks
from tpbackend import async_tp
from tpbackend.compat.inductor import replayed_counter

INSTALLED = importlib.util.find_spec("torchtitan") and Version(version("torchtitan")) >= Version("0.4")
pytestmark = [pytest.mark.frameworks, pytest.mark.skipif(not INSTALLED, reason="run it with `make test-frameworks`")]

FOR_TRAINER, FOR_GRAPH_TRAINER = (block.text for block in blocks("torchtitan.md"))
TRAIN = "trainer = config.build()\ntrainer.train()"


def _train(code, folder, graph_trainer=False):
    """Each step's loss and gradient norm, and the last step's gradients."""
    from tests.frameworks.torchtitan_on_cpu import STEPS, cpu_as_device, debug_config

    _clear_sharding_prop_cache()  # or DTensor hands FSDP the equal mesh of an earlier trainer
    names = {"config": debug_config(folder, graph_trainer)}
    with cpu_as_device() as logged, mock.patch.dict(os.environ, TPBACKEND_FUSE="always"):
        exec(code, names)
        names["trainer"].close()
    (model,) = names["trainer"].engine.model_parts
    assert len(logged) == STEPS
    assert logged[-1][0] < logged[0][0]
    gradients = {name: each.grad for name, each in model.named_parameters()}
    # Compiled code that takes a vocabulary-parallel embedding's result as it comes can lose this one.
    assert gradients["tok_embeddings.weight"].full_tensor().any()
    return torch.tensor(logged), llama.local(gradients.values())


def _compare(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-5, atol=0)
    assert_equal(actual[1], expected[1], 1e-3)  # Adam's first steps magnify the rounding of small gradients


def _trainer(folder):
    expected = _train(TRAIN, folder)
    with fused_calls() as calls, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*tpbackend")
        _compare(_train(FOR_TRAINER + TRAIN, folder), expected)
    async_tp._active[0].remove()  # the page keeps no handle
    return Counter(calls)


def _trainer_under_inductors_settings(folder):
    replayed_counter().clear()
    settings = torch._inductor.config.patch(tpbackend.inductor_configs({"strict": True}))
    with observed() as seen, warnings.catch_warnings(record=True, action="always") as caught, settings:
        _train(TRAIN, folder)
    return seen.tally[0], any("has seen no collective" in str(each.message) for each in caught)


def _graph_trainer(folder):
    with torch._inductor.config.patch(reorder_for_peak_memory=True):  # which it switches off for good
        expected = _train(TRAIN, folder, graph_trainer=True)
        with observed() as seen, fused_calls() as calls:
            _compare(_train(FOR_GRAPH_TRAINER, folder, graph_trainer=True), expected)
    return seen.outcomes.count("fused"), len(calls)


@pytest.fixture(scope="module")
def pair():
    """Ranks of its own, since torchtitan changes a process's settings."""
    with Ranks(2) as ranks:
        yield ranks


IN_THREE_STEPS = {"all_gather_matmul": 6 * 3, "matmul_reduce_scatter": 4 * 3}
IN_THE_GRAPH = (12, 12 * 3)  # collectives that are fused, and their calls


def test_trainer_runs_its_async_layers_on_our_operators(pair, tmp_path):
    assert pair.run(_trainer, tmp_path) == [IN_THREE_STEPS] * 2


def test_strict_says_that_inductors_settings_do_nothing_for_the_trainer(pair, tmp_path):
    assert pair.run(_trainer_under_inductors_settings, tmp_path) == [(0, True)] * 2


def test_graph_trainer_takes_the_passes_through_inductors_settings(pair, tmp_path):
    assert pair.run(_graph_trainer, tmp_path) == [IN_THE_GRAPH] * 2


def test_trainer_beside_fsdp(tmp_path):
    with Ranks(4) as ranks:
        assert ranks.run(_trainer, tmp_path) == [IN_THREE_STEPS] * 4


@pytest.mark.exhaustive
def test_graph_trainer_beside_fsdp(tmp_path):
    with Ranks(4) as ranks:
        assert ranks.run(_graph_trainer, tmp_path, timeout=900) == [IN_THE_GRAPH] * 4
