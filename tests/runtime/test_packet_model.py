"""Every interleaving of a model of the low-latency kernel, whose words carry their own flags.

Three ranks run a few calls. Each word of a packet is stored by itself, and so is each cleared.
"""

import pytest

from tests.runtime.test_protocol_model import RANKS, ViolationError

WORDS = range(2)
SHOTS = {"one shot": 1, "two shots": 2}


def _steps(name, rank, number, fault):
    """A word's place is its owner, its half, its sender and its packet. It holds a tag, and what it is data of."""
    peers, half, steps = [peer for peer in RANKS if peer != rank], 0 if fault == "one half" else number % 2, []
    for shot in range(SHOTS[name.partition("/")[0]]):
        ours = [(rank, half, peer, shot, word) for peer in peers for word in WORDS]
        looked_at = {"one word": ours[::2], "one peer": ours[:2], "no wait": []}.get(fault, ours)
        steps += [("store", (peer, half, rank, shot, word), (name, number)) for peer in peers for word in WORDS]
        steps += [("await", looked_at, name), ("read", ours, (name, number))]
        steps += [("store", place, None) for place in ours if fault != "no clearing"]
    return steps


def explore(programs, fault=None):
    """Returns the number of states. `programs` has each rank's calls; a name may go on after a slash."""
    agree = len(set(programs)) == 1
    steps = [
        [step for number, name in enumerate(calls) for step in _steps(name, rank, number, fault)]
        for rank, calls in enumerate(programs)
    ]

    def take(step, memory):
        """The memory after it, None if it must wait, or "trap"."""
        kind, where, what = step
        if kind == "store":
            return {place: word for place, word in {**memory, where: what}.items() if word}
        if kind == "read":
            if any(memory.get(place) != what for place in where):
                raise ViolationError("a wrong number")
            return memory
        if any(place in memory and memory[place][0] != what for place in where):
            return "trap"
        return memory if all(place in memory for place in where) else None

    start = (0,) * len(RANKS)
    seen, pending = {(start, frozenset())}, [(start, {})]
    while pending:
        places, memory = pending.pop()
        running = [rank for rank in RANKS if places[rank] < len(steps[rank])]
        afters = {rank: take(steps[rank][places[rank]], memory) for rank in running}
        if running and all(after is None for after in afters.values()):
            raise ViolationError("a hang")
        if not agree and len(running) < len(RANKS):
            raise ViolationError("a rank has ended a call that a peer did not make")
        for rank, after in afters.items():
            if after == "trap" and agree:
                raise ViolationError(f"rank {rank} blames a peer that made the same call")
            moved = (*places[:rank], places[rank] + 1, *places[rank + 1 :])
            if isinstance(after, dict) and (state := (moved, frozenset(after.items()))) not in seen:
                seen.add(state)
                pending.append((moved, after))
    return len(seen)


# Each way follows each, at once and in the same half.
CALLS = tuple(list(SHOTS)[int(digit)] for digit in "00011101")


def test_no_interleaving_gives_a_wrong_number_a_hang_or_a_false_alarm():
    assert all(len(set(zip(CALLS, CALLS[distance:], strict=False))) == 4 for distance in (1, 2))
    assert explore([CALLS] * 3) > 5000


@pytest.mark.parametrize("ours", SHOTS)
@pytest.mark.parametrize("theirs", SHOTS)
def test_rank_in_another_call_is_always_caught_before_its_data_is_read(ours, theirs):
    assert explore([("one shot", ours), ("one shot", ours), ("one shot", f"{theirs}/other shape")]) > 100


@pytest.mark.parametrize("fault", ["no wait", "one word", "one peer", "one half", "no clearing"])
def test_check_fails_without_any_one_precaution(fault):
    with pytest.raises(ViolationError):
        explore([("one shot",) * 3] * 3, fault)
