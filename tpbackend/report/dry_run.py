"""Run a model once, and see which graphs run and which collectives run outside them."""

import contextlib
import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from ..compat import dispatch, inductor, other_backend
from ..compat.dynamo import unwrapped
from ..compat.fx import bytes_of
from ..compat.pending_inputs import compile_for_plain_inputs
from ..compat.tensors import map_tensors, tensors_in
from ..pipeline import direct_calls, standalone, store
from ..pipeline.records import FUSING_PASS, NO_PASS, Record
from ..pipeline.runner import Pipeline
from . import breaks, undoing
from .breaks import Stack
from .direct_rows import row_of
from .history import Compilation
from .rows import Row


class GraphRun(NamedTuple):
    compilation: Compilation
    record: Record
    module: nn.Module | None


class EagerCollective(NamedTuple):
    row: Row  # which has no name for its module yet
    module: nn.Module | None


class DryRun:
    """The passes rewrite each graph as they would for Inductor, but what runs is the graph as it came, node by node.

    So no code is generated, no workspace is made, and the tensors may be fake.
    """

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        Pipeline.configure(options)  # a wrong option is an error here, rather than inside Dynamo
        self._options = options or {}
        self._backend = other_backend.OtherBackend(self._compiler_for)
        self._undo = undoing.Undo()
        self._open_graphs: Counter[int] = Counter()  # how many graphs each thread is inside
        self._thread = threading.get_ident()
        self._stacks: dict[tuple[int, int], Stack] = {}  # where each autograd node was made, by thread and number
        self._phase = "forward"
        self.modules: list[nn.Module] = []
        self.backends: set[str] = set()
        self.compilations: list[Compilation] = []
        self.events: list[GraphRun | EagerCollective] = []
        self.differentiated = False
        self.skipped = self._backend.skipped

    def _compiler_for(self, region: other_backend.Region) -> other_backend.Compiler:
        theirs = region.options if region.backend in ("tpbackend", "inductor") else {}
        options = {**theirs, **self._options, "strict": False}
        if isinstance(theirs.get("passes"), Mapping):
            options["passes"] = {**theirs["passes"], **self._options.get("passes", {})}

        def compile_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            pipeline, rest = Pipeline.configure(options)
            pipeline, compilation = dataclasses.replace(pipeline, dry_run=True), Compilation.of(module)
            self.backends.add(region.backend)
            self.compilations.append(compilation)

            def compile_half(half: fx.GraphModule, rewrite: Callable[[], None]) -> Callable[..., Any]:
                original, records = standalone.copied(half), list[Record]()
                with store.collecting(compilation.program, records.append, dry_run=True):
                    rewrite()
                return lambda *arguments: self._run_graph(original, arguments, compilation, records)

            if pipeline.options.codegen == "eager":
                return inductor.compile_eagerly(module, inputs, pipeline, compile_half)
            settings = pipeline.added_to(inductor.settings_of(rest))
            return inductor.compile_without_codegen(module, inputs, settings, compile_half)

        return functools.partial(compile_for_plain_inputs, compile_graph)

    def _stacks_here(self) -> tuple[Stack, Stack]:
        """The live stack, and the stack of the forward call that this one belongs to."""
        live, node = breaks.live_stack(), dispatch.running_autograd_node()
        if node is None or live.module is not None:  # which a backward runs if it recomputes
            self._stacks.setdefault(_newest_node(), live)
            return live, live
        return live, self._stacks.get((threading.get_ident() if live.under_backward else self._thread, node), live)

    def _run_graph(
        self, graph: fx.GraphModule, arguments: Sequence[Any], compilation: Compilation, records: list[Record]
    ) -> Any:
        module = self._stacks_here()[1].module
        self.events += [GraphRun(compilation, record, module) for record in records]
        self._open_graphs[threading.get_ident()] += 1
        try:
            return graph.forward(*arguments)
        finally:
            self._open_graphs[threading.get_ident()] -= 1

    def _run_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = self._undo.run(operator, args, kwargs)
        if self._open_graphs[threading.get_ident()]:
            return result
        if found := dispatch.as_communication(operator, args, kwargs, result):
            live, forward = self._stacks_here()
            at = live.location if live.location.file else forward.location
            cause = breaks.why_eager(live, forward, self.skipped)
            what = (self._phase, found.kind, 1, found.group.group_name, found.group.size(), bytes_of(found.tensors))
            reason = f"it runs outside any graph, because of {cause.text}" if cause.is_break else cause.text
            fix = cause.fix if found.kind in FUSING_PASS else NO_PASS
            outcome = ("outside", (), reason, fix, cause.text if cause.is_break else "")
            row = Row(*what, False, "", at.file, at.line, at.code, *outcome)
            self.events.append(EagerCollective(row, forward.module))
        elif op := direct_calls.call_of(operator, args):
            live, forward = self._stacks_here()
            entry = direct_calls.entry_for(op, forward.location if forward.location.file else live.location)
            self.events.append(EagerCollective(row_of(self._phase, entry), forward.module))
        elif _newest_node() not in self._stacks:
            self._stacks_here()  # which notes where the new autograd node was made
        return result

    def run(self, model: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        held, given = undoing.reached(model, objects=False), undoing.reached((inputs, keywords), objects=True)
        self.modules = [each for each in (*held, *given) if isinstance(each, nn.Module)]
        tensors = [each for each in (*held, *given) if isinstance(each, torch.Tensor)]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has lazy modules, which explain would initialise; run it once first")
        fake_mode = dispatch.fake_mode_of(tensors) or contextlib.nullcontext()
        if not any(other_backend.is_compiled(each) or unwrapped(each) is not each for each in (*held, *self.modules)):
            model = torch.compile(model, backend="tpbackend")

        with self._undo as undo:
            undo.keep_random_state(tensors)
            undo.keep_values([*held, *given])
            # A kernel of the user's may write to these without saying so.
            for tensor in (*tensors_in((inputs, keywords)), *(b for m in self.modules for b in m.buffers(False))):
                if not isinstance(tensor, nn.Parameter):
                    undo.keep_memory(tensor)
            with fake_mode, self._backend.running():
                inputs, keywords = _cut_off((inputs, keywords))
                first = dispatch.newest_autograd_node() + 1
                with dispatch.Watcher(self._run_operator):
                    self._backward(model(*inputs, **keywords), first)

    def _backward(self, result: Any, first: int) -> None:
        """FSDP, DDP and reentrant checkpoints need `backward`, and do not work under `autograd.grad`."""
        found = undoing.reached(result, objects=True)
        outputs = [each for each in found if isinstance(each, torch.Tensor) and each.grad_fn is not None]
        if not outputs or not torch.is_grad_enabled():
            return
        seen, pending, shared = set(), [output.grad_fn for output in outputs], False
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
                if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                    self._undo.keep_gradient(leaf)
                else:
                    shared |= dispatch.number_of(node) < first  # the user's own backward will need it
        self._phase, self.differentiated = "backward", True
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs], retain_graph=shared)


def _newest_node() -> tuple[int, int]:
    return threading.get_ident(), dispatch.newest_autograd_node()


def _cut_off(tree: Any) -> Any:
    """With copies of the tensors that have a history, which the backward must not follow."""
    copies: dict[int, torch.Tensor] = {}

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.grad_fn is not None and id(tensor) not in copies:
            copies[id(tensor)] = copy = tensor.detach().requires_grad_().clone()
            vars(copy).update({name: mark for name, mark in vars(tensor).items() if name.startswith("_dynamo")})
        return copies.get(id(tensor), tensor)

    return map_tensors(cut, tree) if any(tensor.grad_fn for tensor in tensors_in(tree)) else tree
