"""Name the built-in passes, and install plugins into a folder, as pip would."""

import textwrap

from tpbackend.pipeline import plugins

BUILT_IN = plugins.switches(each for each in plugins.discover() if each.origin == "tpbackend")

PASS = """
import dataclasses
import torch
import tpbackend

@dataclasses.dataclass(frozen=True)
class Rewrite:
    name = {name!r}
    stage = tpbackend.Stage.{stage}

    def apply(self, graph, context):
{body}

@tpbackend.hookimpl
def tpbackend_passes():
    return [Rewrite()]
"""


def pass_source(name, stage="NORMALIZE", body="pass"):
    return PASS.format(name=name, stage=stage, body=textwrap.indent(textwrap.dedent(body), " " * 8))


def install(folder, package, source):
    (folder / package).mkdir(exist_ok=True)
    (folder / package / "__init__.py").write_text(source)
    metadata = folder / f"{package}-1.0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[tpbackend]\n{package} = {package}\n")
