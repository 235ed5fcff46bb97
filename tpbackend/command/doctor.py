"""`tpbackend doctor`. A broken driver can hang or crash whatever touches it, so all the work is in other processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .findings import FAILED, OK, SKIPPED, Finding

# Without these, the trial would only fail again, and less clearly.
_TRIAL_NEEDS = ("torch", "triton", "backend", "passes", "GPUs")
_LOG_LINES = 6


class Outcome(NamedTuple):
    notes: list[Any]  # what the process wrote with `child.note`
    status: int | None  # None if we ended it
    log: str  # the end of its output

    def failure(self, who: str, timeout_s: float) -> Finding:
        if self.status is None:
            fix = "if the machine is only slow, raise --timeout; if a GPU is in use, see whether nvidia-smi answers"
            return Finding(FAILED, f"{who} did not finish within {timeout_s:g} s\n{self.log}", fix)
        how = f"died of {signal.strsignal(-self.status)}" if self.status < 0 else f"ended with status {self.status}"
        fix = "mend what its last lines name; if they name NCCL, run again with NCCL_DEBUG=WARN"
        return Finding(FAILED, f"{who} {how}\n{self.log}", fix)


def _run(
    module: str, jobs: Sequence[Sequence[object]], variables: Mapping[str, str], timeout_s: float
) -> list[Outcome]:
    """Run a module of this folder once for each job, side by side, until all have ended, one fails, or time is up."""
    # They find the packages that this process finds, and no others in the current folder.
    variables = {**variables, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    processes: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="tpbackend-doctor-", ignore_cleanup_errors=True) as folder:
        files = [(Path(folder, f"{index}.notes"), Path(folder, f"{index}.log")) for index in range(len(jobs))]
        try:
            for job, (notes, log) in zip(jobs, files, strict=True):
                notes.touch()
                command = [sys.executable, "-P", "-m", f"{__package__}.{module}", *map(str, (notes, timeout_s, *job))]
                with log.open("w") as output:
                    streams: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                    processes.append(subprocess.Popen(command, env=variables, start_new_session=True, **streams))
            deadline = time.monotonic() + timeout_s
            while None in (statuses := [each.poll() for each in processes]):
                if any(statuses) or time.monotonic() > deadline:
                    break
                time.sleep(0.05)
        finally:
            _end(processes)
        return [_outcome(notes, status, log) for status, (notes, log) in zip(statuses, files, strict=True)]


def _end(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it has started
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):  # inside a stuck driver, not even that ends it
            process.wait(2)


def _outcome(notes: Path, status: int | None, log: Path) -> Outcome:
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    whole = notes.read_text().split("\n")[:-1]
    return Outcome(list(map(json.loads, whole)), status, "\n".join(lines[-_LOG_LINES:]))


def _check_machine(device: str, timeout_s: float) -> tuple[dict[str, Finding], int | None]:
    """The findings by topic, and the number of GPUs to use, which is None if the checks broke off."""
    (outcome,) = _run("checks", [[device]], os.environ, timeout_s)
    said = {key: value for note in outcome.notes for key, value in note.items()}
    gpus = said.pop("gpus", None)
    unfinished = outcome.failure("the check", timeout_s)
    findings = {topic: Finding(*found) if found else unfinished for topic, found in said.items()}
    return findings or {"Python": unfinished}, gpus


def _try_operators(device: str, ranks: int, timeout_s: float) -> Finding:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("TPBACKEND_")}
    jobs = [[device, rank, ranks] for rank in range(ranks)]
    outcomes = _run("trial", jobs, {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **variables}, timeout_s)
    findings = [Finding(*outcome.notes[0]) for outcome in outcomes if outcome.notes]
    if failures := [finding for finding in findings if finding.level != OK]:
        return failures[0]
    if len(findings) == ranks:
        return findings[0]
    # A rank that failed by itself says more than those that were waiting for it.
    rank = max(range(ranks), key=lambda each: (not outcomes[each].notes, outcomes[each].status is not None))
    return outcomes[rank].failure(f"rank {rank}", timeout_s)


def examine(device: str, ranks: int | None, timeout_s: float) -> int:
    findings, gpus = _check_machine(device, timeout_s)
    for topic, finding in findings.items():
        print(finding.shown(topic), flush=True)
    if gpus is None or any(findings[topic].level == FAILED for topic in _TRIAL_NEEDS):
        trial = Finding(SKIPPED, "mend the failures above first")
    else:
        trial = _try_operators("cuda" if gpus else "cpu", ranks or min(max(gpus, 2), 8), timeout_s)
    print(trial.shown("fused operators"))
    return int(trial.level != OK or any(finding.level == FAILED for finding in findings.values()))
