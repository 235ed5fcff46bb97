"""Bound a call that blocks with the interpreter's lock held, so that no thread or signal handler of ours can run.

Another process keeps the time, with this file as its script. It can only end this one, as NCCL's watchdog would.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path


@contextlib.contextmanager
def deadline(timeout_s: float, what: str, processes: Sequence[int]) -> Iterator[None]:
    """`processes` has each rank's process ID, by which the message names those that died or were suspended."""
    command = [sys.executable, "-I", "-S", __file__, str(timeout_s), what, str(os.getpid()), *map(str, processes)]
    try:
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    except OSError:  # a limit on processes must not stop a healthy job
        yield
        return
    try:
        yield
    finally:
        keeper.kill()
        keeper.communicate()


def _is_running(process: str) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] not in "ZXTt"
    except OSError:
        return False


def _keep(timeout_s: str, what: str, parent: str, *processes: str) -> None:
    select.select([sys.stdin], [], [], min(float(timeout_s), 1e8))  # the pipe closes if the parent dies
    if os.getppid() == int(parent) and not select.select([sys.stdin], [], [], 0)[0]:
        lost = [f"; rank {rank} died or was suspended" for rank, each in enumerate(processes) if not _is_running(each)]
        print(f"tpbackend: {what} took longer than {float(timeout_s):g} s{''.join(lost)}", file=sys.stderr, flush=True)
        os.kill(int(parent), signal.SIGKILL)


if __name__ == "__main__":
    _keep(*sys.argv[1:])
