"""Dynamo: its graph breaks and its frames."""

import os
from collections.abc import Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo import config, eval_frame, utils
from torch._dynamo.symbolic_convert import InstructionTranslator

_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Break(NamedTuple):
    message: str
    frames: list[tuple[str, int, str]]  # each a file, a line and a function, from the one being compiled in


def as_break(message: object, stack: Any) -> Break:
    return Break(str(message), [(frame.filename, frame.lineno or 0, frame.name) for frame in stack])


def breaks() -> list[Break]:
    """The latest graph breaks after which Dynamo went on tracing, the oldest first."""
    return [as_break(each.reason, each.user_stack) for each in utils.graph_break_reasons[-256:] if each.user_stack]


def ending_break(module: fx.GraphModule) -> Break | None:
    reason = getattr(module, "compile_subgraph_reason", None)
    return as_break(reason.reason, reason.user_stack) if reason and reason.graph_break and reason.user_stack else None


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


def runs_hooks(code: CodeType) -> bool:
    """Whether this is the inner function by which `nn.Module` calls a module that has hooks."""
    return code in _MODULE_CALL.co_consts


def enters_compiled(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper" and code.co_filename == eval_frame.__file__


def starts_backward(code: CodeType) -> bool:
    return code is torch.autograd.graph._engine_run_backward.__code__


def unwrapped(module: Any) -> Any:
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module
