"""Test a pass on one CPU: on random or hand-written programs, with all ranks simulated in this process."""

from . import collectives
from .checking import Summary, check_pass
from .program import Program
from .ranks import Ranks
from .strategies import programs

__all__ = ["Program", "Ranks", "Summary", "check_pass", "collectives", "programs"]
