"""Overlap a graph's plain collectives with its compute: first as FX nodes, and again as Inductor's kernels.

Nodes that may communicate never change their order, so the schedule is free to differ between ranks in all else. It may
therefore rest on local sizes and on hints, as no other decision does.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import ops

from .independent_matmuls import join_scatters
from .ordering import Buffer, Task, cost, in_program_order, overlapped

# The key in a node's meta for its place before any scheduling. Starting from there, the budget is spent only once.
_POSITION = "tpbackend_position"

# About an H100 on NVLink. These only share the work out among the collectives, so rough values do.
_FLOPS_PER_PS, _PS_PER_KB_OF_MEMORY, _PS_PER_KB_OF_LINK, _LATENCY_PS = 600, 400, 3300, 10_000_000
_UNKNOWN_SIZE = 2**80  # beyond any budget
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _bytes(node: fx.Node, unknown: int = 0) -> int:
    sizes = (tg.bytes_of([tensor]) for tensor in _tensors(node.meta.get("val")))
    return sum(unknown if size is None else size for size in sizes)


def _memory_time(size: int) -> int:
    return -(-size * _PS_PER_KB_OF_MEMORY // 1000)


def _is_free(node: fx.Node) -> bool:
    return node.op != "call_function" or node.target is operator.getitem or tg.viewed(node) is not None


def _work(node: fx.Node) -> int:
    if _is_free(node) or tg.as_collective(node) or not (size := _bytes(node)):
        return 0
    time = _memory_time(size + sum(map(_bytes, node.all_input_nodes)))
    if node.target in tg.MATMULS:
        time = max(time, 2 * (tg.multiply_adds(node) or 0) // _FLOPS_PER_PS)
    return time


def _transfer(node: fx.Node) -> int:
    if (collective := tg.as_collective(node)) is None:
        return 0
    trips = 2 if collective.kind in (tg.Kind.ALL_REDUCE, tg.Kind.ALL_REDUCE_COALESCED) else 1
    size = max(_bytes(node), sum(map(_bytes, node.all_input_nodes)))
    return _LATENCY_PS + trips * size * _PS_PER_KB_OF_LINK // 1000


def _fused_all_to_all(node: fx.Node) -> tuple[int, int] | None:
    """The times of its matmuls and of its transfer. In attention, the exchanges of q and k hide behind that of v."""
    if not isinstance(ops.operator_of(node), ops.MatmulAllToAll | ops.AllToAllMatmul):
        return None
    op: Any = ops.operator_of(node, fake=True)
    rows, elements = (tg.hint_of(size) or 0 for size in (op.chunks.m, op.chunks.m * op.chunks.n))
    flops = 2 * rows * sum(tg.hint_of(weight.shape[-2] * weight.shape[-1]) or 0 for weight in op.weights)
    return flops // _FLOPS_PER_PS, _LATENCY_PS + elements * op.chunks.dtype.itemsize * _PS_PER_KB_OF_LINK // 1000


def _awaited(node: fx.Node) -> tg.Collective | None:
    """The collective whose result `node` waits for directly."""
    if node.target is not tg.WAIT:
        return None
    (source,) = node.all_input_nodes
    return tg.as_collective(source.all_input_nodes[0] if source.target is operator.getitem else source)


def _is_regular(collective: tg.Collective) -> bool:
    """Whether each result has a wait of its own. Only then does Inductor keep the input alive until that wait."""
    start, value = collective.node, collective.node.meta["val"]
    parts = [start] if isinstance(value, torch.Tensor) else list(start.users)
    waited = {part.args[1:] if part is not start else () for part in parts if any(map(_awaited, part.users))}
    return not tg.mutates(start) and len(waited) == len(_tensors(value))


def _is_bookkeeping(node: fx.Node) -> bool:
    """Constants, parts of tuples and arithmetic on sizes."""
    if node.op == "get_attr" or node.target is operator.getitem:
        return True
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat)
    return is_number and not any(_tensors(source.meta.get("val")) for source in node.all_input_nodes)


def _is_barrier(node: fx.Node, regular: set[tg.Collective]) -> bool:
    """Whether nothing may pass it: it writes to memory, checks something, or has effects that we cannot tell."""
    if node.target is tg.WAIT:
        return _awaited(node) not in regular and node.all_input_nodes[0].op != "placeholder"
    if collective := tg.as_collective(node):
        return collective not in regular
    if (schema := tg.schema_of(node)) is None:
        return not _is_bookkeeping(node)
    depends_on_data = not _DATA_DEPENDENT.isdisjoint(tg.tags_of(node))
    return tg.mutates(node) or not schema.returns or node.target is tg.WAIT_MANY or depends_on_data


def _sequences(node: fx.Node) -> Iterator[str]:
    """The sequences in which `node` must keep its place."""
    if node.target is tg.WAIT or _is_bookkeeping(node):
        return
    # Another library's operator might communicate, or draw random numbers.
    ordinary = getattr(node.target, "namespace", None) in ("aten", "prims")
    if not ordinary:
        yield "communication"
    known = ordinary or tg.is_fused(node) or tg.as_collective(node)
    if torch.Tag.nondeterministic_seeded in tg.tags_of(node) or not known:
        yield "randomness"


def _fill_in(node: fx.Node, task: Task, tasks: dict[fx.Node, Task], latest: dict[str, Task]) -> None:
    """Set the task's times and its ordering constraints, which are the same for an FX node and for its kernel."""
    task.work, task.transfer = _work(node), _transfer(node)
    task.work, task.fused_transfer = _fused_all_to_all(node) or (task.work, 0)
    task.awaits = tasks.get(start.node) if (start := _awaited(node)) else None
    task.after += filter(None, [task.awaits])
    if start and tg.started_beside(start):
        task.after += filter(None, [latest.get("communication")])  # a peer may start those in another order
    for sequence in _sequences(node):
        task.after += filter(None, [latest.get(sequence)])
        latest[sequence] = task
    tasks[node] = task


