"""What the processes that `doctor` starts have in common."""

import json
import math
import signal
import sys

_LONGEST_ALARM_S = 1 << 30


def arguments() -> list[str]:
    """The job's arguments. This also sets an alarm, so that the process ends even if `doctor` has been killed."""
    signal.alarm(min(math.ceil(float(sys.argv[2])) + 5, _LONGEST_ALARM_S))
    return sys.argv[3:]


def note(value: object) -> None:
    """Tell `doctor`, through a file: libraries write to the standard output, and a crash must lose nothing."""
    with open(sys.argv[1], "a") as notes:
        notes.write(json.dumps(value) + "\n")
