"""A script or a notebook adds a pass without packaging it."""

import re
import subprocess
import sys
import types

import pytest
import torch
from torch._dynamo.utils import counters

import tpbackend
from tests.support.programs import gather
from tpbackend import plugins
from tpbackend.backend import configure

SCALE = """
import dataclasses, functools, logging, re
import torch, tpbackend
from tpbackend.graph import Kind, emit

aten, log = torch.ops.aten, logging.getLogger("mine")
READS = {aten.sin.default, aten.cos.default, "a", "b", torch.float32, Kind.ALL_GATHER}

def helper():
    return 2

@tpbackend.register_pass
@dataclasses.dataclass(frozen=True)
class Scale:
    name = "scale"
    stage = tpbackend.Stage.NORMALIZE
    pattern: object = re.compile("sin")

    def apply(self, graph, context):
        log.debug("%s", READS)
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
    return configure({})[0].cache_key()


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


# Each defines `helper`, which returns N.
HELPERS = {
    "constant": "def helper(): return N",
    "global": "FACTOR = N\ndef helper(): return FACTOR",
    "helper's helper": "def inner(): return N\ndef helper(): return [inner() for _ in 'a'][0]",
    "recursion": "def helper(depth=1): return helper(0) if depth else N",
    "closure": "helper = (lambda factor: lambda: factor)(N)",
    "default": "def helper(*, factor=N): return factor",
    "partial": "helper = functools.partial(lambda factor: factor, N)",
    "cached": "@functools.cache\ndef helper(): return N",
    "decorated": "@torch.no_grad()\ndef helper(): return N",
    "bound builtin": "helper = [N].__len__",
    "dictionary": "TABLE = {'a': [N]}\ndef helper(): return TABLE['a'][0]",
    "object": "import argparse\narguments = argparse.Namespace(factor=N)\ndef helper(): return arguments.factor",
    "slots": "class S: __slots__ = ['n']\ns = S()\ns.n = N\ndef helper(): return s.n",
    "base class": "class A:\n    @staticmethod\n    def f(): return N\nclass B(A): ...\ndef helper(): return B.f()",
    "property": "class A:\n    n = property(lambda self: N)\ndef helper(): return A().n",
    "enum": "import enum\nclass E(enum.Enum): A = N\ndef helper(): return E.A.value",
    "operator": "OP = [aten.add.Tensor, aten.add.Scalar][N - 2]\ndef helper(): return OP",
    "module": "import mine\nmine.FACTOR = N\ndef helper(): return mine.FACTOR",
    "late import": "import mine\nmine.FACTOR = N\ndef helper():\n    from mine import FACTOR\n    return FACTOR",
    "library": "import math, sympy\ndef helper(): return math.floor(sympy.sympify(N))",
}


@pytest.mark.versions
def test_key_follows_all_that_the_pass_refers_to_and_nothing_else(cell, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", types.ModuleType("mine"))
    for how, helper in HELPERS.items():
        cell(SCALE)
        keys = []
        for blank_lines, factor in enumerate("232"):
            cell("\n" * blank_lines + f"unrelated = {blank_lines}\n" + re.sub(r"\bN\b", factor, helper))
            keys.append(key())
        assert None not in keys, how
        assert keys[0] == keys[2] != keys[1], how


@pytest.mark.parametrize(
    "helper",
    [
        "import os\ndef helper(): return int(os.environ['FACTOR'])",
        "from os import environ\ndef helper(): return int(environ['FACTOR'])",
        "def helper(): return globals()['FACTOR']",
        "def helper(): return int(open('factor').read())",
        "def helper():\n    import not_imported_yet",
        "FACTOR = torch.ones(1)\ndef helper(): return FACTOR.item()",
        "factors = (each for each in [2])\ndef helper(): return next(factors)",
    ],
)
def test_cache_is_off_while_a_pass_that_it_cannot_cover_is_on(cell, helper):
    cell(SCALE + helper)
    assert key() is None
    assert configure({"passes": {"scale": False}})[0].cache_key()


def test_key_does_not_depend_on_the_order_of_a_set(cell):
    colliding = "class Tag:\n    def __init__(self, n): self.n = n\n    def __hash__(self): return 0\n"
    keys = []
    for numbers in ("1, 2", "2, 1", "1, 3"):
        cell(f"{SCALE}{colliding}READS = set(map(Tag, [{numbers}]))\nfor tag in READS: tag.among = READS")
        keys.append(key())
    assert None not in keys
    assert keys[0] == keys[1] != keys[2]


def test_script_in_another_process_gets_the_same_digest(cell, tmp_path):
    source = f"{SCALE}(digest,) = (each.source for each in tpbackend.plugins.discover() if each.origin == '__main__')"
    (tmp_path / "script.py").write_text(f"{source}\nprint(digest)")
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True)
    cell(source)
    assert re.fullmatch(r"\w{64}\n", printed)
    assert printed.strip() == sys.modules["__main__"].digest


@pytest.mark.slow
def test_inductors_cache_never_serves_an_earlier_cell(cell, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # Matmuls alone, so that Inductor needs no C++ compiler.
    power = SCALE.replace("aten.mul.Tensor, output.args[0][0], helper()", "aten.mm.default, *helper(output.args[0][0])")
    opaque = "globals() and "
    model, seen = torch.compile(lambda x: x @ x, backend="tpbackend"), []
    for guard, right in [("", "y"), ("", "y.args[0]"), ("", "y"), (opaque, "y"), (opaque, "y.args[0]")]:
        cell(f"{power}def helper(y): return {guard}(y, {right})")
        counters.clear()
        seen.append((model(torch.ones(2, 2))[0, 0].item(), counters["inductor"]["fxgraph_cache_hit"]))
    assert seen == [(8, 0), (4, 0), (8, 1), (8, 0), (4, 0)]
