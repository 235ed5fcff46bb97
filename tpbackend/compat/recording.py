"""Record a function as the functional ATen graph that aot_autograd would make of it, many times faster.

It runs on real tensors, which is what saves the time, and gives each node a fake copy of its value.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._logging._internal import trace_log
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .distributed import c10d
from .tensors import Intercepted, storage_of

aten = torch.ops.aten
_torch: Any = torch  # its stubs lack functionalization

Function = Callable[..., list[torch.Tensor]]

_DATA_DEPENDENT = frozenset({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
_FAKE_MODE = FakeTensorMode(shape_env=ShapeEnv())


def run_kernel(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An active mode sees the operators that the CPU kernel calls, and not this one."""
    return target.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def each_tensor(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Map over an operator's arguments or results. pytree is too slow for this."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, list | tuple):
        parts = [each_tensor(function, part) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    return {key: each_tensor(function, part) for key, part in tree.items()} if isinstance(tree, dict) else tree


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Keep graphs out of the trace that tlparse reads. pytest listens to it too, and printing them is slow."""
    handlers, trace_log.handlers = trace_log.handlers, []
    try:
        yield
    finally:
        trace_log.handlers = handlers


class _Recorder:
    def __init__(self, inputs: Sequence[torch.Tensor], decompositions: Mapping[Any, Callable[..., Any]]) -> None:
        self.graph, self.decompositions, self.mode = fx.Graph(), decompositions, Intercepted(self._call)
        self.constants: dict[str, torch.Tensor] = {}
        self.values: dict[fx.Node, Any] = {}
        self._nodes: dict[int, fx.Node] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}
        for index, tensor in enumerate(inputs):
            self._bind(self.graph.placeholder(f"arg{index}_1"), tensor)

    def _bind(self, node: fx.Node, value: Any) -> None:
        self.values[node] = value
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for index, part in enumerate(value):
                self._bind(self.graph.call_function(operator.getitem, (node, index)), part)

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            name = f"_tensor_constant{len(self.constants)}"
            self.constants[name] = tensor
            self._bind(self.graph.get_attr(name), tensor)
        return self._nodes[id(tensor)]

    def fake(self, tensor: torch.Tensor) -> FakeTensor:
        if (key := storage_of(tensor)) not in self._storages:
            self._storages[key] = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device="meta")
        meta = tensor.new_empty(0, device="meta")
        meta.set_(self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        return FakeTensor(_FAKE_MODE, meta, tensor.device)

    def _stand_in(self, target: Any, args: Any, kwargs: Any) -> Any:
        """A result of the right shape from an operator that may need peers."""
        if target is c10d.wait_tensor.default:
            return args[0].clone()
        args, kwargs = each_tensor(self.fake, (args, kwargs))
        with _FAKE_MODE:
            result = target(*args, **kwargs)
        return each_tensor(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).fill_(1), result)

    def _call(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in self.decompositions:
            with self.mode:
                if (result := self.decompositions[target](*args, **kwargs)) is not NotImplemented:
                    return result
        if target is aten.lift_fresh.default:
            target = aten.lift_fresh_copy.default
        if not _DATA_DEPENDENT.isdisjoint(target.tags) and not _indexes_by_position(target, args):
            raise ValueError(f"the result of {target} depends on a tensor's values, so it cannot be recorded")
        is_local = target.namespace in ("aten", "prims")
        result = target(*args, **kwargs) if is_local else self._stand_in(target, args, kwargs)
        args, kwargs = each_tensor(self.node_of, (args, kwargs))
        self._bind(self.graph.create_node("call_function", target, args, kwargs, target._opname), result)
        return result


def _indexes_by_position(target: Any, args: Any) -> bool:
    return target is aten.index.Tensor and all(index is None or index.itemsize > 1 for index in args[1])


def _functional(function: Function, learning: Sequence[bool], *inputs: torch.Tensor) -> list[torch.Tensor]:
    """Its only writes are last copies into its inputs. Unlike `torch.func.functionalize`, it lies below autograd."""
    wrapped = [_torch._to_functional_tensor(x).requires_grad_(flag) for x, flag in zip(inputs, learning, strict=True)]

    def unwrap(tensor: torch.Tensor) -> torch.Tensor:
        if not _torch._is_functional_tensor(tensor):
            return tensor
        _torch._sync(tensor)
        return _torch._from_functional_tensor(tensor)

    with contextlib.ExitStack() as undo, torch.set_grad_enabled(any(learning)):
        _torch._enable_functionalization(reapply_views=True)
        undo.callback(_torch._disable_functionalization)
        outputs = each_tensor(unwrap, function(*wrapped))
        if any(map(_torch._functionalize_has_metadata_mutation, wrapped)):
            raise ValueError("the function changes the shape or the strides of an input")
        written = {i: unwrap(x) for i, x in enumerate(wrapped) if _torch._functionalize_has_data_mutation(x)}
    for index, value in written.items():
        inputs[index].copy_(value)
    return outputs


def _has_effect(node: fx.Node) -> bool:
    is_local = node.target is operator.getitem or getattr(node.target, "namespace", "aten") in ("aten", "prims")
    return node.is_impure() or not is_local


def record(function: Function, inputs: Sequence[torch.Tensor], *, for_inductor: bool, dynamic: bool) -> fx.GraphModule:
    """Only `make_fx` can give `dynamic` sizes. The module's `forward` is not to be called."""
    from torch._inductor.decomposition import select_decomp_table

    decompositions = select_decomp_table() if for_inductor else {}
    run = functools.partial(_functional, function, [x.requires_grad for x in inputs])
    inputs = [x.detach().clone() for x in inputs]
    if dynamic:
        module = make_fx(lambda *each: run(*each), decompositions, "symbolic", _allow_non_fake_inputs=True)(*inputs)
        graph, root = module.graph, module
        graph.eliminate_dead_code(_has_effect)
    else:
        recorder = _Recorder(inputs, decompositions)
        with recorder.mode, enable_python_dispatcher():
            outputs = run(*inputs)
        graph, root = recorder.graph, recorder.constants  # type: ignore[assignment]
        graph.output(tuple(each_tensor(recorder.node_of, outputs)))
        for node in reversed(graph.nodes):
            if not (node.users or _has_effect(node)):
                graph.erase_node(node)
            elif node in recorder.values:
                node.meta["val"] = each_tensor(recorder.fake, recorder.values[node])
    if for_inductor:
        for node in [node for node in graph.nodes if node.target is aten.view.default]:
            node.target = aten.reshape.default
    return _Uncompiled(root, graph)


class _Uncompiled(fx.GraphModule):
    def recompile(self) -> Any:
        """Generating Python takes longer than recording."""


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return _Uncompiled(module, graph)
