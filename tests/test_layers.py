"""Each folder imports only what lies below it."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tpbackend
import tpbackend.graph
import tpbackend.ops
import tpbackend.proofs

ROOT = Path(__file__).parents[1]

BELOW_PASSES = {"pipeline", "graph", "ops", "cost", "runtime", "triton_kernels", "compat"}
MAY_IMPORT = {
    "tpbackend/command": {"", "benchmarks", "report", "testing", *BELOW_PASSES},
    "tpbackend": {"", "command", "functional", "parallel", "report", *BELOW_PASSES},
    "tpbackend/functional": BELOW_PASSES,
    "tpbackend/parallel": {"functional", "runtime", "compat"},
    "passes": {"", "graph", "proofs", "ops"},
    "tpbackend/testing": {"", *BELOW_PASSES},
    "tpbackend/report": {"pipeline", "graph", "runtime", "compat"},
    "tpbackend/pipeline": {"graph", "ops", "cost", "runtime", "compat"},
    "tpbackend/proofs": {"graph", "compat"},
    "tpbackend/graph": {"compat"},
    "tpbackend/ops": {"cost", "runtime", "triton_kernels", "compat"},
    "tpbackend/cost": {"triton_kernels"},
    "tpbackend/runtime": {"triton_kernels", "compat"},
    "tpbackend/compat": set(),
    "triton_kernels": set(),
}


def names_used(folder):
    """Each imported name and each chain of attributes on an imported one, in full, with its file."""
    package = "tpbackend" + ("" if folder == "tpbackend" else "." + folder.rpartition("/")[2])
    for path in (ROOT / folder).glob("*.py" if folder == "tpbackend" else "**/*.py"):
        within, nodes = ".".join([package, *path.relative_to(ROOT / folder).parts[:-1]]), list(ast.walk(parsed(path)))
        imported = {"aten": "torch.ops.aten"}
        for node in nodes:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = alias.name
                if isinstance(node, ast.ImportFrom):
                    name = f"{importlib.util.resolve_name('.' * node.level + (node.module or ''), within)}.{name}"
                imported[alias.asname or alias.name] = name
                yield name, path
        for node in nodes:
            first, _, rest = ast.unparse(node).partition(".") if isinstance(node, ast.Attribute) else ("", "", "")
            if first in imported:
                yield f"{imported[first]}.{rest}", path


def parsed(path):
    return ast.parse(path.read_text())


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_folder_imports_only_its_own_layer_and_those_below(folder):
    for name, path in names_used(folder):
        top, second, *_ = [*name.split("."), ""]
        if top == "tpbackend":
            layer = second if (ROOT / "tpbackend" / second).is_dir() else ""
            assert layer in {*MAY_IMPORT[folder], folder.rpartition("/")[2]}, f"{path} imports {name}"


@pytest.mark.parametrize("folder", [folder for folder in MAY_IMPORT if not folder.endswith("compat")])
def test_private_pytorch_names_stay_in_compat(folder):
    for name, path in names_used(folder):
        private = [part for part in name.split(".") if part.startswith("_") and not part.endswith("__")]
        assert not (name.startswith("torch.") and private), f"{path} uses {name}"


def test_passes_use_only_what_plugins_have():
    modules = (tpbackend, tpbackend.graph, tpbackend.ops, tpbackend.proofs)
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    for name, path in names_used("passes"):
        parts = re.split(r"\W", name)
        if parts[0] == "tpbackend" and parts[1] != "passes" and name not in [each.__name__ for each in modules]:
            assert {".".join(parts[:2]), ".".join(parts[:3])} & public, f"{path} uses {name}"


@pytest.mark.parametrize("folder", ["report", "pipeline", "proofs", "runtime", "cost"])
def test_modules_of_a_folder_import_one_another_in_no_cycle(folder):
    imports = {path.stem: set() for path in (ROOT / "tpbackend" / folder).glob("*.py")}
    for name, path in names_used(f"tpbackend/{folder}"):
        if name.startswith(f"tpbackend.{folder}.") and (path.stem, name) != (
            "hooks",
            "tpbackend.pipeline.context.Context",
        ):
            imports[path.stem].add(name.split(".")[2])
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)


def test_report_parses_no_text():
    assert not [path for name, path in names_used("tpbackend/report") if name == "re" and path.stem != "breaks"]


def test_source_and_docs_have_none_of_the_words_that_only_we_would_know():
    folders = ("tpbackend", "passes", "triton_kernels", "benchmarks", "examples", "docs")
    words = re.compile(r"(?<![a-z])(riders?|boards?|rehears\w+|recipes?|sites?|twins?)(?![a-z_])", re.IGNORECASE)
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".md")]
    assert not {(path.name, word) for path in paths for word in words.findall(path.read_text())}


def test_benchmarks_import_nothing_that_only_a_checkout_has():
    assert not [name for name, _ in names_used("benchmarks") if name.startswith(("examples", "benchmarks", "tests"))]


def test_kernels_know_nothing_of_graphs_or_groups():
    assert not [name for name, _ in names_used("triton_kernels") if name.startswith(("torch.fx", "torch.distributed"))]


def test_importing_the_package_does_not_import_torch():
    program = "import sys, tpbackend; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("folder", ["passes", "triton_kernels"])
def test_bare_name_is_refused(folder):
    run = subprocess.run([sys.executable, "-c", f"import {folder}"], cwd=ROOT, capture_output=True, text=True)
    assert f"import this folder as 'tpbackend.{folder}'" in run.stderr


@pytest.mark.slow
def test_backend_loads_nothing_of_explain():
    program = "import sys, tpbackend.backend; print(*(name for name in sys.modules if name.startswith('tpbackend')))"
    loaded = {
        name.rpartition(".")[2] for name in subprocess.check_output([sys.executable, "-c", program], text=True).split()
    }
    assert "runner" in loaded
    assert loaded.isdisjoint({"explain", "dry_run", "undoing", "breaks", "other_backend", "dynamo"})
