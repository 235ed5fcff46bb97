"""Check passes on many programs, and say how many they rewrote."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..pipeline.hooks import Pass
from ..pipeline.options import unknown
from ..pipeline.plugins import Installed, switches
from ..pipeline.runner import Pipeline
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
        total, counts = self.programs, self.by_pass.items()
        return "\n".join(f"{name} rewrote {count} of {total} programs ({count / total:.0%})" for name, count in counts)


def _chosen(rewrite: Pass | str, installed: Sequence[Installed]) -> list[Installed]:
    """A name stands for all the passes that it switches."""
    if not isinstance(rewrite, str):
        return [Installed(rewrite, type(rewrite).__module__.partition(".")[0])]
    if chosen := [each for each in installed if rewrite in (each.switch, each.rewrite.name)]:
        return chosen
    raise unknown("pass", rewrite, switches(installed))


def _pipelines(passes: Pass | str | Sequence[Pass | str], options: Mapping[str, Any]) -> list[Pipeline]:
    """One for each code generator, since their graphs differ, unless the options choose."""
    pipeline, rest = Pipeline.configure({"fuse": "always", "strict": False, **options})
    if useless := [*rest, *({"passes"} & options.keys())]:
        raise ValueError(f"check_pass cannot use the option {useless[0]!r}: it runs only the passes that it is given")
    given: Any = passes if isinstance(passes, list | tuple) else [passes]
    chosen = [each for rewrite in given for each in _chosen(rewrite, pipeline.installed)]
    names = [each.rewrite.name for each in chosen]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"check_pass needs at least one pass, and each only once, not {names}")
    order = {id(each): index for index, each in enumerate(pipeline.installed) if each.origin == "tpbackend"}
    built_in = iter(sorted((each for each in chosen if id(each) in order), key=lambda each: order[id(each)]))
    chosen = [next(built_in) if id(each) in order else each for each in chosen]  # their order decides what fuses
    on = dict.fromkeys(switches(pipeline.installed), False) | dict.fromkeys(switches(chosen), True)
    codegens = [pipeline.options.codegen] if "codegen" in options else _CODEGENS
    return [Pipeline(dataclasses.replace(pipeline.options, passes=on, codegen=each), chosen) for each in codegens]


def _names(pipeline: Pipeline) -> list[str]:
    return list(dict.fromkeys(each.switch or each.rewrite.name for each in pipeline.installed))


def _rewriters(program: Program, pipeline: Pipeline, dynamic: bool) -> set[str]:
    __tracebackhide__ = True
    trial = Trial(pipeline, program, dynamic)
    try:
        trial.run()
    except Fault as fault:
        before, after = listing(trial.before[0].graph), listing(trial.after[0].graph)
        graphs = f"Rank 0's graph for codegen={pipeline.options.codegen!r}:\n{before}\n\nbecame:\n{after}"
        raise AssertionError(f"{', '.join(_names(pipeline))}: {fault}\n\n{program!r}\n\n{graphs}") from fault.__cause__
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
    pipelines, attempt = _pipelines(passes, options or {}), functools.partial(_rewriters, dynamic=dynamic)
    tally: list[set[str]] = []
    if isinstance(programs, Program | Iterable):
        for program in [programs] if isinstance(programs, Program) else programs:
            if not isinstance(program, Program):
                raise TypeError(f"check_pass takes Programs, not {program!r}")
            tally.append(set().union(*(attempt(program, pipeline) for pipeline in pipelines)))
        if not tally:
            raise ValueError("check_pass was given no programs")
    else:
        tally = strategies.search(programs, pipelines, attempt, examples, seed, shrink)
    counts = Counter(name for names in tally for name in names)
    by_pass = {name: counts[name] for name in _names(pipelines[0])}
    if not (counts or isinstance(programs, Program | Iterable)):
        warnings.warn(f"{', '.join(by_pass)} rewrote none of the drawn programs; write some that suit it", stacklevel=2)
    return Summary(len(tally), sum(map(bool, tally)), by_pass)
