"""Find the passes and the operators, and order the passes."""

import functools
import hashlib
import importlib
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import pluggy
import torch

from ..ops.declaration import FusedOp
from ..ops.dispatch import register
from . import hooks
from .hooks import Pass, Stage

T = TypeVar("T")


@dataclass(frozen=True)
class Installed:
    rewrite: Pass
    origin: str  # the package that supplies it, or the module that registered it
    source: str | None = None  # a digest of its code, if that can be read

    def __post_init__(self) -> None:
        name, stage, apply = (getattr(self.rewrite, member, None) for member in ("name", "stage", "apply"))
        complete = isinstance(name, str) and isinstance(stage, Stage) and callable(apply)
        if isinstance(self.rewrite, type) or not complete:
            what = "an object with a name, a stage (a tpbackend.Stage) and apply()"
            raise TypeError(f"{self.rewrite!r} of package {self.origin!r} must be {what}")

    @property
    def switch(self) -> str | None:
        return getattr(self.rewrite, "switch", self.rewrite.name)


@dataclass
class _Registry:
    passes: dict[str, Installed] = field(default_factory=dict)
    in_use: bool = False  # code may have been compiled with these passes

    def change_to(self, passes: Iterable[Installed]) -> None:
        self.passes = {each.rewrite.name: each for each in passes}
        if self.in_use:
            self.in_use = False
            torch.compiler.reset()  # Dynamo would go on running what it has compiled


_registry = _Registry()


def register_pass(rewrite: T) -> T:
    """Add a pass to this process, without packaging it. Every rank must add the same passes.

    It takes a pass, or decorates a class that needs no arguments. It replaces what the calling module has registered
    under the same name, or from an earlier definition of the same class. Code that is already compiled compiles again.
    """
    origin = sys._getframe(1).f_globals.get("__name__", "__main__")
    new = Installed(rewrite() if isinstance(rewrite, type) else rewrite, origin)  # type: ignore[arg-type]
    if not re.fullmatch(r"[^\s,]+", new.rewrite.name):
        raise ValueError(f"a pass's name must be one word, for TPBACKEND_PASSES to switch it, not {new.rewrite.name!r}")
    packaged = list(_packaged())  # first, since importing a plugin may register passes too
    kept = [old for old in _registry.passes.values() if not _supersedes(new, old)]
    _refuse_clashes([*packaged, *kept, new])
    _registry.change_to([*kept, new])
    return rewrite


def unregister_pass(name: str) -> None:
    """Remove a pass that `register_pass` added."""
    if name not in _registry.passes:
        raise ValueError(f"register_pass has added no pass {name!r}; it has added {sorted(_registry.passes)}")
    _registry.change_to(each for other, each in _registry.passes.items() if other != name)


def _supersedes(new: Installed, old: Installed) -> bool:
    # A notebook cell that runs again makes new code, whereas classes from one loop or one factory share theirs.
    codes = [getattr(getattr(type(each.rewrite), "apply", None), "__code__", None) for each in (new, old)]
    redefined = repr(type(new.rewrite)) == repr(type(old.rewrite)) and codes[0] is not codes[1]
    return new.origin == old.origin and (redefined or new.rewrite.name == old.rewrite.name)


def _refuse_clashes(passes: Iterable[Installed]) -> None:
    origins: dict[str, str] = {}
    for each in passes:
        if (name := each.rewrite.name) in origins:
            fix = "rename one, uninstall one, or drop its call of register_pass"
            raise ValueError(f"packages {origins[name]!r} and {each.origin!r} both define the pass {name!r}; {fix}")
        origins[name] = each.origin


@functools.cache
def source_digest(package: str) -> str | None:
    """Of the package's Python files, and taken once: a later edit does not change the code that this process runs."""
    top = sys.modules.get(package)
    roots = [Path(folder) for folder in getattr(top, "__path__", ())]
    # In a checkout, our own passes and kernels are behind symbolic links, which rglob does not follow.
    roots += [link for root in roots for link in sorted(root.iterdir()) if link.is_symlink() and link.is_dir()]
    files = [file for root in roots for file in root.rglob("*.py")] or [Path(getattr(top, "__file__", "") or "")]
    if not all(file.is_file() for file in files):
        return None
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(file.read_bytes()).digest() for file in files))).hexdigest()


def _manager() -> tuple[pluggy.PluginManager, dict[object, str]]:
    manager, built_in = pluggy.PluginManager("tpbackend"), importlib.import_module("tpbackend.passes")
    manager.add_hookspecs(hooks)
    manager.register(built_in)
    origins: dict[object, str] = {built_in: "tpbackend"}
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


def _answers(hook: Any, origins: dict[object, str]) -> Iterator[tuple[Any, Any, str]]:
    """Each entry of the lists that a hook's implementations return, with that function and its package."""
    for implementation in hook.get_hookimpls():
        origin = origins[implementation.plugin]
        try:
            answer = implementation.function()
        except Exception as error:
            raise RuntimeError(f"{hook.name} of package {origin!r} failed: {error!r}") from error
        if not isinstance(answer, list | tuple):
            raise TypeError(f"{hook.name} of package {origin!r} must return a list, not {answer!r}")
        yield from ((each, implementation.function, origin) for each in answer)


def _packaged() -> Iterator[Installed]:
    """The passes of all installed packages, whose operators this also registers."""
    manager, origins = _manager()
    for kind, _, origin in _answers(manager.hook.tpbackend_ops, origins):
        if not (isinstance(kind, type) and issubclass(kind, FusedOp) and str(getattr(kind, "name", "")).isidentifier()):
            raise TypeError(f"{kind!r} of package {origin!r} must be a subclass of tpbackend.ops.FusedOp with a name")
        register(kind)
    for rewrite, function, origin in _answers(manager.hook.tpbackend_passes, origins):
        # object, Protocol, ABC and the like are Python's own.
        owners = [owner.__module__.partition(".")[0] for owner in (*type(rewrite).__mro__, function)]
        digests = [source_digest(owner) for owner in owners if owner not in sys.stdlib_module_names]
        yield Installed(rewrite, origin, None if None in digests else str(digests))


def discover() -> list[Installed]:
    """All passes by stage. Within one, the built-in passes come first and the others follow by name."""
    passes = [*_packaged(), *_registry.passes.values()]
    _refuse_clashes(passes)
    _registry.in_use = True
    passes.sort(key=lambda each: (each.rewrite.stage, "" if each.origin == "tpbackend" else each.rewrite.name))
    return passes


def switches(passes: Iterable[Installed]) -> list[str]:
    return list(dict.fromkeys(filter(None, (each.switch for each in passes))))
