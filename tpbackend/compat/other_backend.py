"""Compile with another backend for a while, beside the code that Dynamo already holds. Only `explain` loads this."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import config, eval_frame, exc, pgo, utils
from torch._dynamo.convert_frame import ConvertFrameAssert, catch_errors_wrapper, convert_frame, convert_frame_assert
from torch._dynamo.hooks import Hooks
from torch._functorch import config as aot_config

from .dynamo import Break, as_break, enters_compiled

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


class Region(NamedTuple):
    """What was given to one call of `torch.compile`."""

    backend: str
    options: dict[str, Any]


def _region(callback: Any) -> Region:
    while inner := getattr(callback, "_torchdynamo_orig_backend", None):
        callback = inner
    if isinstance(callback, torch._TorchCompileInductorWrapper):
        return Region("inductor", dict(callback.config))
    arguments = getattr(callback, "kwargs", {})
    options = {**({"mode": arguments["mode"]} if "mode" in arguments else {}), **arguments.get("options", {})}
    return Region(str(getattr(callback, "compiler_name", getattr(callback, "__name__", "another backend"))), options)


def is_compiled(value: object) -> bool:
    """Whether it is a result of `torch.compile`, or a module whose call or `forward` is."""
    if isinstance(value, torch.nn.Module):
        return is_compiled(value.forward) or getattr(value, "_compiled_call_impl", None) is not None
    code = getattr(getattr(value, "__func__", value), "__code__", None)
    return isinstance(code, CodeType) and enters_compiled(code)


class _Callback:
    """Compiles frames as a user's callback would, but with another backend."""

    def __init__(self, owner: "OtherBackend", original: Any, compiler: Compiler) -> None:
        fullgraph = isinstance(getattr(original, "_torchdynamo_orig_backend", None), ConvertFrameAssert)
        hooks = Hooks()
        convert: Any = convert_frame_assert(compiler) if fullgraph else convert_frame(compiler, hooks)
        self._owner = owner
        self._torchdynamo_orig_backend = catch_errors_wrapper(convert, hooks)

    def __call__(self, frame: Any, entries: Any, state: Any) -> Any:
        code, owner = frame.f_code, self._owner
        owner.unsupported.clear()
        unused = code in owner.fresh or not _debug_get_cache_entry_list(code)
        result = self._torchdynamo_orig_backend(frame, entries, state)
        if result.guarded_code:
            owner.guards.append(result.guarded_code.guard_manager)
        else:
            owner.skipped += owner.unsupported[:1]
            result.apply_to_code = result.apply_to_code and unused  # or the user's compiled code would be skipped too
        if unused:
            owner.fresh[code] = True
        return result


class OtherBackend:
    """Inside `running`, every `torch.compile` uses another backend, uncached. Afterwards Dynamo is as it was."""

    def __init__(self, compiler_for: Callable[[Region], Compiler]) -> None:
        self._compiler_for = compiler_for
        self._callbacks: list[tuple[Region, Compiler]] = []
        self.fresh = utils.ExactWeakKeyDictionary()  # code that had no compiled version before
        self.guards: list[Any] = []
        self.unsupported: list[Break] = []  # what Dynamo has met in the function at hand
        self.skipped: list[Break] = []  # why Dynamo gave up on whole functions

    def _callback(self, original: Any) -> Any:
        if original is None or original is False or isinstance(original, _Callback):
            return original
        region = _region(original)
        # Layers share compiled code only if their backends are equal.
        compiler = next((compiler for other, compiler in self._callbacks if other == region), None)
        if compiler is None:
            self._callbacks.append((region, compiler := self._compiler_for(region)))
        return _Callback(self, original, compiler)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        count = exc.Unsupported.add_to_stats

        def note(error: Any, *args: Any, **kwargs: Any) -> None:
            """Dynamo keeps no record of why it skips a function."""
            count(error, *args, **kwargs)
            if error.real_stack:
                self.unsupported.append(as_break(error.msg, error.real_stack))

        try:
            with (
                mock.patch.object(eval_frame, "_callback_from_stance", self._callback),
                mock.patch.object(exc.Unsupported, "add_to_stats", note),
                # Dynamo makes a size dynamic once it has seen it change, and must not learn that from a dry run.
                mock.patch.object(pgo, "_CODE_STATE", copy.deepcopy(pgo.get_code_state())),
                config.patch(automatic_dynamic_local_pgo=False, automatic_dynamic_remote_pgo=False),
                aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
            ):
                yield
        finally:
            for reference in list(self.fresh.refs.values()):
                if code := reference():
                    reset_code(code)
            # An entry beside the user's cannot be removed. It never matches their backend, and one that is tied to
            # another object does not count towards their recompile limit.
            for guard in self.guards:
                guard.id_matched_objs = {"<tpbackend.explain>": weakref.ref(OtherBackend)}
