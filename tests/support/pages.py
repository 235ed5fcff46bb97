"""Read the code in the manual's pages."""

import re
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[2] / "docs"


class Block(NamedTuple):
    line: int  # of the fence that opens it
    text: str


def blocks(page, language="python"):
    text = (DOCS / page).read_text()
    found = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    return [Block(text.count("\n", 0, each.start()) + 1, each[1]) for each in found]


def save_files(page, folder):
    """Save each block that starts with a file's name in a comment."""
    for block in blocks(page, "(?:python|toml)"):
        if named := re.match(r"# (\w+\.(?:py|toml))\n", block.text):
            (folder / named[1]).write_text(block.text)
