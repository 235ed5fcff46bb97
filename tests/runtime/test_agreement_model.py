"""Every interleaving of three ranks that follow the rules of `tpbackend.runtime.page`, each with a graph of its own.

A step is one hold of the page's lock, or the start or end of a collective. For each collective a rank has one of:

    A, B     an agreed call of that message       a, b    a new call
    W        an agreed call that waits for its peers' hosts, of a message that no other collective can join
    p        a functional collective, in a graph or not
    r        a collective that the interceptor does not see
"""

import copy
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tpbackend.runtime import page as rules
from tpbackend.runtime.messages import Message, encode
from tpbackend.runtime.page import Mode, Verdict

RANKS = 3


class ViolationError(Exception):
    pass


def _message(letter):
    return encode(Message("all_gather", (), torch.float32, detail=letter.upper()))


def _new_page():
    rank = {"position": [0, 0], "waiting": b"", "proposal": b"", "complete": False, "accepted": False, "joined": True}
    ranks = [SimpleNamespace(**copy.deepcopy(rank)) for _ in range(RANKS)]
    calls = [SimpleNamespace(position=[0, 0], message=b"") for _ in range(4)]
    return SimpleNamespace(size=RANKS, plain=[0, 0], captured=False, ranks=ranks, calls=calls)


def _copied(page):
    def fresh(items):
        return [SimpleNamespace(**{**vars(each), "position": each.position[:]}) for each in items]

    return SimpleNamespace(
        **{**vars(page), "plain": page.plain[:], "ranks": fresh(page.ranks), "calls": fresh(page.calls)}
    )


def _steps(page, hosts, rank, program, commits):
    """What the rank may do next, as its new state and the page's.

    A host is its collective's number, its stage there, its position, and what it has put on the wire so far.
    """
    index, stage, (call, plain), wire = hosts[rank]
    if stage == "failed":
        return
    if plain and (after := _copied(page)):  # the watchdog
        if rules.start_plain(after, [call, plain - 1]):
            yield after, (index, "failed", (call, plain), wire)
        elif after.plain != page.plain:
            yield after, hosts[rank]
    if index == len(program):
        return
    page, letter, here = _copied(page), program[index], (call, plain)

    def fused(message):
        return page, (index + 1, "arrive", (call + 1, 0), (*wire, (index, message)))

    def started(proposed):
        # Only a rank that has proposed is sure to wait for its collective before the next.
        place = (index, "confirm") if proposed else (index + 1, "arrive")
        return page, (*place, (call, plain + 1), (*wire, (index, None)))

    if stage == "arrive" and letter not in "pr":
        agreed = Mode.COMMITS if commits and letter != "W" else Mode.WAITS
        verdict = rules.arrive(
            page, rank, [*here], _message(letter), _message(letter), Mode.NEW if letter.islower() else agreed
        )
        if verdict is Verdict.FUSED:
            yield fused(_message(letter))
        else:
            stage = {Verdict.WAIT: "arrive", Verdict.PLAIN: "plain", Verdict.PROPOSED: "proposed"}[verdict]
            yield page, (index, stage, here, wire)
    elif stage == "confirm":
        number = sum(message is None for _, message in wire)
        if all(
            sum(message is None for _, message in host[3]) >= number for host in hosts
        ):  # its collective is complete
            verdict = rules.confirm(page, rank)
            if verdict is Verdict.FUSED:
                yield fused(_message(letter))
            elif verdict is Verdict.WAIT:
                yield page, hosts[rank]
            if verdict is not Verdict.FUSED:  # at once, or when its patience ends
                rules.withdraw((page := _copied(page)).ranks[rank])
                yield page, (index + 1, "arrive", here, wire)
    elif letter == "r" or not (joined := rules.start_plain(page, [*here])):
        yield started(stage == "proposed")
    elif joined.position != [*here]:
        yield page, (index, "failed", here, wire)
    elif joined.message == _message("W"):
        raise ViolationError("a rank had to join a call that it cannot")
    else:
        yield fused(joined.message)


def explore(programs, commits):
    """The ends that can be reached: "fused" if any call was, "plain", or "error"."""
    start = (_new_page(), ((0, "arrive", (1, 0), ()),) * RANKS)
    seen, pending, ends = {repr(start)}, [start], set()
    while pending:
        page, hosts = state = pending.pop()
        stuck = True
        for rank in range(RANKS):
            for after, host in _steps(page, hosts, rank, programs[rank], commits):
                later = (after, (*hosts[:rank], host, *hosts[rank + 1 :]))
                stuck &= later == state
                if (key := repr(later)) not in seen:
                    seen.add(key)
                    pending.append(later)
        # Fused calls pair by their order, and so do plain ones.
        for kind in (True, False):
            sent = [[entry for entry in wire if (entry[1] is None) == kind] for *_, wire in hosts]
            fails = not kind or not any("r" in program for program in programs)
            if fails and any(len(set(entries) - {None}) > 1 for entries in itertools.zip_longest(*sent)):
                raise ViolationError(f"different calls pair up: {sent}")
        if stuck:
            if any(stage == "failed" for _, stage, *_ in hosts):
                ends.add("error")
            elif len({wire for *_, wire in hosts}) > 1 or any(host[0] < len(programs[0]) for host in hosts):
                raise ViolationError(f"a hang: {hosts}")
            else:
                ends.add("fused" if any(message for _, message in hosts[0][3]) else "plain")
    return ends


def _programs(letters):
    """Two ranks are alike at the first collective, and all have the same agreed call at the second."""
    return [(a + "A", a + "A", b + "A") for a, b in itertools.product(letters, repeat=2)]


@pytest.mark.parametrize("commits", [False, True])
def test_ranks_end_in_step_whatever_each_has_compiled(commits):
    for programs in [*_programs("AWap"), *itertools.combinations("ABWabp", 3), ("aa", "pa", "ap"), ("Aa", "aA", "pp")]:
        assert "error" not in explore(programs, commits), programs


def test_collective_that_cannot_join_is_an_error_only_where_peers_do_not_wait():
    for programs in [("AA", "AA", "rA"), ("Aa", "aA", "rr"), ("WA", "WA", "rA")]:
        assert "error" not in explore(programs, commits=False)
    assert explore(("AA", "AA", "rA"), commits=True) == {"error", "fused"}
    assert explore(("W", "W", "r"), commits=True) == {"plain"}


@pytest.mark.parametrize("commits", [False, True])
def test_agreed_calls_are_always_fused(commits):
    assert explore(("AWA",) * 3, commits) == {"fused"}
    assert "fused" in explore(("a", "a", "A"), commits)


@pytest.mark.parametrize(
    ("name", "fault", "programs"),
    [
        ("start_plain", lambda page, position: None, ("A", "A", "p")),
        ("committed", lambda page, position: None, ("A", "A", "B")),
        ("confirm", lambda page, rank: Verdict.FUSED, ("a", "a", "p")),
        ("withdraw", lambda rank: None, ("aa", "aa", "pa")),
    ],
)
def test_check_fails_without_any_one_rule(name, fault, programs):
    with mock.patch.object(rules, name, fault), pytest.raises(ViolationError):
        explore(programs, commits=True)
