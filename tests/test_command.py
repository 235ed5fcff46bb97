"""`tpbackend passes`, `doctor` and `bench`. tests/test_install.py runs them from the wheel."""

import importlib
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.plugins import install, pass_source
from tpbackend import passes
from tpbackend.benchmarks import results, rigs
from tpbackend.benchmarks.__main__ import BENCHMARKS
from tpbackend.command import checks, doctor, main
from tpbackend.command.findings import FAILED, OK, SKIPPED, WARNING
from tpbackend.command.trial import trial
from tpbackend.runtime import shared_memory


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """First on the path, of this process and of those that the doctor starts."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("extra", None)


def test_passes_are_listed_in_order_with_origin_and_state(folder, monkeypatch, capsys):
    install(folder, "extra", pass_source("last\x1b[2J", "MUTATE"))
    monkeypatch.setenv("TPBACKEND_PASSES", "-wait_insertion")
    assert main(["passes"]) == 0
    _, *rows = map(str.split, capsys.readouterr().out.splitlines())
    assert [row[1] for row in rows[:-1]] == [each.name for each in passes.tpbackend_passes()]
    assert rows[3][:4] == ["NORMALIZE", "wait_insertion", "off", "tpbackend"]
    assert rows[-1] == ["MUTATE", r"last\x1b[2J", "on", "extra", "1.0"]


def test_broken_plugin_is_named_by_passes_and_by_the_doctor(folder, capsys):
    install(folder, "extra", "import no_such_module")
    assert main(["passes"]) == 1
    assert "of package 'extra' failed" in capsys.readouterr().err
    level, text, fix = checks.passes()
    assert (level, "'extra'" in text, "uninstall" in fix) == (FAILED, True, True)


@pytest.mark.parametrize("words", [[], ["doctor", "--ranks", "1"], ["doctor", "--timeout", "nan"], ["bench", "sollo"]])
def test_wrong_use_ends_with_status_2(words):
    with pytest.raises(SystemExit, match="2"):
        main(words)


@pytest.mark.parametrize(
    ("torch_source", "timeout", "message"),
    [
        ("raise ImportError('libcudnn is missing')", "60", "ImportError: libcudnn is missing"),
        ("import os; print('last words', flush=True); os.kill(os.getpid(), 9)", "60", "died of Killed last words"),
        ("import time; time.sleep(1000)", "1", "did not finish within 1 s"),
    ],
)
def test_doctor_outlives_a_torch_that_fails_crashes_or_hangs(folder, capsys, torch_source, timeout, message):
    (folder / "torch.py").write_text(torch_source)
    assert main(["doctor", "--timeout", timeout]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert output.startswith("FAILED")
    assert message in output
    assert "Fix: " in output
    assert "skipped fused operators" in output


ONE_RANK_FAILS = """
import os, pathlib, sys, time
waiting = pathlib.Path(__file__).with_name("pid")
if sys.argv[-2] == "0":
    waiting.with_suffix(".new").write_text(str(os.getpid()))
    waiting.with_suffix(".new").rename(waiting)
    time.sleep(1000)
while not waiting.exists():
    time.sleep(0.01)
