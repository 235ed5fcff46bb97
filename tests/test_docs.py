"""The manual's code runs, and the manual names all that is public."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tpbackend
from tests.support.pages import DOCS, blocks, save_files
from tests.support.plugins import BUILT_IN
from tests.test_install import OFFLINE, PIP, run
from tpbackend import functional, graph, ops, parallel, proofs, testing
from tpbackend.pipeline import hooks, options, plugins

ROOT = Path(__file__).parents[1]


def sharded_model():
    """What most pages take for granted: `model`, and its input `x`."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 16, bias=False), torch.nn.Linear(16, 8, bias=False))
    plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "1": RowwiseParallel(output_layouts=Shard(0))}
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    return {"torch": torch, "model": model, "x": torch.randn(4, 8, requires_grad=True)}


def frameworks():
    """The `name` of a small model, and a `train` that compiles with Inductor."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 8}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained("llama")
    theirs = sharded_model()
    return {"name": "llama", "train": torch.no_grad()(lambda: torch.compile(theirs["model"])(theirs["x"]))}


GETTING_STARTED = """
assert [each.outcome for each in decisions(clear=True)] == ["fused"] * 6
with torch.no_grad():
    model(input_ids=torch.ones(1, 4, dtype=torch.long, device=model.device), use_cache=False)
embedding, *others = decisions()
assert [each.outcome for each in others] == ["fused"] * 3
"""
FUNCTIONAL = """
assert (y.shape, z.shape, z.dtype) == (x.shape, (2, 8, 32), torch.bfloat16)
assert [row.outcome for row in last_report().rows] == ["fused"] * 9
"""
WRITING_A_PASS = """
assert [str(each) for each in decisions()][0] in open("try_it.py").read()
test_values_stay_the_same()
"""

# Each page, what makes the names that it takes for granted, and code that checks what it left. A page runs as one
# script in an empty folder, as rank 0 of 2 in the fake group. With None for the names it gets none, and no group.
# A block that starts with a file's name in a comment is also saved as that file.
PAGES = {
    "getting-started.md": (frameworks, GETTING_STARTED),
    "functional.md": (dict, FUNCTIONAL),
    "writing-a-pass.md": (None, WRITING_A_PASS),
    "testing.md": (None, "test_on_random_programs(); test_before_the_fusions()"),
    "report.md": (sharded_model, "assert [each.outcome for each in report.rows] == ['fused'] * 4"),
    "options.md": (sharded_model, "model(x); assert [each.outcome for each in decisions()] == ['fused', 'fused']"),
}


@pytest.mark.parametrize("page", PAGES)
def test_code_of_the_page_runs(page, tmp_path, monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    given, check = PAGES[page]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TPBACKEND_CODEGEN", "eager")
    monkeypatch.setenv("TPBACKEND_FUSE", "always")
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items() if given else ():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(plugins, "_registry", plugins._Registry())
    monkeypatch.syspath_prepend(tmp_path)
    save_files(page, tmp_path)
    script = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", script)
    torch.compiler.reset()
    tpbackend.decisions(clear=True)
    try:
        if given:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
            vars(script).update(given())
        assert blocks(page)
        for block in blocks(page):
            exec(compile("\n" * block.line + block.text, DOCS / page, "exec"), vars(script))
        exec(check, {"decisions": tpbackend.decisions, "last_report": tpbackend.last_report, **vars(script)})
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.mark.slow
def test_testing_page_runs_on_real_ranks(tmp_path, monkeypatch):
    save_files("testing.md", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("test_on_ranks").test_on_real_ranks()


@pytest.mark.slow
def test_plugin_page_works_from_an_empty_folder(tmp_path):
    save_files("writing-a-pass.md", tmp_path)
    assert "fused (skip_lone_gathers" in run([sys.executable, "try_it.py"], cwd=tmp_path)
    assert "1 passed" in run([sys.executable, "-m", "pytest"], cwd=tmp_path)


def test_package_of_the_plugin_page_is_found(tmp_path, monkeypatch):
    save_files("writing-a-pass.md", tmp_path)
    run([*PIP, "install", *OFFLINE, "--target", tmp_path / "packages", tmp_path])
    monkeypatch.syspath_prepend(tmp_path / "packages")
    sys.modules.pop("my_passes", None)
    origins = {found.rewrite.name: found.origin for found in plugins.discover()}
    del sys.modules["my_passes"]
    assert origins["skip_lone_gathers"] == "my-passes"


def test_variables_on_the_options_page_are_valid(monkeypatch):
    settings = [word for block in blocks("options.md", "sh") for word in block.text.split() if "TPBACKEND_" in word]
    for setting in settings:
        monkeypatch.setenv(*setting.split("="))
    assert {setting.partition("=")[0].removeprefix("TPBACKEND_").lower() for setting in settings} <= {*options.NAMES}
    assert options.parse({}, BUILT_IN, ())[0] != options.Options()


def test_every_hook_option_pass_and_public_name_is_documented():
    manual = "".join(path.read_text() for path in DOCS.glob("*.md"))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    hook_names = [name for name in vars(hooks) if name.startswith("tpbackend_")]
    methods = [name for name in vars(tpbackend.Context) if not name.startswith("_")]
    names = {*hook_names, *options.NAMES, *BUILT_IN, *methods}
    names.update(*(module.__all__ for module in (tpbackend, functional, graph, ops, parallel, proofs, testing)))
    assert hook_names
    assert not names - set(re.findall(r"\w+", code))


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_within_the_repository_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]+`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], name


def test_operator_page_shows_the_examples_own_code():
    source = (ROOT / "examples" / "plugin" / "fused_max.py").read_text()
    assert [block.text in source for block in blocks("writing-an-operator.md")] == [True] * 4