def _sent(node: fx.Node) -> list[fx.Node]:
    """What a collective is still reading until `node`, if that is its wait."""
    if (start := _awaited(node)) is None:
        return []
    (result,), inputs = node.all_input_nodes, start.inputs
    if result is start.node or len(inputs) != len(start.node.meta["val"]):
        return start.node.all_input_nodes
    return [inputs[result.args[1]]]  # type: ignore[index]


def _tasks_of_nodes(graph: fx.Graph) -> dict[fx.Node, Task]:
    tasks: dict[fx.Node, Task] = {}
    latest: dict[str, Task] = {}
    buffers: dict[fx.Node, Buffer] = {}
    readers: defaultdict[Buffer, list[Task]] = defaultdict(list)  # since the last writer
    writers: dict[Buffer, Task] = {}
    for node in list(graph.nodes)[:-1]:
        sources = node.all_input_nodes
        parent = sources[0] if node.target is operator.getitem else tg.viewed(node)
        buffers[node] = buffers[parent] if parent else Buffer(_bytes(node, _UNKNOWN_SIZE))
        if node.op == "placeholder":
            continue
        task = Task([tasks[source] for source in sources if source in tasks])
        _fill_in(node, task, tasks, latest)
        if node.target is tg.WAIT or tg.mutates(node) or not _is_free(node):
            task.uses = list(dict.fromkeys(buffers[source] for source in (*sources, *_sent(node))))
            task.makes = [] if parent else [buffers[node]]
        task.after += [writers[buffer] for buffer in task.uses if buffer in writers]
        for buffer in (buffers[target] for target in _written(node)):
            # Inductor copies an all-reduce's input if it sees a later reader, but it does not see a wait as one.
            task.after += [reader for reader in readers.pop(buffer, []) if reader.awaits or not task.transfer]
            writers[buffer] = task
        for buffer in task.uses:
            readers[buffer].append(task)
    for returned in graph.output_node().all_input_nodes:
        buffers[returned].returned = True
    return tasks


