"""Trace a graph again, down to functional ATen operators."""

import copy
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts, ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from .distributed import c10d, functional_form
from .tensors import map_tensors, tensors_in

_torch: Any = torch  # its stubs lack the queries of functionalization

# What torch.export leaves for a `no_grad` or an `autocast` block.
_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")

wraps_tensors = is_traceable_wrapper_subclass


def checks_inputs(node: fx.Node) -> bool:
    """Whether this is the call with which an exported module refuses inputs of other shapes."""
    return node.op == "call_module" and node.target == "_guards_fn"


def example_of(node: fx.Node) -> Any:
    """Of an input or an attribute."""
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta.get("val")


def _fake_modes(nodes: Iterable[fx.Node]) -> set[FakeTensorMode | None]:
    return {getattr(value, "fake_mode", None) for value in tensors_in([node.meta.get("val") for node in nodes])}


def _is_lowered(node: fx.Node) -> bool:
    if isinstance(target := node.target, OpOverload):
        returns_tensors = any("Tensor" in str(result.type) for result in target._schema.returns)
        composite = target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        above_autograd = composite or target.namespace == "_c10d_functional_autograd"
        return not returns_tensors or ("val" in node.meta and not above_autograd)
    if node.op == "get_attr":
        return "val" in node.meta or not isinstance(example_of(node), torch.Tensor)
    if node.op == "call_function" and node.users and not isinstance(target, torch._ops.HigherOrderOperator):
        is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
        return "val" in node.meta and (target is operator.getitem or not is_tensor)
    return node.op != "call_method" and getattr(target, "__name__", None) not in _REGIONS


def is_lowered(graphs: Iterable[fx.Graph]) -> bool:
    """Whether these hold only operators from below autograd, with fake values that can be computed with."""
    nodes = [node for graph in graphs for node in graph.nodes]
    modes = _fake_modes(nodes)
    return len(modes) <= 1 and None not in modes and all(map(_is_lowered, nodes))


class _Replay(PropagateUnbackedSymInts):
    def call_module(self, target: Any, args: Any, kwargs: Any) -> None:
        """Skip the check of the inputs, which would leave no trace."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Functionalization refuses the collectives that write to an argument."""
        if (functional := functional_form(target)) is None:
            return super().call_function(target, args, kwargs)
        kwargs = dict(kwargs)
        buffers = kwargs.pop("out", args[0])
        for buffer, result in zip(tree_leaves(buffers), tree_leaves(functional(*args, **kwargs)), strict=True):
            buffer.copy_(c10d.wait_tensor(result).view(buffer.shape))
        return buffers


def _fake_examples(sources: list[fx.Node]) -> tuple[FakeTensorMode, list[Any]]:
    """In the graph's own mode, which knows its symbolic sizes. Tracing real tensors gives each another mode."""
    modes = _fake_modes(sources)
    shared = modes.pop() if len(modes) == 1 else None
    mode = shared if shared and shared.shape_env else FakeTensorMode(shape_env=ShapeEnv())

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor) and tensor.fake_mode is mode:
            return tensor.detach()
        shape, strides = tensor.shape, tensor.stride()
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)

    with mode:
        return mode, [map_tensors(fake, example_of(node)) for node in sources]


def retraced(module: fx.GraphModule) -> fx.GraphModule:
    """A module with the same inputs, outputs and attributes. Its only writes are last copies into its inputs."""
    attributes: dict[Any, fx.Node] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(example_of(node), torch.Tensor):
            attributes.setdefault(node.target, node)
    sources = [*module.graph.find_nodes(op="placeholder"), *attributes.values()]

    def run(*values: Any) -> Any:
        known = dict(zip(sources, values, strict=True))
        for node in module.graph.find_nodes(op="get_attr"):
            if node.target in attributes:
                known[node] = known[attributes[node.target]]
        outputs = _Replay(module).run(initial_env=known, enable_io_processing=False)
        written = {}
        for index, value in enumerate(values):
            if isinstance(value, FunctionalTensor):
                if _torch._functionalize_has_metadata_mutation(value.elem):
                    raise ValueError(f"the graph changes the shape or strides of its input {sources[index].name}")
                if _torch._functionalize_has_data_mutation(value.elem):
                    written[index] = value
        return outputs, written

    def run_and_write_back(*values: Any) -> Any:
        outputs, written = dispatch_functionalize(run, FunctionalTensorMode())(*values)
        for index, value in written.items():
            values[index].copy_(value)
        return outputs

    mode, examples = _fake_examples(sources)
    with mode, enable_python_dispatcher(), torch.no_grad(), fx.traceback.preserve_node_meta():
        traced = make_fx(run_and_write_back)(*examples)
    return _with_interface_of(module, traced, sources)


def _with_interface_of(module: fx.GraphModule, traced: fx.GraphModule, sources: list[fx.Node]) -> fx.GraphModule:
    graph, nodes = fx.Graph(), {}
    graph.set_codegen(copy.deepcopy(module.graph._codegen))
    originals = {source: graph.node_copy(source) for source in sources}
    for source, flat in zip(sources, traced.graph.find_nodes(op="placeholder"), strict=True):
        nodes[flat] = originals[source]
        if "val" in flat.meta:
            nodes[flat].meta["val"] = flat.meta["val"]
    checks = list(filter(checks_inputs, module.graph.nodes))
    for check in checks:
        graph.node_copy(check, originals.__getitem__)
    kept = [str(node.target) for node in (*sources, *checks) if node.op != "placeholder"]
    members = {target: operator.attrgetter(target)(module) for target in kept}
    for node in traced.graph.find_nodes(op="get_attr"):
        member = example_of(node)
        while node.target in kept:
            node.target += "_"
        members[node.target] = member
    results = iter(tree_leaves(graph.graph_copy(traced.graph, nodes)))
    graph.output(fx.node.map_aggregate(module.graph.output_node().args[0], lambda _: next(results)))
    return fx.GraphModule(members, graph)
