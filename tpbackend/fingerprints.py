"""Digest the code of a pass for the cache key: from its package's files, or from the objects themselves."""

import copyreg
import dis
import functools
import hashlib
import logging
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MOST_OBJECTS = 100_000
# Through these, code reads what no digest of it shows.
_OPEN_ENDED_BUILTINS = frozenset({"__import__", "eval", "exec", "globals", "input", "open"})
_OPEN_ENDED_MODULES = frozenset({"_io", "importlib", "io", "os", "pathlib", "posix", "random", "sys"})
# What Python keeps in a namespace for its own use.
_BOOKKEEPING = frozenset(
    {"_abc_impl", "__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "__warningregistry__"}
    | {"__annotations__", "__annotate_func__", "__annotations_cache__", "__dataclass_fields__", "__dataclass_params__"}
    | {"__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__"}
)

log = logging.getLogger(__name__)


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


def live_digest(rewrite: Any) -> str | None:
    """A digest of a pass and of all the code and values that it refers to, as they are now. None if some are opaque.

    A notebook has no file, and a script's file does not show what the script has computed or been told.
    """
    try:
        return hashlib.sha256(f"{sys.version} {_Walk().text(rewrite)}".encode()).hexdigest()
    except Exception as error:  # from objects of any kind, which may also nest too deeply
        log.info("Inductor's cache is off, since its key cannot cover pass %r: %s", rewrite.name, error)
        return None


def _library(module_name: str | None) -> str | None:
    """What stands for the code of an installed module. None for the user's own, which may change meanwhile."""
    top = (module_name or "").partition(".")[0]
    if top in ("torch", "tpbackend") or top in sys.builtin_module_names:
        return top  # the key covers their versions already
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if file is None or top in ("__main__", "__mp_main__"):
        return None
    if any(map(Path(file).is_relative_to, [*site.getsitepackages(), site.getusersitepackages()])):
        return source_digest(top)
    return top if top in sys.stdlib_module_names and Path(file).is_relative_to(sysconfig.get_path("stdlib")) else None


def _library_name(value: Any, module_name: str | None, name: str) -> str | None:
    """Names `value` if a library defines it once and for all, and did not make it out of what a user passed in."""
    library = _library(module_name)
    owner: Any = sys.modules.get(module_name or "")
    for part in name.split("."):
        owner = getattr(owner, part, None)
    return f"{library}:{module_name}.{name}" if library and owner is value else None


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _outside_names(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """The globals that a function reads, and the modules that it imports as it runs."""
    for code in _codes(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            name = step.argval
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                if name in function.__globals__:
                    yield name, function.__globals__[name]
                elif name in _OPEN_ENDED_BUILTINS:
                    raise ValueError(f"{function.__qualname__} uses {name}")
            elif step.opname == "IMPORT_NAME":
                level, members = steps[index - 2].argval, steps[index - 1].argval
                module = None if level else sys.modules.get(name)
                if module is None or not all(hasattr(module, member) for member in members or ()):
                    raise ValueError(f"{function.__qualname__} imports from {'.' * level}{name} as it runs")
                yield name, module if members else sys.modules[name.partition(".")[0]]


class _Walk:
    """Writes objects out as text that is equal between processes, and differs wherever their behaviour could."""

    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, object]] = {}  # it holds each object, so that no other takes its id
        self.count = 0

    def text(self, value: Any) -> str:
        self.count += 1
        if self.count > _MOST_OBJECTS:
            raise ValueError(f"it refers to more than {_MOST_OBJECTS:,} objects")
        kind = type(value)
        if kind in (int, float, complex, bool, str, bytes, types.NoneType, types.EllipsisType):
            return repr(value)
        if kind in (tuple, frozenset):
            return self._collection(value)
        if name := self._name(value):
            return f"<{name}>"
        if id(value) in self.seen:
            return f"#{self.seen[id(value)][0]}"
        number = len(self.seen)
        self.seen[id(value)] = number, value
        return f"#{number}={self._collection(value) if kind in (list, set) else self.text(self._parts(value))}"

    def _collection(self, values: Any) -> str:
        # Objects are numbered as they are met, and a set's own order differs between processes.
        ordered = sorted(values, key=self._preview) if isinstance(values, set | frozenset) else values
        return f"{type(values).__name__}({', '.join([self.text(each) for each in ordered])})"

    def _preview(self, value: Any) -> str:
        """The text of `value`, without counting the objects in it as met."""
        met, text = len(self.seen), self.text(value)
        while len(self.seen) > met:
            self.seen.popitem()
        return text

    def _name(self, value: Any) -> str | None:
        from .compat.fx import operator_name

        if operator := operator_name(value):
            return operator
        if isinstance(value, types.ModuleType):
            home = name = value.__name__
        elif isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
            home, name = value.__module__, value.__qualname__
        else:
            home, name = type(value).__module__, type(value).__name__
        if str(home).partition(".")[0] in _OPEN_ENDED_MODULES:
            raise ValueError(f"it uses {name}")
        if isinstance(value, logging.Logger):
            return "logger"
        if isinstance(value, types.ModuleType):
            return (library := _library(name)) and f"{library}:{name}"
        if isinstance(value, type) and home == "builtins":
            return name
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
            return _library_name(value, home, name) or _library_name(value, home, value.__name__)
        return None

    def _parts(self, value: Any) -> tuple[object, ...]:
        import torch

        if type(value) in (dict, types.MappingProxyType):
            return "dict", *value.items()
        if isinstance(value, types.FunctionType):
            library = _library(value.__globals__.get("__name__"))
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            given = value.__defaults__, value.__kwdefaults__, vars(value)
            return "function", value.__code__, given, closure, library or dict(_outside_names(value))
        if isinstance(value, types.CodeType):  # without its file and lines, which differ each time that a cell runs
            arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
            names = value.co_name, value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
            return "code", value.co_code, value.co_exceptiontable, value.co_consts, arguments, names
        if isinstance(value, type | types.ModuleType):
            members = {name: member for name, member in vars(value).items() if name not in _BOOKKEEPING}
            return "namespace", value.__name__, type(value), getattr(value, "__bases__", ()), members
        if isinstance(value, types.MethodType):
            return "method", value.__func__, value.__self__
        if isinstance(value, property):
            return type(value), value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return type(value), value.func
        if "__wrapped__" in dir(value):  # a static method, a cached function and the like
            return type(value), value.__wrapped__, getattr(value, "__dict__", None)
        if isinstance(value, torch.Tensor):
            raise ValueError("it refers to a tensor")
        if isinstance(value, torch.dtype):
            return "dtype", str(value)
        # What pickle would store. It fails for an object with state that Python cannot see.
        reduced = (copyreg.dispatch_table.get(type(value)) or (lambda each: each.__reduce_ex__(4)))(value)
        if isinstance(reduced, str):
            if not _library(type(value).__module__):
                raise ValueError(f"{reduced} does not show its state")
            return type(value), reduced
        items = [list(each or ()) for each in reduced[3:5]]
        return type(value), *reduced[:3], *items, getattr(value, "__dict__", None)
