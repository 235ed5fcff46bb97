"""What a pass is told, where it says what it did, and how it adds a fused operator."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import fx

from ..compat.distributed import find_group
from ..graph.collectives import Collective
from ..graph.editing import emit_parts
from ..graph.matmuls import Matmul, beside_matmul
from ..graph.refusals import Refusal
from ..ops.declaration import FusedOp, Settings
from ..ops.dispatch import register
from .options import Options
from .records import Entry, Note, Record
from .verifier import note_replaced

Proof = TypeVar("Proof")


@dataclass(frozen=True)
class Context:
    options: Options
    phase: str  # "forward", "backward" or "inference", and "joint" in that stage
    # The Inductor option, if any, that needs the graph to stay functional even in the MUTATE stage.
    functional_for: str | None
    fast_link: bool  # all GPUs of this host have NVLink and bulk copies. Other ranks may find otherwise.
    _record: Record
    _graph_id: str
    _left_groups: Mapping[str, str]  # that cannot fuse, with the reasons
    _obstacle: Refusal | None  # to any fused operator in this graph
    _source: str = ""  # the switch of the pass

    def _note(self, collective: Collective, text: str, **rest: Any) -> Entry:
        """A pass may look at a collective more than once, and only its last refusal counts."""
        entry = self._record.entry(collective)
        entry.notes = [note for note in entry.notes if note.source != self._source or note.fix is None]
        entry.notes.append(Note(self._source, text, **rest))
        return entry

    def fused(self, collective: Collective, how: str = "", matmuls: Sequence[Matmul] = ()) -> None:
        names = tuple(matmul.node.name for matmul in matmuls)
        text = ", ".join(filter(None, [f"with {', '.join(names)}" if names else "", how]))
        self._note(collective, text, nodes=names, is_routine=not how)
        self._record.fuse(collective, [matmul.node for matmul in matmuls])

    def in_place(self, collective: Collective, how: str) -> None:
        self._note(collective, how).outcome = "in place"

    def merged(self, collective: Collective, into: Collective) -> None:
        """`collective` is gone, and shares the outcome of `into`, which took over its work."""
        self._note(collective, f"merged into {into.name}", nodes=(into.name,)).merged_into = self._record.entry(into)

    def left(self, collective: Collective, refusal: Refusal, *, on_purpose: bool = False) -> None:
        """A collective that is left `on_purpose` is not `fusable` for later passes, and `strict` accepts it."""
        obstacle = next((self._record.locate(node) for node in refusal.nodes if node.op == "call_function"), None)
        names = tuple(node.name for node in refusal.nodes)
        self._note(collective, refusal.reason, nodes=names, fix=refusal.fix, obstacle=obstacle).on_purpose |= on_purpose

    def note(self, call: fx.Node, text: str) -> None:
        """Add a remark to the decision on the collective that a fused operator has replaced."""
        if entry := self._record.entry_at(call):
            entry.notes.append(Note(self._source, text))

    def obstacle(self, collective: Collective) -> Refusal | None:
        """What rules out a fused operator in the collective's place, whatever the graph around it."""
        if reason := self._left_groups.get(collective.group or ""):
            fix = "use a group of up to 8 ranks on one host, and allow its GPUs peer access"
            return Refusal(f"its group cannot fuse: {reason}", fix)
        return self._obstacle

    def fusable(
        self, collectives: Iterable[Collective], prove: Callable[[Collective], Proof | Refusal | None]
    ) -> Iterator[tuple[Collective, Proof]]:
        """Each collective that has a proof and no obstacle, with that proof. It records why the others are left."""
        for collective in collectives:
            if (entry := self._record.entry(collective)).on_purpose or (proof := prove(collective)) is None:
                continue
            obstacle = self.obstacle(collective)
            if obstacle and (not isinstance(proof, Refusal) or beside_matmul(collective)):
                entry.group_obstacle = self._left_groups.get(collective.group or "", "")
                self.left(collective, obstacle, on_purpose=bool(entry.group_obstacle))
            elif isinstance(proof, Refusal):
                self.left(collective, proof)
            else:
                yield collective, proof

    def settings(self, collective: Collective, kind: type[FusedOp] | None = None) -> Settings:
        """The settings for a fused operator in the collective's place."""
        options, group = self.options, find_group(collective.group)
        ranks = collective.ranks or (group.size() if group else 1)
        path = "auto" if options.fuse == "auto" else "overlapped"
        how = (options.kernels, options.timeout_s, path, options.profile, options.workspace_mib)
        call_id = f"{self._graph_id} {collective.name} {kind and kind.name}"
        return Settings(str(collective.group), ranks, *how, call_id=call_id)

    def emit(
        self, kind: type[FusedOp], collective: Collective, before: fx.Node | None = None, /, **operands: Any
    ) -> list[fx.Node]:
        """Add an operator that does the collective's work, by default just before it. Returns its results."""
        op = kind(self.settings(collective, kind), **operands)
        results = emit_parts(before or collective.node, register(kind), *op.arguments)
        self._record.link(call := results[0].all_input_nodes[0], collective)
        note_replaced(call, collective)
        return results
