"""What the demo says when it cannot run. `test_install.py` runs it."""

from unittest import mock

import demo_setup
import pytest
import transformers


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.usefixtures("offline")
def test_without_a_network_it_says_so_and_names_the_random_model(capsys):
    with pytest.raises(SystemExit, match="--model random"):
        demo_setup.fetch("tpbackend-test/not-in-the-cache", None)
    assert "There is no network" in capsys.readouterr().out


@pytest.mark.usefixtures("offline")
def test_at_a_terminal_it_offers_the_random_model():
    with mock.patch("sys.stdin"), mock.patch("builtins.input", return_value=""):
        assert demo_setup.fetch("tpbackend-test/not-in-the-cache", None) == "random"


def test_folder_without_a_model_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        demo_setup.fetch(str(tmp_path), None)
    assert f"{tmp_path}. The folder holds no complete model" in capsys.readouterr().out


def test_rank_count_must_divide_the_heads():
    config = transformers.LlamaConfig(hidden_size=576, num_attention_heads=9, num_key_value_heads=3)
    assert demo_setup.check_ranks(config, None) == 3
    with pytest.raises(SystemExit, match=r"2 ranks cannot share this model's 3 key-value heads. Use one of \[1, 3\]"):
        demo_setup.check_ranks(config, 2)


def test_model_of_another_family_is_refused():
    with pytest.raises(SystemExit, match="this one is a gpt2"):
        demo_setup.check_ranks(transformers.GPT2Config(), None)
