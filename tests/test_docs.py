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
from tests.support.pages import DOCS, blocks
from tpbackend import hooks, options
from tpbackend.plugins import BUILT_IN

ROOT = Path(__file__).parents[1]


def sharded_model():
    """What most pages take for granted: `model`, and its input `x`."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 16, bias=False), torch.nn.Linear(16, 8, bias=False))
    plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "1": RowwiseParallel(output_layouts=Shard(0))}
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    return {"torch": torch, "model": model, "x": torch.randn(4, 8, requires_grad=True)}


# Each page, what makes the names that it takes for granted, and code that checks what it left. A page runs as one
# script in an empty folder, as rank 0 of 2 in the fake group. With None for the names it gets none, and no group.
PAGES = {
    "options.md": (sharded_model, "model(x); assert [each.outcome for each in decisions()] == ['fused', 'fused']"),
}


@pytest.mark.parametrize("page", PAGES)
def test_code_of_the_page_runs(page, tmp_path, monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    given, check = PAGES[page]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TPBACKEND_CODEGEN", "eager")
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
        exec(check, {"decisions": tpbackend.decisions, **vars(script)})
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def test_every_hook_option_pass_and_public_name_is_documented():
    manual = "".join(path.read_text() for path in DOCS.glob("*.md"))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    hook_names = [name for name in vars(hooks) if name.startswith("tpbackend_")]
    methods = [name for name in vars(tpbackend.Context) if not name.startswith("_")]
    names = {*hook_names, *options.NAMES, *BUILT_IN, *tpbackend.__all__, *methods}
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
