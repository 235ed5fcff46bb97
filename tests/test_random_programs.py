"""Whole random programs give eager's results on all ranks, whichever passes are on."""

import os
from collections import Counter

import pytest

from tests.support.against_eager import run
from tests.support.plugins import BUILT_IN
from tests.support.random_programs import cases

COUNT, SEED = map(int, os.environ.get("RANDOM_PROGRAMS", "20,0").split(","))


def _outcome(ranks, case, backend="tpbackend"):
    """What went wrong, if anything, and the first rank's run."""
    try:
        runs = ranks(case.program.ranks).run(run, case, backend, timeout=150)
    except AssertionError as error:
        return [str(error)], None
    faults = [f"rank {rank}: {difference}" for rank, each in enumerate(runs) for difference in each.differences]
    if any(each.decisions != runs[0].decisions for each in runs):
        faults.append(f"the ranks decide differently: {[each.decisions for each in runs]}")
    return faults, runs[0]


def _rewriters(decisions):
    """The passes that had the last word on a collective that changed."""
    changed = [each for each in decisions if each.outcome != "left" or "merged into" in each.reason]
    return {each.reason.split("; ")[-1].split(":")[0] for each in changed} & set(BUILT_IN)


@pytest.mark.slow
def test_random_programs_equal_eager(ranks):
    tally, failures = Counter(), []

    for case in cases(COUNT, SEED, inductor=COUNT > 100):  # which takes ten seconds a program
        faults, first = _outcome(ranks, case)
        tally["programs"] += 1
        if faults:
            stock = "inductor" if case.options.get("codegen") == "inductor" else "aot_eager"
            if _outcome(ranks, case, stock)[0]:
                tally["fail under PyTorch's own backend too"] += 1
                print(f"{stock} fails too: {faults[0].strip().splitlines()[-1]}\n{case!r}", flush=True)
            else:
                failures.append("\n".join([repr(case), *faults[:4]]))
                print(failures[-1], flush=True)
        else:
            tally.update([*_rewriters(first.decisions), *case.options.keys() - {"passes"}])
            tally.update(fused=any(each.outcome == "fused" for each in first.decisions), exact=first.exact)
            tally.update(backward=any(each.phase == "backward" for each in first.decisions))
        if tally["programs"] % 25 == 0 or tally["programs"] == COUNT:
            print(dict(tally), flush=True)

    assert not failures, "\n\n".join(failures)
    # About two thirds do. The margin is for other versions of hypothesis, which draw other programs from one seed.
    assert min(tally["fused"], tally["exact"]) >= COUNT / 3
