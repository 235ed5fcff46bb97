"""Run every rank's graph in this process, and object to what real ranks would get away with only by luck.

Each rank has a thread, but only one runs at a time: until it waits for a collective that a peer has yet to start.
A library's operator, ours or a plugin's, runs its own CPU kernel, whose functional collectives are simulated too.
"""

import contextlib
import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from ..compat.distributed import DTENSOR_ALL_TO_ALL, functional_form, group_of
from ..compat.fx import UNSAFE_VIEW
from ..compat.recording import each_tensor, run_kernel
from ..compat.simulated_groups import World
from ..compat.tensors import Intercepted, schema_of_operator, storage_of
from ..graph.collectives import WAIT, WAIT_MANY
from .collectives import all_to_all
from .exchanges import KINDS, Sent, received

aten = torch.ops.aten

_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_READS_NO_DATA = {aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset, *_UNINITIALISED}


class Fault(Exception):
    """Something that a pass must not cause."""


class _Abandoned(BaseException):
    """Ends a rank's thread once another has failed."""


class Outcome(NamedTuple):
    outputs: list[torch.Tensor]
    inputs: list[torch.Tensor]  # as the graph left them


class _Effects(NamedTuple):
    names: list[str]  # of the arguments
    written: list[str]
    reads: bool


@functools.cache
def _effects(target: Any) -> _Effects:
    schema = schema_of_operator(target)
    assert schema is not None
    written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    # A reshape counts as a view, unless it turns out to have copied.
    is_view = target is UNSAFE_VIEW or (not written and any(result.alias_info for result in schema.returns))
    reads = not (is_view or target.overloadpacket in _READS_NO_DATA)
    return _Effects([each.name for each in schema.arguments], written, reads)


