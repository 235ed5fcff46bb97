"""Whole random programs give eager's results on all ranks, whichever passes are on."""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.support.against_eager import run
from tests.support.random_programs import PASSES, programs

COUNT, SEED = map(int, os.environ.get("RANDOM_PROGRAMS", "20,0").split(","))


def _outcome(ranks, program, backend="tpbackend"):
    """What went wrong, if anything, and the first rank's run."""
    try:
        runs = ranks(program.ranks).run(run, program, backend, timeout=150)
    except AssertionError as error:
        return [str(error)], None
    faults = [f"rank {rank}: {difference}" for rank, each in enumerate(runs) for difference in each.differences]
    if any(each.decisions != runs[0].decisions for each in runs):
        faults.append(f"the ranks decide differently: {[each.decisions for each in runs]}")
    return faults, runs[0]


def _rewriters(decisions):
    """The passes that had the last word on a collective that changed."""
    changed = [each for each in decisions if each.outcome != "left" or "merged into" in each.reason]
    return {each.reason.split("; ")[-1].split(":")[0] for each in changed} & set(PASSES)


@pytest.mark.slow
def test_random_programs_equal_eager(ranks):
    tally, failures = Counter(), []

    @seed(SEED)
    @settings(max_examples=COUNT, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(programs(inductor=COUNT > 100))  # which takes ten seconds a program
    def attempt(program):
        faults, first = _outcome(ranks, program)
        tally["programs"] += 1
        if faults:
            stock = "inductor" if program.options.get("codegen") == "inductor" else "aot_eager"
            if _outcome(ranks, program, stock)[0]:
                tally["fail under PyTorch's own backend too"] += 1
                print(f"{stock} fails too: {faults[0].strip().splitlines()[-1]}\n{program!r}", flush=True)
            else:
                failures.append("\n".join([repr(program), *faults[:4]]))
                print(failures[-1], flush=True)
        else:
            tally.update([*_rewriters(first.decisions), *program.options.keys() - {"passes"}])
            tally.update(fused=any(each.outcome == "fused" for each in first.decisions), exact=first.exact)
            tally.update(backward=any(each.phase == "backward" for each in first.decisions))
        if tally["programs"] % 25 == 0 or tally["programs"] == COUNT:
            print(dict(tally), flush=True)

    attempt()
    assert not failures, "\n\n".join(failures)
    # About two thirds do. The margin is for other versions of hypothesis, which draw other programs from one seed.
    assert min(tally["fused"], tally["exact"]) >= COUNT / 3
