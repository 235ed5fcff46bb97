"""Check passes on many programs, and say how many they rewrote."""

from __future__ import annotations

import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..backend import configure
from ..hooks import Pass, Stage
from ..options import unknown
from ..pipeline import Pipeline
from ..plugins import Found
from . import strategies
from .program import Program
from .simulator import Fault
from .trial import Trial, listing

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_CODEGENS = ("eager", "inductor")


@dataclass(frozen=True)
class Summary:
    programs: int  # how many different ones were checked
    rewritten: int  # how many of them some pass changed
    by_pass: Mapping[str, int]  # how many each pass changed

    def __str__(self) -> str:
        return "\n".join(
            f"{name} rewrote {count} of {self.programs} programs ({count / self.programs:.0%})"
            for name, count in self.by_pass.items()
        )


def _found(rewrite: Pass | str, installed: Sequence[Found]) -> Found:
    by_name = {found.rewrite.name: found for found in installed}
    if isinstance(rewrite, str):
        if rewrite not in by_name:
            raise unknown("pass", rewrite, by_name)
        return by_name[rewrite]
    name, stage, apply = (getattr(rewrite, member, None) for member in ("name", "stage", "apply"))
    if isinstance(rewrite, type) or not (isinstance(name, str) and isinstance(stage, Stage) and callable(apply)):
        raise TypeError(f"{rewrite!r} must be a pass's name, or an object with a name, a stage and apply()")
    return Found(rewrite, type(rewrite).__module__.partition(".")[0], None)


def _pipelines(passes: Pass | str | Sequence[Pass | str], options: Mapping[str, Any]) -> list[Pipeline]:
    """One for each code generator, since their graphs differ, unless the options choose."""
    pipeline, rest = configure({"fuse": "always", "strict": False, **options})
    if useless := [*rest, *({"passes"} & options.keys())]:
        raise ValueError(f"check_pass cannot use the option {useless[0]!r}: it runs only the passes that it is given")
    given: Any = passes if isinstance(passes, list | tuple) else [passes]
    chosen = [_found(each, pipeline.available) for each in given]
    names = [found.rewrite.name for found in chosen]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"check_pass needs at least one pass, and each only once, not {names}")
    switches = {found.rewrite.name: found.rewrite.name in names for found in (*pipeline.available, *chosen)}
    return [
        Pipeline(dataclasses.replace(pipeline.options, passes=switches, codegen=codegen), chosen)
        for codegen in ([pipeline.options.codegen] if "codegen" in options else _CODEGENS)
    ]


def _rewriters(pipeline: Pipeline, program: Program, dynamic: bool) -> set[str]:
    __tracebackhide__ = True
    trial = Trial(pipeline, program, dynamic)
    try:
        trial.run()
    except Fault as fault:
        names = ", ".join(found.rewrite.name for found in pipeline.available)
        lines = [f"{names}: {fault}", f"{program!r}"]
        lines += [f"Rank 0's graph for codegen={pipeline.options.codegen!r}:\n{listing(trial.before[0].graph)}"]
        lines += [f"became:\n{listing(trial.after[0].graph)}"]
        raise AssertionError("\n\n".join(lines)) from fault.__cause__
    return trial.rewriters


def check_pass(
    passes: Pass | str | Sequence[Pass | str],
    programs: Program | Iterable[Program] | SearchStrategy[Program] | None = None,
    *,
    examples: int = 300,
    seed: int = 0,
    shrink: bool = True,
    dynamic: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Summary:
    """Raise an `AssertionError` that shows a program on which a pass, or a list of passes, goes wrong.

    A pass is an object, or the name of an installed one. No others run. After them, on every simulated rank, outputs
    and inputs must be as without them, no buffer may be touched while in flight, and the collectives must come in the
    same order. A second run of a pass must change nothing.

    `programs` are your own, or a strategy from which to draw `examples` with this `seed`: `programs()` by default.
    `dynamic` makes the graphs' sizes symbolic, which is much slower. `options` are the backend's.
    """
    __tracebackhide__ = True
    pipelines = _pipelines(passes, options or {})
    tally: list[set[str]] = []
    if isinstance(programs, Program | Iterable):
        for program in [programs] if isinstance(programs, Program) else programs:
            if not isinstance(program, Program):
                raise TypeError(f"check_pass takes Programs, not {program!r}")
            tally.append(set().union(*(_rewriters(pipeline, program, dynamic) for pipeline in pipelines)))
        if not tally:
            raise ValueError("check_pass was given no programs")
    else:
        tally = strategies.search(
            programs,
            pipelines,
            lambda program, pipeline: _rewriters(pipeline, program, dynamic),
            examples,
            seed,
            shrink,
        )
    counts = Counter(name for names in tally for name in names)
    by_pass = {found.rewrite.name: counts[found.rewrite.name] for found in pipelines[0].available}
    if not (counts or isinstance(programs, Program | Iterable)):
        warnings.warn(f"{', '.join(by_pass)} rewrote none of the drawn programs; write some that suit it", stacklevel=2)
    return Summary(len(tally), sum(map(bool, tally)), by_pass)
