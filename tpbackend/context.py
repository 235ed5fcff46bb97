"""What a pass is told, and where it says what it did."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .report import Decision

if TYPE_CHECKING:
    from .graph import Collective, Refusal
    from .options import Options


@dataclass
class Entry:
    """One collective's decision, while the passes run."""

    name: str
    kind: str
    group: str | None
    ranks: int | None
    outcome: str = "left"
    notes: list[str] = field(default_factory=list)
    successor: Entry | None = None  # the collective that does this one's work too
    fixes: list[str] = field(default_factory=list)  # of the passes that left it, in their order
    estimate: str = ""  # what fusing it is expected to gain or lose, as the report shows it

    @property
    def final(self) -> Entry:
        return self.successor.final if self.successor else self

    @property
    def final_outcome(self) -> str:
        return self.final.outcome

    @property
    def reason(self) -> str:
        return "; ".join(self.notes) or "no pass that is switched on fuses it"


class Ledger(dict["Collective", Entry]):
    def enter(self, collective: Collective) -> Entry:
        if collective not in self:
            self[collective] = Entry(
                collective.node.name, collective.kind.name.lower(), collective.group, collective.ranks
            )
        return self[collective]

    def close(self, phase: str) -> list[Decision]:
        return [Decision(phase, e.name, e.kind, e.group, e.final_outcome, e.reason) for e in self.values()]


@dataclass(frozen=True)
class Context:
    options: Options
    phase: str  # "forward", "backward" or "inference"
    # The Inductor option, if any, that needs the graph to stay functional even in the MUTATE stage.
    functional_for: str | None
    _pass_name: str
    _ledger: Ledger

    def _note(self, collective: Collective, text: str) -> Entry:
        entry = self._ledger.enter(collective)
        entry.notes.append(f"{self._pass_name}: {text}")
        return entry

    def fused(self, collective: Collective, how: str) -> None:
        self._note(collective, how).outcome = "fused"

    def in_place(self, collective: Collective, how: str) -> None:
        self._note(collective, how).outcome = "in place"

    def merged(self, collective: Collective, into: Collective) -> None:
        """It is gone, and shares the outcome of the collective that took over its work."""
        self._note(collective, f"merged into {into.node.name}").successor = self._ledger.enter(into)

    def left(self, collective: Collective, refusal: Refusal) -> None:
        self._note(collective, refusal.reason).fixes += filter(None, [refusal.fix])