raise RuntimeError("no route to the peer")
"""


def test_rank_that_fails_is_named_and_its_waiting_peer_is_ended(folder):
    (folder / "torch.py").write_text(ONE_RANK_FAILS)
    level, text, _ = doctor._try_operators("cpu", 2, 1000)
    assert (level, text.splitlines()[0]) == (FAILED, "rank 1 ended with status 1")
    assert text.endswith("RuntimeError: no route to the peer")
    assert not os.path.exists(f"/proc/{(folder / 'pid').read_text()}")


def _trials(missing_folder):
    faults = [
        mock.patch.dict(os.environ),
        mock.patch.object(shared_memory, "FOLDER", missing_folder),
        mock.patch.dict(os.environ, TPBACKEND_PASSES="-matmul_all_reduce"),
        mock.patch("tpbackend.ops.scatter.reduced", lambda parts, reduction: parts[0].clone()),
    ]
    findings = []
    for fault in faults:
        torch.compiler.reset()
        with fault:
            findings.append(trial(torch.device("cpu"), 200))
    return findings


@pytest.mark.versions
def test_trial_notices_a_fallback_a_missed_fusion_and_a_wrong_result(ranks, tmp_path):
    for healthy, fallback, unfused, wrong in ranks(2).run(_trials, str(tmp_path / "missing")):
        assert [each.level for each in (healthy, fallback, unfused, wrong)] == [OK, FAILED, FAILED, FAILED]
        assert "came from plain collectives: rank 0 cannot reserve" in fallback.text
        assert "not all were fused" in unfused.text
        assert "matmul_reduce_scatter differs from its reference" in wrong.text


def pretend_gpus(monkeypatch, *capabilities):
    answers = {
        "is_available": lambda: bool(capabilities),
        "device_count": lambda: len(capabilities),
        "get_device_name": lambda index: f"GPU {capabilities[index][0]}",
        "get_device_capability": capabilities.__getitem__,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)


@pytest.mark.parametrize(
    ("device", "capabilities", "has_driver", "level"),
    [
        ("auto", [], False, OK),
        ("auto", [], True, WARNING),
        ("cuda", [], False, FAILED),
        ("auto", [(9, 0), (9, 0)], True, OK),
        ("auto", [(9, 0), (8, 0)], True, WARNING),
        ("auto", [(7, 5)], True, FAILED),
        ("cpu", [(7, 5)], True, SKIPPED),
    ],
)
def test_gpus_are_judged(monkeypatch, tmp_path, device, capabilities, has_driver, level):
    pretend_gpus(monkeypatch, *capabilities)
    monkeypatch.setattr(checks, "_DRIVER", tmp_path if has_driver else tmp_path / "missing")
    finding = checks.devices(device)
    assert (finding.level, bool(finding.fix)) == (level, level in (WARNING, FAILED))


def test_gpus_without_peer_access_or_symmetric_memory_are_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: 2 not in (a, b))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    monkeypatch.setattr("tpbackend.runtime.topology.link_between", lambda a, b: "NVL")
    assert checks.peer_access(2)[:2] == (OK, "between all GPUs; 1 of 1 pairs have NVLink")
    assert checks.peer_access(3)[:2] == (WARNING, "none between GPUs 0-2, 1-2")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert checks.peer_access(2)[:2] == (WARNING, "NCCL_P2P_DISABLE=1 forbids it")
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "synchronize", mock.Mock())
    outcomes = [(None, os.open(os.devnull, os.O_RDONLY)), RuntimeError("full")]
    mappings = SimpleNamespace(allocate=mock.Mock(side_effect=outcomes))
    monkeypatch.setattr("tpbackend.runtime.device_memory.Mappings", lambda *_: mappings)
    assert checks.symmetric_memory(2)[:2] == (FAILED, "GPU 1 cannot allocate it: full")


def test_small_or_missing_shared_memory_has_a_fix(monkeypatch, tmp_path):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=64 << 20))
    level, text, fix = checks.shared_memory(0)
    assert (level, "64 MiB" in text, "--shm-size" in fix) == (WARNING, True, True)
    monkeypatch.setattr(shared_memory, "FOLDER", str(tmp_path / "missing"))
    assert [checks.shared_memory(gpus).level for gpus in (0, 1)] == [FAILED, WARNING]


def test_versions_compiler_and_variables_are_judged(monkeypatch):
    assert [check().level for check in (checks.torch_version, checks.triton_version, checks.passes)] == [OK] * 3
    for version, level in {"2.9.1": FAILED, "3.0.0.dev1+cpu": WARNING}.items():
        monkeypatch.setattr(torch, "__version__", version)
        assert checks.torch_version().level == level
    for version, level in {"3.5.1": FAILED, "4.0.0": WARNING}.items():
        monkeypatch.setattr("triton.__version__", version)
        monkeypatch.setattr(checks, "_triton_of_torch", lambda: "3.7.1")
        assert checks.triton_version()[::2] == (level, "install triton 3.7.1")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert checks.compiler(0)[:2] == (FAILED, "no-such-compiler is not found")
    monkeypatch.setenv("TPBACKEND_FUSE", "allways")
    assert "TPBACKEND_FUSE" in checks.passes().text


@pytest.mark.gpu
def test_doctor_finds_the_gpus_healthy():
    run = subprocess.run([sys.executable, "-m", "tpbackend", "doctor"], capture_output=True, text=True, timeout=400)
    print(run.stdout)
    assert run.returncode == 0, run.stderr
    assert run.stdout.endswith("; paths: serial, overlapped, low latency\n")
    assert "ranks on GPUs; paths" in run.stdout or "ranks on a shared GPU; paths" in run.stdout


@pytest.mark.parametrize("name", [*BENCHMARKS, "solo"])
def test_each_benchmark_has_help(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [])
    with pytest.raises(SystemExit, match="0"):
        main(["bench", name, "--help"])
    assert capsys.readouterr().out.startswith("usage: ")


def test_benchmark_names_the_extra_that_it_lacks(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(importlib, "import_module", mock.Mock(side_effect=ModuleNotFoundError(name="transformers")))
    with pytest.raises(SystemExit, match=r"needs transformers.*'bench' extra"):
        main(["bench", "block", "cpu"])


def test_rig_gives_its_peers_as_much_memory_as_the_workspace_has(monkeypatch):
    monkeypatch.setattr(rigs, "_bytes", lambda size, on_host: torch.zeros(size, dtype=torch.uint8))
    monkeypatch.setattr(rigs.Loopback, "_random", lambda *_: None)
    rig = object.__new__(rigs.Loopback)
    rig.ranks, rig.on_host, rig.fast_link, rig._peers = 3, True, True, []
    sizes = [[len(buffer) for buffer in rig._provide(size).buffers] for size in (2048, 8192)]
    assert sizes == [[2048] * 3, [8192] * 3]


def test_run_goes_on_without_matplotlib(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    results.plot(tmp_path / "solo.png", "title", [])
    assert "solo.png was not drawn, since matplotlib is not installed" in capsys.readouterr().err
