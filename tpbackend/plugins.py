"""Find the passes, and order them."""

import importlib
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any, TypeVar

import pluggy

from . import hooks
from .fingerprints import live_digest, source_digest
from .hooks import Pass, Stage

T = TypeVar("T")

BUILT_IN = (
    "wait_insertion",
    "merge_collectives",
    "all_gather_matmul",
    "matmul_reduce_scatter",
    "matmul_all_reduce",
    "overlap_scheduling",
    "collective_inplacing",
)


@dataclass(frozen=True)
class Found:
    rewrite: Pass
    origin: str  # the package that supplies it, or the module that registered it
    source: str | None  # a digest of its code, if that can be read


@dataclass
class _Registry:
    passes: dict[str, Found] = field(default_factory=dict)
    in_use: bool = False  # code may have been compiled with these passes

    def change_to(self, passes: Iterable[Found]) -> None:
        self.passes = {found.rewrite.name: found for found in passes}
        if self.in_use:
            import torch

            self.in_use = False
            torch.compiler.reset()  # Dynamo would go on running what it has compiled


_registry = _Registry()


def register_pass(rewrite: T) -> T:
    """Add a pass to this process, without packaging it. Every rank must add the same passes.

    It takes a pass, or decorates a class that needs no arguments. It replaces what the calling module has registered
    under the same name, or from an earlier definition of the same class. Code that is already compiled compiles again.
    """
    origin = sys._getframe(1).f_globals.get("__name__", "__main__")
    new = Found(_checked(rewrite() if isinstance(rewrite, type) else rewrite, origin), origin, None)
    if not re.fullmatch(r"[^\s,]+", new.rewrite.name):
        raise ValueError(f"a pass's name must be one word, for TPBACKEND_PASSES to switch it, not {new.rewrite.name!r}")
    # Listed first, since importing a plugin may register passes too.
    packaged = list(_packaged())
    kept = [old for old in _registry.passes.values() if not _supersedes(new, old)]
    _refuse_clashes([*packaged, *kept, new])
    _registry.change_to([*kept, new])
    return rewrite


def unregister_pass(name: str) -> None:
    """Remove a pass that `register_pass` added."""
    if name not in _registry.passes:
        raise ValueError(f"register_pass has added no pass {name!r}; it has added {sorted(_registry.passes)}")
    _registry.change_to(found for other, found in _registry.passes.items() if other != name)


def _supersedes(new: Found, old: Found) -> bool:
    if new.origin != old.origin:
        return False
    # A cell that runs again makes new code, whereas classes from one loop or one factory share theirs.
    codes = [getattr(getattr(type(each.rewrite), "apply", None), "__code__", None) for each in (new, old)]
    redefined = repr(type(new.rewrite)) == repr(type(old.rewrite)) and codes[0] is not codes[1]
    return redefined or new.rewrite.name == old.rewrite.name


def _checked(rewrite: Any, origin: str) -> Pass:
    name, stage, apply = (getattr(rewrite, member, None) for member in ("name", "stage", "apply"))
    if not (isinstance(name, str) and isinstance(stage, Stage) and callable(apply)) or isinstance(rewrite, type):
        raise TypeError(
            f"{rewrite!r} of package {origin!r} must be an object with a name, a stage (a tpbackend.Stage) and apply()"
        )
    return rewrite


def _refuse_clashes(passes: Iterable[Found]) -> None:
    origins: dict[str, str] = {}
    for found in passes:
        if (name := found.rewrite.name) in origins:
            fix = "rename one, uninstall one, or drop its call of register_pass"
            raise ValueError(f"packages {origins[name]!r} and {found.origin!r} both define the pass {name!r}; {fix}")
        origins[name] = found.origin


def _manager() -> tuple[pluggy.PluginManager, dict[object, str]]:
    manager = pluggy.PluginManager("tpbackend")
    manager.add_hookspecs(hooks)
    origins: dict[object, str] = {importlib.import_module(f"tpbackend.passes.{name}"): "tpbackend" for name in BUILT_IN}
    for plugin in origins:
        manager.register(plugin)
    for entry in entry_points(group="tpbackend"):
        origin = entry.dist.name if entry.dist else entry.name
        culprit = f"the tpbackend plugin {entry.value!r} of package {origin!r}"
        try:
            if (plugin := entry.load()) not in origins:
                manager.register(plugin)
                manager.check_pending()
        except Exception as error:
            raise ImportError(f"{culprit} failed: {error!r}") from error
        origins[plugin] = origin
        if not manager.get_hookcallers(plugin):
            warnings.warn(f"{culprit} has no function tpbackend_passes marked with @tpbackend.hookimpl", stacklevel=1)
    return manager, origins


def _packaged() -> Iterator[Found]:
    manager, origins = _manager()
    for implementation in manager.hook.tpbackend_passes.get_hookimpls():
        origin = origins[implementation.plugin]
        try:
            passes = implementation.function()
        except Exception as error:
            raise RuntimeError(f"tpbackend_passes of package {origin!r} failed: {error!r}") from error
        if not isinstance(passes, list | tuple):
            raise TypeError(f"tpbackend_passes of package {origin!r} must return a list of passes, not {passes!r}")
        for rewrite in passes:
            # object, Protocol, ABC and the like are Python's own.
            owners = [owner.__module__ for owner in (*type(rewrite).__mro__, implementation.function)]
            digests = [source_digest(owner) for owner in owners if owner not in sys.stdlib_module_names]
            yield Found(_checked(rewrite, origin), origin, None if None in digests else str(digests))


def discover() -> list[Found]:
    """All passes by stage. Within one, the built-in passes come first and the others follow by name."""
    found = list(_packaged())
    found += [Found(each.rewrite, each.origin, live_digest(each.rewrite)) for each in _registry.passes.values()]
    _refuse_clashes(found)
    _registry.in_use = True

    def position(entry: Found) -> tuple[int, int, str]:
        name = entry.rewrite.name
        return entry.rewrite.stage, BUILT_IN.index(name) if name in BUILT_IN else len(BUILT_IN), name

    return sorted(found, key=position)
