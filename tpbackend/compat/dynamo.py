"""Dynamo: its graph breaks, its frames, and how to compile beside the code that it already holds."""

import contextlib
import copy
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import config, convert_frame, eval_frame, exc, pgo, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.symbolic_convert import InstructionTranslator

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Break(NamedTuple):
    message: str
    frames: list[tuple[str, int, str]]  # each a file, a line and a function, from the one being compiled in


def _as_break(message: object, stack: Any) -> Break:
    return Break(str(message), [(frame.filename, frame.lineno or 0, frame.name) for frame in stack])


def breaks() -> list[Break]:
    """The latest after which Dynamo went on tracing, the oldest first."""
    return [_as_break(each.reason, each.user_stack) for each in utils.graph_break_reasons[-256:] if each.user_stack]


def ending_break(module: fx.GraphModule) -> Break | None:
    reason = getattr(module, "compile_subgraph_reason", None)
    return _as_break(reason.reason, reason.user_stack) if reason and reason.graph_break and reason.user_stack else None


def traced_frame() -> tuple[CodeType | None, Mapping[str, Any]]:
    """The code that Dynamo is compiling, and its variables."""
    try:
        translator = InstructionTranslator.current_tx()
        return translator.f_code, translator.f_locals
    except (AttributeError, AssertionError):  # the backend was called directly
        return None, {}


def is_disabled() -> bool:
    return bool(config.disable) or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def calls_module(code: CodeType) -> bool:
    return code is _MODULE_CALL


def runs_hooks(stack: Sequence[CodeType]) -> bool:
    """Whether a module with hooks is called untraced, between the innermost of these frames and `torch.compile`."""
    for code in stack:
        if enters_compiled(code):
            break
        if code in _MODULE_CALL.co_consts:
            return True
    return False


def enters_compiled(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper" and code.co_filename == eval_frame.__file__


def starts_backward(code: CodeType) -> bool:
    return code is torch.autograd.graph._engine_run_backward.__code__


def unwrapped(module: Any) -> Any:
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


def stand_in_for(compiled: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Give `wrapper` what PyTorch looks for on a backend's result, but no mark by which Dynamo would unwrap it."""
    attributes = getattr(compiled, "__dict__", {})
    wrapper.__dict__.update({key: value for key, value in attributes.items() if not key.startswith("_torchdynamo")})
    return wrapper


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

    def __init__(self, trial: "Trial", original: Any, compiler: Compiler) -> None:
        whole = isinstance(getattr(original, "_torchdynamo_orig_backend", None), convert_frame.ConvertFrameAssert)
        hooks = Hooks()
        convert: Any = (
            convert_frame.convert_frame_assert(compiler) if whole else convert_frame.convert_frame(compiler, hooks)
        )
        self._trial = trial
        self._torchdynamo_orig_backend = convert_frame.catch_errors_wrapper(convert, hooks)

    def __call__(self, frame: Any, entries: Any, state: Any) -> Any:
        code, trial = frame.f_code, self._trial
        trial.unsupported.clear()
        unused = code in trial.fresh or not _debug_get_cache_entry_list(code)
        result = self._torchdynamo_orig_backend(frame, entries, state)
        if result.guarded_code:
            trial.guards.append(result.guarded_code.guard_manager)
        else:
            trial.skipped += trial.unsupported[:1]
            result.apply_to_code = result.apply_to_code and unused  # or the user's compiled code would be skipped too
        if unused:
            trial.fresh[code] = True
        return result


class Trial:
    """Meanwhile every `torch.compile` uses another backend. Afterwards Dynamo is as it was."""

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
                self.unsupported.append(_as_break(error.msg, error.real_stack))

        try:
            with (
                mock.patch.object(eval_frame, "_callback_from_stance", self._callback),
                mock.patch.object(exc.Unsupported, "add_to_stats", note),
                # Dynamo makes a size dynamic once it has seen it change, and must not learn that from a trial.
                mock.patch.object(pgo, "_CODE_STATE", copy.deepcopy(pgo.get_code_state())),
                config.patch(automatic_dynamic_local_pgo=False, automatic_dynamic_remote_pgo=False),
            ):
                yield
        finally:
            for reference in list(self.fresh.refs.values()):
                if code := reference():
                    reset_code(code)
            # An entry beside the user's cannot be removed. It never matches their backend, and one that is tied to
            # another object does not count towards their recompile limit.
            for guard in self.guards:
                guard.id_matched_objs = {"<tpbackend.explain>": weakref.ref(Trial)}
