"""Run the passes over a graph, with their checks, and give Inductor their cache key."""

import dataclasses
import hashlib
import logging
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from torch import fx

from ..compat import inductor
from ..compat.distributed import find_group, is_dtensors_all_to_all
from ..graph.collectives import WAIT, Kind, collectives
from ..graph.matmuls import beside_matmul
from ..graph.refusals import Refusal
from ..graph.wire import note_in_flight, started_beside
from ..runtime import compile_options, obstacles, topology
from . import direct_calls, plugins, store, strictness, tracelog
from .context import Context
from .hooks import Stage
from .options import Options, parse
from .plugins import Installed
from .records import Record
from .verifier import Verifier

log = logging.getLogger("tpbackend.pipeline")


def _communicates(graph: fx.Graph) -> bool:
    waits = graph.find_nodes(op="call_function", target=WAIT)
    found = collectives(graph) or direct_calls.in_graph(graph) or waits
    return bool(found) or any(map(is_dtensors_all_to_all, graph.nodes))


@dataclass(frozen=True)
class Pipeline:
    options: Options
    installed: list[Installed]
    left_groups: Mapping[str, str] = field(default_factory=dict)  # that cannot fuse, with the reasons
    fast_link: bool = False
    # Set for a graph that comes from the user. Otherwise aot_autograd has made it, and says which it is.
    phase: str | None = None
    dry_run: bool = False  # for `explain`: the graph will not run, so no peer hears of it

    @classmethod
    def configure(cls, options: Mapping[str, Any] | None, **defaults: Any) -> tuple[Self, dict[str, Any]]:
        """The pipeline that these options ask for, and those of them that are Inductor's."""
        if not isinstance(options, Mapping | None):
            raise TypeError(f"options must map names to values, not be {options!r}")
        installed = plugins.discover()
        ours, rest = parse({**defaults, **(options or {})}, plugins.switches(installed), inductor.option_names())
        if ours.strict:
            strictness.check_at_exit()
        return cls(ours, installed, obstacles.groups_to_leave(), topology.has_fast_links()), rest

    @property
    def passes(self) -> list[Installed]:
        return [each for each in self.installed if self.options.is_on(each.switch)]

    def cache_key(self) -> str | None:
        """Covers all that shapes the rewritten graph. None if some pass does not come from a package's files."""
        if None in (sources := [plugins.source_digest("tpbackend"), *(each.source for each in self.passes)]):
            return None
        rewrites = [each.rewrite for each in self.passes]
        settings = [(each.name, each.stage, getattr(each, "__dict__", None) or _slots(each)) for each in rewrites]
        machine = (sorted(self.left_groups), self.fast_link)
        return hashlib.sha256(repr((self.options, settings, sources, machine)).encode()).hexdigest()

    def added_to(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Inductor's `settings`, and those under which it runs this pipeline."""
        return inductor.with_passes(settings, self, self.cache_key(), _communicates, self._rewrite_joint)

    def _rewrite_joint(self, graph: fx.Graph) -> None:
        self.rewrite(graph, Record(graph, "joint"), [Stage.JOINT])

    def __call__(self, graph: fx.Graph) -> None:
        record = Record(graph, phase := self.phase or inductor.current_phase())
        direct_calls.add_to_record(graph, record)
        record.draw_before(graph)
        tracelog.show_graph(graph, f"{phase}_before")
        self.rewrite(graph, record, list(Stage)[1:])
        if self.options.strict and phase == "backward":
            strictness.warn_if_none_seen()
        tracelog.show_graph(graph, f"{phase}_after")
        if record.entries:
            record.finish(graph, self.options)
            store.publish(record)
            self.announce(record)
        for entry in record.entries.values():
            log.info("%s", store.Decision.of(phase, entry))

    def announce(self, record: Record) -> None:
        """Tell the ranks of each group of the options, or the user why a group was left."""
        settings = {name: getattr(self.options, name) for name in ("passes", "fuse", "kernels", "workspace_mib")}
        settings["profile"] = self.options.profile and f"rates {zlib.crc32(self.options.profile.encode()):08x}"
        for name, obstacle in {(entry.group, entry.group_obstacle) for entry in record.entries.values()}:
            if self.dry_run or (group := find_group(name)) is None:
                continue
            if obstacle:
                obstacles.warn_once(group, obstacle)
            elif obstacles.has_peers_to_meet(group):
                compile_options.post(group, settings)

    def rewrite(self, graph: fx.Graph, record: Record, stages: Collection[Stage]) -> None:
        # Ranks agree on each call by itself, so the calls of different graphs need different ids. Peers never see them.
        inputs = [getattr(node.meta.get("val"), "shape", None) for node in graph.find_nodes(op="placeholder")]
        graph_id = f"{zlib.crc32(repr((list(graph.nodes), inputs, self.options)).encode()):08x}"
        limits = (self.left_groups, self._obstacle_to_fusing())
        context = Context(self.options, record.phase, self._functional_for(), self.fast_link, record, graph_id, *limits)
        for stage in stages:
            if stage is Stage.NORMALIZE:
                note_in_flight(graph)
            if stage is Stage.MUTATE and not self.dry_run:
                strictness.note_graph(graph, record)
            if stage is Stage.MUTATE and self.options.strict:
                self._refuse_unfused(graph, record)
            for each in self.passes:
                if each.rewrite.stage is stage:
                    self._apply(each, graph, dataclasses.replace(context, _source=each.switch or each.rewrite.name))

    def _obstacle_to_fusing(self) -> Refusal | None:
        if inductor.compiling_ahead_of_time():
            reason = "AOTInductor cannot call the fused operators, which need Python"
            return Refusal(reason, "run it under torch.compile")
        if self.options.codegen == "inductor" and not self.phase and inductor.dtypes_are_unsure():
            reason = "Inductor compiles this graph inside an autocast, and so misreads its dtypes"
            return Refusal(reason, 'call backward() outside the autocast, or compile with backend="tpbackend"')
        return None

    def _functional_for(self) -> str | None:
        if self.options.codegen != "inductor":
            return None
        # Inductor will trace a user's graph again, and aot_autograd refuses collectives that work in place.
        return "tracing" if self.phase else inductor.needs_functional_graph()

    def _apply(self, installed: Installed, graph: fx.Graph, context: Context) -> None:
        rewrite, verify = installed.rewrite, self.options.verify
        culprit = f"pass {rewrite.name!r} of package {installed.origin!r}"
        verifier = Verifier(graph, verify) if verify or installed.origin != "tpbackend" else None
        try:
            with tracelog.shown_pass(graph, rewrite.name, context.phase):
                rewrite.apply(graph, context)
        except Exception as error:
            raise RuntimeError(f"{culprit} failed on the {context.phase} graph: {error!r}") from error
        if verifier and (faults := verifier.faults(functional=rewrite.stage < Stage.MUTATE)):
            raise RuntimeError(f"{culprit} broke the {context.phase} graph: {'; '.join(faults)}")

    def _refuse_unfused(self, graph: fx.Graph, record: Record) -> None:
        exposed = [each for each in collectives(graph) if not (started_beside(each) or each.group in self.left_groups)]
        # Many all-to-alls cannot fuse, as with uneven splits. So only whoever names their pass demands it.
        if not self.options.passes.get("all_to_all"):
            exposed = [each for each in exposed if each.kind is not Kind.ALL_TO_ALL]
        entries = [record.entry(each) for each in exposed if beside_matmul(each)]
        if lines := "".join(f"\n  {entry.name}: {entry.reason}" for entry in entries if not entry.on_purpose):
            problem = f"the {record.phase} graph keeps collectives beside a matmul unfused"
            raise RuntimeError(f"strict=True, but {problem}:{lines}")


def _slots(rewrite: object) -> dict[str, object]:
    return {name: getattr(rewrite, name, None) for name in getattr(rewrite, "__slots__", ())}
