"""Tell whether two ranks are on one host."""

import os
from pathlib import Path


def host_with(folder: str) -> str:
    """The same for processes that run on one kernel and see the same folder. Host names show neither."""
    try:
        status, boot = os.stat(folder), Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return "unknown"  # what follows fails with a better reason, if it must
    return f"{boot} {status.st_dev} {status.st_ino}"
