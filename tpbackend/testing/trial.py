"""Check some passes on one program."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ..compat.recording import copy_of, record, untraced
from ..compat.simulated_groups import World, simulated_world
from ..graph.aliases import mutates
from ..pipeline.context import Context
from ..pipeline.hooks import Stage
from ..pipeline.plugins import Installed
from ..pipeline.records import Record
from ..pipeline.runner import Pipeline
from .comparing import compare
from .program import Program, inputs_of, results_of
from .simulator import Fault, Outcome, one_thread, simulate


def _structure(graph: fx.Graph) -> list[Any]:
    """Equal for graphs that differ only in their nodes' names."""
    places: dict[fx.Node, Any] = {node: (fx.Node, index) for index, node in enumerate(graph.nodes)}
    return [(node.op, node.target, fx.map_arg((node.args, node.kwargs), places.__getitem__)) for node in graph.nodes]


def listing(graph: fx.Graph) -> str:
    def line(node: fx.Node) -> str:
        if node.op == "output":
            return f"return {node.args[0]}"
        arguments = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
        name = getattr(node.target, "__name__", str(node.target)).removesuffix(".default")
        return f"{node.name} = {name}({', '.join(arguments)})"

    return "\n".join(f"    {line(node)}" for node in graph.nodes if node.op != "placeholder")


class _Watched:
    """Stands in for a pass in the pipeline, and adds it to `rewriters` if it changes the graph."""

    def __init__(self, installed: Installed, twice: bool, rewriters: set[str]) -> None:
        self.rewrite, self.twice, self.rewriters = installed.rewrite, twice, rewriters
        self.name, self.stage, self.switch = self.rewrite.name, self.rewrite.stage, installed.switch

    def apply(self, graph: fx.Graph, context: Context) -> None:
        before, writers = _structure(graph), set(filter(mutates, graph.nodes))
        self.rewrite.apply(graph, context)
        if (after := _structure(graph)) != before:
            self.rewriters.add(self.switch or self.name)
        if self.stage < Stage.MUTATE and (new := [n for n in graph.nodes if mutates(n) and n not in writers]):
            raise Fault(f"{new[0].name} writes to memory before the MUTATE stage")
        if self.twice and after != before:
            # On a copy, so that the graph that is simulated and shown is the first run's.
            again = copy_of(graph.owning_module).graph  # type: ignore[arg-type]
            self.rewrite.apply(again, context)
            if _structure(again) != after:
                raise Fault(f"a second run of {self.name} changes the graph again, to\n{listing(again)}")


@dataclass
class Trial:
    pipeline: Pipeline
    program: Program
    dynamic: bool
    rewriters: set[str] = field(default_factory=set)  # the passes that changed a graph
    before: list[fx.GraphModule] = field(default_factory=list)  # for each rank
    after: list[fx.GraphModule] = field(default_factory=list)

    def run(self) -> None:
        """Raises a `Fault` if the passes are to blame, and any other error if the program is."""
        with simulated_world(self.program.ranks) as world, torch.random.fork_rng([]), one_thread(), untraced():
            inputs = []
            for rank in range(world.size):
                world.become(rank)
                inputs.append(inputs_of(self.program, rank))
            self._record(world, inputs)
            original = functools.partial(simulate, world, self.before, inputs, strict=False)
            try:
                expected = original()
            except Fault as fault:
                raise ValueError(f"the program is wrong before any pass has run: {fault}") from None
            try:
                self._rewrite(world)
                actual = self._simulate_rewritten(world, inputs) if self.rewriters else None
            except Fault:
                raise
            except Exception as error:
                if isinstance(error.__cause__, Fault):  # which the pipeline has wrapped
                    raise error.__cause__ from None
                raise Fault(" ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])) from error
            if actual:
                compare(actual, expected, original)

    def _simulate_rewritten(self, world: World, inputs: Sequence[Sequence[torch.Tensor]]) -> list[Outcome]:
        try:
            return simulate(world, self.after, inputs)
        except Fault as fault:
            try:
                simulate(world, self.before, inputs)
            except Fault as older:
                raise Fault(f"{fault}. The program lacked a wait to begin with: {older}") from None
            raise

    def _record(self, world: World, inputs: Sequence[Sequence[torch.Tensor]]) -> None:
        """Ranks share a graph if their inputs are alike and the function never asks which it is."""
        function = functools.partial(results_of, self.program)
        forms = [[(x.shape, x.stride(), x.dtype, x.requires_grad) for x in each] for each in inputs]
        inductor, world.rank_was_read = self.pipeline.options.codegen == "inductor", False
        for rank, each in enumerate(inputs):
            world.become(rank)
            if rank and not world.rank_was_read and forms[rank] == forms[0]:
                self.before.append(self.before[0])
            else:
                self.before.append(record(function, each, for_inductor=inductor, dynamic=self.dynamic))

    def _rewrite(self, world: World) -> None:
        """Two ranks always run the passes. The rest do if there is any sign that they might end up elsewhere."""
        world.rank_was_read = False
        for rank, module in enumerate(self.before):
            if rank > 1 and module is self.before[0] and not world.rank_was_read and self._first_two_agree():
                self.after.append(self.after[0])
                continue
            world.become(rank)
            self.after.append(copy_of(module))
            twice, graph = rank == 0 or module is not self.before[0], self.after[-1].graph
            installed = [replace(x, rewrite=_Watched(x, twice, self.rewriters)) for x in self.pipeline.installed]
            # Nothing is being compiled, so the record is not published.
            replace(self.pipeline, installed=installed).rewrite(graph, Record(graph, "inference"), list(Stage))

    def _first_two_agree(self) -> bool:
        return _structure(self.after[0].graph) == _structure(self.after[1].graph)
