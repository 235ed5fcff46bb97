"""`strict` says so when it has seen no collective beside a matmul."""

import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

import tpbackend
from tests.support.programs import compile_program, gather, randn, reduce
from tpbackend.compat.inductor import replayed_counter

NONE_SEEN = "strict=True, but tpbackend has seen no collective"


@pytest.fixture(autouse=True)
def _nothing_seen_yet(fake_group):
    with mock.patch.dict(replayed_counter(), clear=True):
        yield


def _train(**options):
    """Like a vocabulary-parallel loss, it has a collective that no matmul is beside."""
    torch.compiler.reset()
    compile_program(lambda x: x.sum() * reduce((x @ x).detach().exp(), "max").sum(), **options)(
        randn(4, 4).requires_grad_()
    ).backward()


def test_it_warns_once_a_forward_pass_has_ended_without_one():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", NONE_SEEN)
        _train()
    with pytest.warns(UserWarning, match=NONE_SEEN):
        _train(strict=True)


def test_a_graph_without_one_is_fine_beside_a_graph_from_the_cache_that_has_one():
    for _ in range(2):
        replayed_counter().clear()
        torch.compiler.reset()
        torch.compile(lambda x: gather(x) @ x, options=tpbackend.inductor_configs({"strict": True}))(randn(4, 4))
    assert replayed_counter()["fxgraph_cache_hit"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", NONE_SEEN)
        _train(strict=True)


@pytest.mark.slow
def test_it_warns_at_exit_if_nothing_was_compiled():
    program = "import tpbackend; tpbackend.inductor_configs({'strict': True})"
    assert NONE_SEEN in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