def _tensors(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    each_tensor(found.append, tree)
    return found


def _extent(x: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the stretches of memory that two tensors span have a byte in common."""
    if storage_of(a) != storage_of(b) or not (a.numel() and b.numel()):
        return False
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    return a_start < b_end and b_start < a_end


def _poisoned(x: torch.Tensor) -> torch.Tensor:
    return x.fill_(torch.nan if x.is_floating_point() else 113)


class _Start(NamedTuple):
    group: str
    call: str
    sent: list[Sent]


@dataclass(eq=False)
class _Flight:
    """A collective that has started and has not been waited for."""

    node: str
    group: str
    number: int  # among the group's collectives
    sources: list[torch.Tensor]
    results: list[torch.Tensor]


class _Rank:
    def __init__(self, simulation: "_Simulation", number: int) -> None:
        self.simulation, self.number = simulation, number
        self.turn = threading.Semaphore(0)
        self.is_ready: Callable[[], bool] = lambda: True
        self.outcome: Outcome | None = None
        self.order: list[_Start] = []
        self.starts: dict[str, list[_Start]] = defaultdict(list)
        self.flights: list[_Flight] = []
        self.node = ""
        self._inside = ""  # the library's operator that is running
        self._random_calls = itertools.count()

    def run(self, module: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> Outcome:
        inputs = [self.simulation.disturb(x.detach().clone()) for x in inputs]
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        interpreter = fx.Interpreter(module, garbage_collect_values=False)
        for node in module.graph.nodes:
            self.node = node.name
            if node.op != "placeholder":
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._evaluate(interpreter, node, args, dict(kwargs))
        outputs = _tensors(values[module.graph.output_node()])
        self._check_reads(outputs, "is returned")
        for flight in list(self.flights):
            self._object(f"{flight.node} is never waited for", flight)
        return Outcome(outputs, inputs)

    def _evaluate(self, interpreter: fx.Interpreter, node: fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        if schema_of_operator(node.target):
            return self._call(node.target, args, kwargs)
        with Intercepted(self._call):
            return getattr(interpreter, node.op)(node.target, args, kwargs)

    def _call(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if target is WAIT or target is WAIT_MANY:
            awaited = set(map(storage_of, _tensors(args[0])))
            for flight in [each for each in self.flights if not awaited.isdisjoint(map(storage_of, each.results))]:
                self._finish(flight)
            return args[0]
        effects = _effects(target)
        named = dict(zip(effects.names, args, strict=False), **kwargs)
        if self.flights and effects.reads:
            self._check_writes(_tensors([named.get(name) for name in effects.written]))
            self._check_reads(_tensors(named), f"is read by {self.node}")
        if target.namespace in ("_c10d_functional", "c10d"):
            return self._start(target, named)
        if target is DTENSOR_ALL_TO_ALL:  # whose own kernel calls the group's backend
            dims, group = (named["shard_dim"], named["gather_dim"]), group_of(named["group_name"])
            with Intercepted(self._call):
                return all_to_all(named["input"], *dims, group=group)
        if target.namespace not in ("aten", "prims"):
            return self._call_library(target, args, kwargs)
        if torch.Tag.nondeterministic_seeded in target.tags:
            torch.default_generator.manual_seed(next(self._random_calls) * self.simulation.world.size + self.number)
        result = target(*args, **kwargs)
        if target.overloadpacket in _UNINITIALISED:
            return _poisoned(result)
        if self.flights and target is aten.reshape.default and storage_of(result) != storage_of(args[0]):
            self._check_reads(args[:1], f"is read by {self.node}")
            return target(*args)
        return each_tensor(self.simulation.disturb, result) if self.simulation.noise and effects.reads else result

    def _call_library(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Our own operators send what the program wrote unless all ranks agree, which simulated ones never do.
        name = "" if target.namespace == "tpbackend" else str(target.overloadpacket)
        outer, self._inside = self._inside, self._inside or name
        with Intercepted(self._call):
            result = run_kernel(target, args, kwargs)
        self._inside = outer
        return result

    def _object(self, complaint: str, flight: _Flight) -> None:
        if self.simulation.strict:
            raise Fault(f"on rank {self.number}, {complaint}")
        self._finish(flight)

    def _check_reads(self, tensors: Sequence[torch.Tensor], how: str) -> None:
        for flight in list(self.flights):
            if any(overlap(x, result) for x in tensors for result in flight.results):
                self._object(f"the result of {flight.node} {how} before its wait", flight)

    def _check_writes(self, tensors: Sequence[torch.Tensor]) -> None:
        for flight in list(self.flights):
            if any(overlap(x, buffer) for x in tensors for buffer in (*flight.sources, *flight.results)):
                self._object(f"{self.node} overwrites a buffer of {flight.node}, which is still in flight", flight)

    def _start(self, target: Any, settings: dict[str, Any]) -> Any:
        functional = functional_form(target)
        kind = (functional or target).overloadpacket.__name__.removesuffix("_coalesced")
        if target.namespace == "c10d" or kind not in KINDS:
            raise NotImplementedError(f"the simulator has no {target}; it has the functional {', '.join(KINDS)}")
        name = getattr(settings["group_name"], "group_name", settings["group_name"])
        if (group := self.simulation.world.groups.get(name)) is None:
            raise ValueError(f"the group {name!r} is not simulated; use the default group")
        sources = _tensors(settings.get("inputs", settings.get("input")))
        sent = [Sent(kind, x.clone(), settings) for x in sources]
        shapes = [each.result_shape(group.size()) for each in sent]
        if functional:
            results = _tensors(settings.get("out", sources))
            if not all(x.is_contiguous() for x in results):
                raise Fault(f"on rank {self.number}, {self.node} writes to a tensor that is not contiguous")
        else:
            results = [_poisoned(x.new_empty(shape)) for x, shape in zip(sources, shapes, strict=True)]
        # A plugin's fused call does not pair with a plain one on real ranks, though here it is made of one.
        call = " and ".join(map(str, sent)) + f" in group {name!r}" + f", inside {self._inside}" * bool(self._inside)
        self.flights.append(_Flight(self.node, name, len(self.starts[name]), sources, results))
        self.starts[name].append(_Start(name, call, sent))
        self.order.append(self.starts[name][-1])
        return results if "inputs" in settings else results[0]

    def _finish(self, flight: _Flight) -> None:
        members = self.simulation.world.groups[flight.group].members(self.number)
        logs = [self.simulation.ranks[member].starts[flight.group] for member in members]
        self.simulation.wait_until(self, lambda: all(len(log) > flight.number for log in logs))
        starts = [log[flight.number] for log in logs]
        if len({start.call for start in starts}) > 1:
            raise Fault(self.simulation.disorder())
        for index, result in enumerate(flight.results):
            value = received([start.sent[index] for start in starts], members.index(self.number))
            result.copy_(self.simulation.disturb(value.clone()).reshape(result.shape))
        self.flights.remove(flight)


class _Simulation:
    def __init__(self, world: World, strict: bool, noise: torch.Generator | None) -> None:
        self.world, self.strict, self.noise = world, strict, noise
        self.ranks = [_Rank(self, number) for number in range(world.size)]
        self.error: BaseException | None = None

    def disturb(self, x: torch.Tensor) -> torch.Tensor:
        """Move each element by about what rounding could."""
        if self.noise is None or not x.is_floating_point():
            return x
        signs = torch.randint(-1, 2, x.shape, generator=self.noise, dtype=torch.float64)
        return x.copy_(x.double() * (1 + signs * torch.finfo(x.dtype).eps))

    def disorder(self) -> str | None:
        """The first difference between two ranks' collectives in the groups that they share."""
        for a, b in itertools.combinations(self.ranks, 2):
            shared = {name for name, group in self.world.groups.items() if b.number in group.members(a.number)}
            calls = [[start.call for start in rank.order if start.group in shared] for rank in (a, b)]
            for index, (ours, theirs) in enumerate(itertools.zip_longest(*calls)):
                if ours != theirs and (ours or a.outcome) and (theirs or b.outcome):
                    return (
                        f"the ranks differ in the order of their collectives: number {index + 1} is"
                        f" {ours or 'missing'} on rank {a.number}, and {theirs or 'missing'} on rank {b.number}"
                    )
        return None

    def _hand_over(self) -> None:
        running = [rank for rank in self.ranks if rank.outcome is None]
        ready = next((rank for rank in running if rank.is_ready()), None)
        if running and not (ready or self.error):
            waits = ", ".join(f"rank {rank.number} in {rank.node}" for rank in running)
            self.error = Fault(self.disorder() or f"the ranks wait for one another for ever: {waits}")
        for rank in running if self.error else filter(None, [ready]):
            rank.turn.release()

    def _take_turn(self, rank: _Rank) -> None:
        rank.turn.acquire()
        if self.error:
            raise _Abandoned
        self.world.become(rank.number)

    def wait_until(self, rank: _Rank, is_ready: Callable[[], bool]) -> None:
        if not is_ready():
            rank.is_ready = is_ready
            self._hand_over()
            self._take_turn(rank)

    def play(self, rank: _Rank, module: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> None:
        try:
            self._take_turn(rank)
            with torch.no_grad():
                rank.outcome = rank.run(module, inputs)
        except _Abandoned:
            return
        except BaseException as error:
            if not isinstance(error, Fault):
                error.add_note(f"in node {rank.node} on rank {rank.number}")
            self.error = error
        self._hand_over()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Each rank's thread would otherwise start a team of its own, for tensors of a few elements."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def simulate(
    world: World,
    modules: Sequence[fx.GraphModule],
    inputs: Sequence[Sequence[torch.Tensor]],
    *,
    strict: bool = True,
    noise: torch.Generator | None = None,
) -> list[Outcome]:
    """Run each rank's module on copies of its inputs.

    Unless `strict`, a missing wait is supplied. With `noise`, every result is as if it had been rounded another way.
    """
    simulation = _Simulation(world, strict, noise)
    first, *others = zip(simulation.ranks, modules, inputs, strict=True)
    threads = [threading.Thread(target=simulation.play, args=part, daemon=True) for part in others]
    for thread in threads:
        thread.start()
    simulation.ranks[0].turn.release()
    simulation.play(*first)
    for thread in threads:
        thread.join()
    if simulation.error:
        raise simulation.error
    if disorder := simulation.disorder():
        raise Fault(disorder)
    return [rank.outcome for rank in simulation.ranks if rank.outcome]
