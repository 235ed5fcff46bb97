"""Find the passes, order them, and fingerprint their source."""

import functools
import hashlib
import importlib
import sys
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import pluggy

from . import hooks
from .hooks import Pass, Stage

BUILT_IN = (
    "wait_insertion",
    "merge_collectives",
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "matmul_all_reduce",
    "collective_inplacing",
)


@dataclass(frozen=True)
class Found:
    rewrite: Pass
    origin: str  # the package that supplies it
    source: str | None  # a digest of its code, if that is in files


def source_digest(module_name: str) -> str | None:
    """A digest of all the Python files of a module's top-level package, so that helpers count too."""
    return _package_digest(module_name.partition(".")[0])


@functools.cache
def _package_digest(package: str) -> str | None:
    """Taken once, soon after the import: a later edit does not change the code that this process runs."""
    top = sys.modules.get(package)
    roots = [Path(folder) for folder in getattr(top, "__path__", ())]
    # In a checkout, our own passes and kernels are behind symbolic links, which rglob does not follow.
    roots += [link for root in roots for link in sorted(root.iterdir()) if link.is_symlink() and link.is_dir()]
    files = [file for root in roots for file in sorted(root.rglob("*.py"))] or [
        Path(getattr(top, "__file__", "") or "")
    ]
    if not all(file.is_file() for file in files):
        return None
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(file.read_bytes()).digest() for file in files))).hexdigest()


def _manager() -> tuple[pluggy.PluginManager, dict[object, str]]:
    manager = pluggy.PluginManager("tpbackend")
    manager.add_hookspecs(hooks)
    origins: dict[object, str] = {importlib.import_module(f"tpbackend.passes.{name}"): "tpbackend" for name in BUILT_IN}
    for entry in entry_points(group="tpbackend"):
        origin = entry.dist.name if entry.dist else entry.name
        try:
            origins[entry.load()] = origin
        except Exception as error:
            raise ImportError(
                f"the tpbackend plugin {entry.value!r} of package {origin!r} failed: {error!r}"
            ) from error
    for plugin in origins:
        manager.register(plugin)
    manager.check_pending()
    return manager, origins


def discover() -> list[Found]:
    """All passes by stage. Within one, the built-in passes come first and the others follow by name."""
    manager, origins = _manager()
    found: dict[str, Found] = {}
    for implementation in manager.hook.tpbackend_passes.get_hookimpls():
        origin = origins[implementation.plugin]
        passes = implementation.function()
        if not isinstance(passes, list | tuple):
            raise TypeError(f"tpbackend_passes of package {origin!r} must return a list of passes, not {passes!r}")
        for rewrite in passes:
            name, stage, apply = (getattr(rewrite, member, None) for member in ("name", "stage", "apply"))
            if not (isinstance(name, str) and isinstance(stage, Stage) and callable(apply)) or isinstance(
                rewrite, type
            ):
                raise TypeError(f"{rewrite!r} of package {origin!r} must be an object with a name, a stage and apply()")
            if name in found:
                raise ValueError(f"packages {found[name].origin!r} and {origin!r} both define the pass {name!r}")
            # object, Protocol, ABC and the like are Python's own.
            owners = [owner.__module__ for owner in (*type(rewrite).__mro__, implementation.function)]
            digests = [source_digest(owner) for owner in owners if owner not in sys.stdlib_module_names]
            found[name] = Found(rewrite, origin, None if None in digests else str(digests))

    def position(entry: Found) -> tuple[int, int, str]:
        name = entry.rewrite.name
        return entry.rewrite.stage, BUILT_IN.index(name) if name in BUILT_IN else len(BUILT_IN), name

    return sorted(found.values(), key=position)
