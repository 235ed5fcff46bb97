"""A script or a notebook adds a pass without packaging it."""

import sys
import types

import pytest
import torch

import tpbackend
from tests.support.programs import gather
from tpbackend.pipeline import plugins
from tpbackend.pipeline.runner import Pipeline

SCALE = """
import dataclasses
import torch, tpbackend
from tpbackend.graph import emit

aten = torch.ops.aten

def helper():
    return 2

@tpbackend.register_pass
@dataclasses.dataclass(frozen=True)
class Scale:
    name = "scale"
    stage = tpbackend.Stage.NORMALIZE

    def apply(self, graph, context):
        output = graph.output_node()
        output.args = ((emit(output, aten.mul.Tensor, output.args[0][0], helper()),),)
"""


@pytest.fixture
def cell(monkeypatch):
    """Runs source as a notebook does: in a `__main__` without a file."""
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.setattr(plugins, "_registry", plugins._Registry())
    yield lambda source: exec(compile(source, f"<cell {id(source)}>", "exec"), vars(notebook))
    torch.compiler.reset()


def registered():
    return [found.rewrite.name for found in plugins.discover() if found.origin == "__main__"]


def key():
    return Pipeline.configure({})[0].cache_key()


@pytest.mark.versions
def test_pass_is_switched_by_name_and_each_change_reaches_compiled_code(cell, fake_group, monkeypatch):
    def compiled(**options):
        return torch.compile(lambda x: gather(x) + 1, backend="tpbackend", options={"codegen": "eager", **options})

    model, x = compiled(), torch.zeros(1)
    assert model(x)[0] == 1
    cell(SCALE)
    assert (model(x)[0], compiled(passes={"scale": False})(x)[0]) == (2, 1)
    cell(SCALE.replace("return 2", "return 3"))
    assert model(x)[0] == 3
    tpbackend.unregister_pass("scale")
    assert model(x)[0] == 1
    monkeypatch.setenv("TPBACKEND_PASSES", "-scale")
    cell(SCALE)
    assert model(x)[0] == 1


def test_cell_that_renames_its_pass_or_its_class_leaves_one_pass(cell):
    cell(SCALE)
    cell(SCALE.replace('"scale"', '"stretch"'))
    assert registered() == ["stretch"]
    cell(SCALE.replace('"scale"', '"stretch"').replace("class Scale", "class Stretch"))
    assert registered() == ["stretch"]


def test_passes_from_one_class_or_one_loop_stay_side_by_side_in_order_of_name(cell):
    cell("""
import tpbackend
for label in "ba":
    @tpbackend.register_pass
    class Looped:
        name, stage = label, tpbackend.Stage.FUSE
        def apply(self, graph, context): ...
other = Looped()
other.name = "c"
assert tpbackend.register_pass(other) is other
""")
    assert registered() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"scale"', '"wait_insertion"', "'tpbackend' and '__main__' both define the pass 'wait_insertion'"),
        ('"scale"', '"a,b"', "must be one word"),
        ("tpbackend.Stage.NORMALIZE", "'FUSE'", "of package '__main__' must be an object with a name, a stage"),
    ],
)
def test_bad_pass_is_refused_at_once_and_changes_nothing(cell, old, new, message):
    cell(SCALE)
    with pytest.raises((TypeError, ValueError), match=message):
        cell(SCALE.replace(old, new))
    assert registered() == ["scale"]


def test_two_modules_cannot_register_one_name(cell):
    cell(SCALE)
    with pytest.raises(ValueError, match="'__main__' and 'other' both define the pass 'scale'"):
        cell("__name__ = 'other'\ntpbackend.register_pass(Scale)")
    with pytest.raises(ValueError, match=r"no pass 'wait_insertion'; it has added \['scale'\]"):
        tpbackend.unregister_pass("wait_insertion")


def test_cache_is_off_while_a_registered_pass_is_on(cell):
    cell(SCALE)
    assert key() is None
    assert Pipeline.configure({"passes": {"scale": False}})[0].cache_key()


@pytest.mark.slow
def test_inductors_cache_never_serves_an_earlier_cell(cell, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # Matmuls alone, so that Inductor needs no C++ compiler.
    power = SCALE.replace("aten.mul.Tensor, output.args[0][0], helper()", "aten.mm.default, *helper(output.args[0][0])")
    model, seen = torch.compile(lambda x: x @ x, backend="tpbackend"), []
    for right in ("y", "y.args[0]", "y"):
        cell(f"{power}def helper(y): return (y, {right})")
        seen.append(model(torch.ones(2, 2))[0, 0].item())
    assert seen == [8, 4, 8]