def _written(node: fx.Node) -> list[fx.Node]:
    """What a functional node in effect writes: a wait fills its result, and Inductor may work in place."""
    written: list[fx.Node] = []
    if node.target is tg.WAIT or tg.may_write_inputs_later(node):
        fx.map_arg(node.args[:1], written.append)
    return written


def _keep_barriers(tasks: dict[fx.Node, Task], regular: set[tg.Collective]) -> None:
    barrier: list[Task] = []
    since: list[Task] = []
    for node, task in tasks.items():
        task.after += barrier
        if _is_barrier(node, regular):
            task.after += since
            barrier, since = [task], []
        else:
            since.append(task)


def _choose_kernel_order(kernels: tg.Kernels, budget: int) -> list[int]:
    """Inductor's order may be ours or one that needs less memory. The budget counts from the smaller need."""
    buffers = {name: Buffer(size, name in kernels.returned) for name, size in kernels.sizes.items()}
    calls: dict[fx.Node, Task] = {}
    latest: dict[str, Task] = {}
    tasks: list[Task] = []
    for kernel in kernels.all:
        makes, uses = ([buffers[name] for name in names] for names in (kernel.makes, kernel.uses))
        task = Task([tasks[index] for index in kernel.after], makes, uses)
        task.position = max((origin.meta.get(_POSITION, 0) for origin in kernel.origins), default=0)
        if kernel.call is not None and kernel.call not in calls:
            _fill_in(kernel.call, task, calls, latest)
        elif kernel.is_template:
            task.work = max(map(_work, kernel.origins), default=0)
        else:
            task.work = _memory_time(2 * sum(buffer.size for buffer in makes))
        tasks.append(task)
    numbers = {task: index for index, task in enumerate(tasks)}

    def peak(order: list[Task]) -> int:
        return kernels.peak([numbers[task] for task in order])

    given = [tasks, in_program_order(tasks)]
    limit = min(map(peak, given)) + budget
    orders = [*given, *(overlapped(order, budget) for order in given)]
    return [numbers[task] for task in min((order for order in orders if peak(order) <= limit), key=cost)]


def overlap_collectives(graph: fx.Graph, budget: int, *, inductor: bool, fast_link: bool = False) -> tg.Refusal | None:
    """Start the plain collectives early and wait late, with at most `budget` more bytes alive.

    On a slow link, a fused reduce-scatter takes in matmuls that can run while it is in flight, within the same
    budget. With `inductor`, its generated code will be ordered so too. The graph changes only if that gains.
    """
    starts = tg.collectives(graph)
    if inductor and (option := tg.inductors_own_scheduling()):
        reason = f"Inductor's {option} is on, and places the collectives itself"
        return tg.Refusal(reason, f"for this pass to place it, switch {option} off") if starts else None
    regular = set(filter(_is_regular, starts))
    if not fast_link:  # where a fused reduce-scatter's transfer ends with its own matmul, and would hide no other
        budget -= join_scatters(graph, budget, lambda node: _is_barrier(node, regular))
    if not starts:
        return None
    tasks = _tasks_of_nodes(graph)
    _keep_barriers(tasks, regular)
    fresh, position = not any(_POSITION in node.meta for node in tasks), len(tasks)
    for node, task in reversed(tasks.items()):
        position = task.position = node.meta.setdefault(_POSITION, position - 1 if fresh else position)
    given = list(tasks.values())
    order = overlapped(in_program_order(given), budget)
    if cost(order) < cost(given):
        nodes, end = {task: node for node, task in tasks.items()}, graph.output_node()
        for task in order:
            end.prepend(nodes[task])
    if inductor and regular.issuperset(starts):
        tg.start_early(start.node for start in starts if start.kind is tg.Kind.ALL_TO_ALL)
        tg.order_kernels_later(graph, functools.partial(_choose_kernel_order, budget=budget))
    return None
