"""Installed outside the checkout, the package runs the demo."""

import os
import re
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ("tpbackend", "passes", "triton_kernels", "benchmarks")
PIP = [sys.executable, "-m", "pip", "--quiet", "--isolated", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(command, **arguments):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=400, **arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in (*SOURCES, "examples"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run([*git, *command], cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, so that both are whole."""
    folder = tmp_path_factory.mktemp("dist")
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository], cwd=folder)
    return next(folder.glob("*.whl"))


def test_wheel_holds_every_module_once_under_one_name(wheel):
    modules = {path.relative_to(ROOT).as_posix() for name in SOURCES for path in (ROOT / name).rglob("*.py")}
    expected = {name if name.startswith("tpbackend/") else f"tpbackend/{name}" for name in modules}
    held = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert sorted(held) == sorted({*expected, "tpbackend/py.typed", "tpbackend/cost/rates.json"})
    plan = zipfile.ZipFile(wheel).read("tpbackend/benchmarks/llama_plan.py")
    assert plan == (ROOT / "examples" / "llama_plan.py").read_bytes()


def test_wheel_puts_no_ceiling_on_torch_or_triton(wheel):
    archive = zipfile.ZipFile(wheel)
    metadata = archive.read(next(name for name in archive.namelist() if name.endswith("METADATA"))).decode()
    assert re.findall(r"Requires-Dist: ((?:torch|triton)\b.*)", metadata) == ["torch>=2.11", "triton>=3.6"]


MAIN_JOB = """
import sys, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 8, bias=False))
plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "1": RowwiseParallel(output_layouts=Shard(0))}
parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
assert "tpbackend" not in sys.modules
torch.compile(model, backend="tpbackend")(torch.randn(4, 8, requires_grad=True)).sum().backward()
print(sys.modules["tpbackend"].__file__, *(made.outcome for made in sys.modules["tpbackend"].decisions()))
"""


def environment(folder, requirement):
    """A Python with `requirement` installed. It borrows our other packages, but not our editable install's hooks."""
    run([sys.executable, "-m", "venv", "--without-pip", folder])
    packages = next(folder.glob("lib/*/site-packages"))
    run([*PIP, "install", *OFFLINE, "--target", packages, requirement], cwd=folder)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin" / "python", {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


@pytest.mark.slow
def test_install_from_a_git_url_needs_no_import(repository, tmp_path):
    python, variables = environment(tmp_path, f"git+{repository.as_uri()}")
    location, *outcomes = run([python, "-c", MAIN_JOB], cwd=tmp_path, env=variables).split()
    assert Path(location).is_relative_to(tmp_path)
    assert outcomes == ["fused"] * 4


@pytest.mark.slow
def test_install_from_the_wheel_has_the_command(wheel, tmp_path):
    python, variables = environment(tmp_path, wheel)
    command = [python, next(tmp_path.glob("lib/*/site-packages/bin/tpbackend"))]
    output = run([*command, "doctor", "--device", "cpu"], cwd=tmp_path, env=variables)
    assert f"in {tmp_path}" in output
    assert output.endswith("ran fused, and equal their reference: 2 ranks on CPUs; paths: serial\n")
    small = ["--nodes", "50", "--depths", "--codegen", "eager"]
    output = run([*command, "bench", "passes", *small], cwd=tmp_path, env=variables)
    assert re.search(r"^layers +50 +\d+ +4 ", output, re.MULTILINE)


@pytest.mark.slow
def test_install_from_the_wheel_runs_the_demo(wheel, tmp_path):
    python, variables = environment(tmp_path, wheel)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    location = run([python, "-c", "import tpbackend; print(tpbackend.__file__)"], cwd=tmp_path, env=variables)
    assert Path(location).is_relative_to(tmp_path)
    command = [
        python,
        "examples/demo_setup.py",
        "--model",
        "random",
        "--device",
        "cpu",
        "--steps",
        "1",
        "--tokens",
        "13",
    ]
    output = run(command, cwd=tmp_path, env=variables)
    assert output.count(": fused (") == 8
    assert "A step of 2 layers ran 16 fused collectives." in output
    assert max(map(float, re.search(r"unsharded model: loss (\S+), gradients (\S+)", output).groups())) < 1e-4
    assert re.search(r"Median step: tpbackend [\d.]+ s, Inductor [\d.]+ s", output)
