"""What a check finds, and how that is shown."""

import importlib.metadata
from typing import NamedTuple

OK, SKIPPED, WARNING, FAILED = "ok", "skipped", "warning", "FAILED"


class Finding(NamedTuple):
    level: str
    text: str
    fix: str = ""

    def shown(self, topic: str) -> str:
        lines = [*self.text.splitlines(), *([f"Fix: {self.fix}"] if self.fix else [])]
        return f"{self.level:9}{topic:18}" + f"\n{'':27}".join(map(printable, lines))


def printable(text: str) -> str:
    """Names and messages come from other packages, and must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
