"""Run the passes over a graph: their order, their checks and their cache key."""

import hashlib
import logging
import time
from dataclasses import dataclass

from torch import fx

from . import report
from .compat import inductor
from .context import Context, Ledger
from .graph.collectives import WAIT, collectives
from .graph.editing import copy_shared_inputs
from .graph.matmuls import beside_matmul
from .graph.verifier import Verifier
from .hooks import Stage
from .options import Options
from .plugins import Found, source_digest

log = logging.getLogger(__name__)


def communicates(graph: fx.Graph) -> bool:
    return bool(collectives(graph) or graph.find_nodes(op="call_function", target=WAIT))


@dataclass(frozen=True)
class Pipeline:
    options: Options
    available: list[Found]

    @property
    def passes(self) -> list[Found]:
        return [found for found in self.available if self.options.passes.get(found.rewrite.name, True)]

    def cache_key(self) -> str | None:
        """Covers all that shapes the rewritten graph. None if some pass's source cannot be read."""
        sources = [source_digest(__name__), *(found.source for found in self.passes)]
        if None in sources:
            return None
        rewrites = [found.rewrite for found in self.passes]
        settings = [(each.name, each.stage, getattr(each, "__dict__", None) or _slots(each)) for each in rewrites]
        return hashlib.sha256(repr((self.options, settings, sources)).encode()).hexdigest()

    def __call__(self, graph: fx.Graph) -> None:
        phase, ledger = inductor.current_phase(), Ledger()
        for collective in collectives(graph):
            ledger.enter(collective)
        verifier = Verifier(graph) if self.options.verify else None
        for stage in Stage:
            if stage is Stage.MUTATE and self.options.strict:
                _refuse_unfused(graph, phase, ledger)
            for found in self.passes:
                if found.rewrite.stage is stage:
                    self._apply(found, graph, phase, ledger, verifier)
        if self.options.codegen == "inductor":
            copy_shared_inputs(graph)
        made = ledger.close(phase)
        for decision in made:
            log.info("%s", decision)
        report.record(made)

    def _apply(self, found: Found, graph: fx.Graph, phase: str, ledger: Ledger, verifier: Verifier | None) -> None:
        rewrite, start = found.rewrite, time.perf_counter()
        culprit = f"pass {rewrite.name!r} of package {found.origin!r}"
        functional_for = inductor.needs_functional_graph() if self.options.codegen == "inductor" else None
        try:
            rewrite.apply(graph, Context(self.options, phase, functional_for, rewrite.name, ledger))
        except Exception as error:
            raise RuntimeError(f"{culprit} failed on the {phase} graph: {error!r}") from error
        log.debug("%s took %.1f ms on the %s graph", rewrite.name, (time.perf_counter() - start) * 1000, phase)
        if verifier and (faults := verifier.new_faults(functional=rewrite.stage < Stage.MUTATE)):
            raise RuntimeError(f"{culprit} broke the {phase} graph: {'; '.join(faults)}")


def _slots(rewrite: object) -> dict[str, object]:
    return {name: getattr(rewrite, name, None) for name in getattr(rewrite, "__slots__", ())}


def _refuse_unfused(graph: fx.Graph, phase: str, ledger: Ledger) -> None:
    entries = [ledger.enter(collective) for collective in collectives(graph) if beside_matmul(collective)]
    if entries:
        lines = "".join(f"\n  {entry.name}: {entry.reason}" for entry in entries)
        raise RuntimeError(f"strict=True, but the {phase} graph keeps collectives beside a matmul unfused:{lines}")
