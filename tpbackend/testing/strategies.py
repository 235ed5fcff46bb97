"""Draw programs with Hypothesis, which is imported only here, and only once it is needed."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .program import Drawn, Program
from .writing import DICE_BYTES, Motif, write

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Variant = TypeVar("Variant")
Result = TypeVar("Result")

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DEFAULT_DTYPES = (*[torch.float32] * 7, torch.bfloat16, torch.bfloat16, torch.float16, torch.float64)
_DEFAULT_RANKS = (2, 2, 2, 2, 2, 2, 3, 3, 3, 4, 4, 1)
# After ten examples, Hypothesis spends five of every six on variations of the last. Fresh programs find more faults.
_BATCH = 10


def _hypothesis() -> Any:
    try:
        import hypothesis.strategies
    except ImportError as error:
        raise ImportError(
            "drawing programs needs Hypothesis: pip install 'tpbackend[testing]'. Programs that you write do not."
        ) from error
    return hypothesis


def programs(
    *,
    ranks: Sequence[int] = _DEFAULT_RANKS,
    dtypes: Sequence[torch.dtype] = _DEFAULT_DTYPES,
    gradients: bool = False,
    all_to_all: bool = False,
) -> SearchStrategy[Program]:
    """A strategy for tensor-parallel programs, each of which prints as its source.

    They join collectives and matmuls through views, casts, arithmetic and writes, so that many just miss a fusion.
    Each takes one of `ranks` and of `dtypes`, where a repeated entry is likelier, and shrinks towards the first.
    With `gradients`, most inputs require them. With `all_to_all`, that is most of the collectives.
    """
    st = _hypothesis().strategies
    if not (isinstance(ranks, Sequence) and ranks and all(type(size) is int and 1 <= size <= 8 for size in ranks)):
        raise ValueError(f"ranks must list group sizes from 1 to 8, not be {ranks!r}")
    if not (isinstance(dtypes, Sequence) and dtypes and all(dtype in _DTYPES for dtype in dtypes)):
        raise ValueError(f"dtypes must list some of {_DTYPES}, not be {dtypes!r}")
    # Any bytes are a valid plan, so Hypothesis can drop or lower any part and still have a program.
    dice = st.binary(min_size=DICE_BYTES, max_size=DICE_BYTES)
    steps = st.lists(dice, max_size=3)
    motifs = st.lists(st.tuples(dice, dice, steps, steps).map(lambda parts: Motif(*parts)), min_size=1, max_size=3)
    plans = st.tuples(st.sampled_from(ranks), st.sampled_from(dtypes), motifs)
    drawn = plans.map(lambda plan: write(plan[0], plan[1], plan[2], gradients, all_to_all))
    return drawn.filter(lambda program: program is not None)


def search(
    strategy: SearchStrategy[Program] | None,
    variants: Sequence[Variant],
    attempt: Callable[[Program, Variant], Result],
    examples: int,
    seed: int,
    shrink: bool,
) -> list[Result]:
    """The result for each different program, in one of the variants. Or else the error of the smallest that fails."""
    __tracebackhide__ = True
    hypothesis = _hypothesis()
    strategy = programs() if strategy is None else strategy
    if not isinstance(strategy, hypothesis.strategies.SearchStrategy):
        raise TypeError(f"check_pass takes a Program, several, or a strategy for them, not {strategy!r}")
    if isinstance(examples, bool) or not isinstance(examples, int) or examples < 1:
        raise ValueError(f"examples must be a positive whole number, not {examples!r}")
    results: dict[object, Result] = {}
    outcomes: dict[object, AssertionError | None] = {}  # many plans give the same program
    failures: list[AssertionError] = []

    @hypothesis.settings(
        max_examples=_BATCH,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy, hypothesis.strategies.integers(0, len(variants) - 1))
    def run(program: Program, variant: int) -> None:
        key = program.source if isinstance(program, Drawn) else program
        if (key, variant) not in outcomes:
            try:
                if failures or len(results) < examples:
                    results[key] = attempt(program, variants[variant])
                outcomes[key, variant] = None
            except AssertionError as error:
                outcomes[key, variant] = error
        if failure := outcomes[key, variant]:
            failures.append(failure)
            raise _Found

    seeds, known = random.Random(seed), -1
    with contextlib.suppress(_Found):
        while known < len(outcomes) and len(results) < examples:  # a strategy may run out
            known = len(outcomes)
            hypothesis.seed(seeds.getrandbits(64))(run)()
    if failures:
        raise failures[-1]
    return list(results.values())


class _Found(Exception):
    """Stands for any failure, so that a program may shrink from one kind to another."""
