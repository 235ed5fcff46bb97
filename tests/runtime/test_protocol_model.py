"""Every interleaving of a model of the protocol in `docs/protocol.md`.

Three ranks run a few calls. A rank has two threads, as a call has two kernels, and a step is one access to shared
memory. Reading a slot is one step, which may come anywhere, and so stands for both ends of a long read.
"""

import functools
import itertools

import pytest

RANKS = range(3)
EPOCHS = 4  # an announcement has room for only so many


class ViolationError(Exception):
    pass


def _to_all(flag, rank, value):
    return [("store", (flag, peer, rank), value) for peer in RANKS if peer != rank]


def _await(name, flag, rank, epoch):
    return [("await", name, [(flag, rank, peer) for peer in RANKS if peer != rank], epoch)]


def _threads(operator, signature, rank, epoch):
    """The steps of one call. A slot has a part for each rank, and holds who wrote it in which call."""
    peers = [peer for peer in RANKS if peer != rank]

    def write(owner, parts, stage=0):
        return [("write", [("slot", owner, part) for part in parts], (rank, epoch, signature, stage))]

    def read(cells, stage=0):
        return [("read", [(("slot", owner, part), (writer, epoch, signature, stage)) for owner, part, writer in cells])]

    def free(name):
        return _await(name, "done", rank, epoch - 1)

    announce = _to_all("ready", rank, (epoch % EPOCHS, signature))
    meet = [
        *announce,
        ("meet", f"{operator}: announcements", [("ready", rank, peer) for peer in peers], epoch, signature),
    ]
    done = _to_all("done", rank, epoch)
    if operator == "gather":
        offer = [*free("gather: free slot"), *write(rank, RANKS)]
        return [[*offer, *meet, *read([(peer, rank, peer) for peer in peers])], []], done
    if operator == "push":
        sends = [step for peer in peers for step in write(peer, [rank])]
        return [[*free("push: free slot"), *sends, *meet, *read([(rank, peer, peer) for peer in peers])], []], done
    matmul = [*free(f"{operator}: free slot"), *write(rank, RANKS), ("flag", rank, epoch)]
    tiles = [("await", f"{operator}: tiles", [("tile", peer) for peer in RANKS], epoch)]
    total = [*free(f"{operator}: previous call"), *meet, *tiles, *read([(peer, rank, peer) for peer in RANKS])]
    if operator == "two shots":
        total += [*write(rank, [rank], 1), *_to_all("sum", rank, epoch), *_await("two shots: sums", "sum", rank, epoch)]
        total += read([(peer, peer, peer) for peer in peers], 1)
    return [total, matmul], done


def _step(step, memory, skipped):
    """The changes to memory, None if the step must wait, or "trap"."""
    match step:
        case ("await" | "meet", name, *_) if name == skipped:
            return {}
        case ("await", _, flags, epoch):
            return {} if all(memory.get(flag, 0) >= epoch for flag in flags) else None
        case ("meet", _, flags, epoch, signature):
            seen = [memory.get(flag, (0, None)) for flag in flags]
            if any((number - epoch) % EPOCHS >= EPOCHS // 2 for number, _ in seen):
                return None
            return {} if set(seen) == {(epoch % EPOCHS, signature)} else "trap"
        case ("store", flag, value):
            return {flag: value}
        case ("flag", rank, epoch):
            return {("tile", rank): epoch}
        case ("write", cells, value):
            return dict.fromkeys(cells, value)
        case ("read", cells):
            if wrong := [cell for cell, value in cells if memory.get(cell) != value]:
                raise ViolationError(f"a wrong number in {wrong[0]}")
            return {}


def explore(programs, skipped=None):
    """Returns the number of states. `programs` has each rank's operators; a name may go on after a slash."""
    agree = len(set(programs)) == 1

    @functools.cache
    def call(rank, index):
        name = programs[rank][index]
        return _threads(name.partition("/")[0], name, rank, index + 1)

    def moves(rank, place):
        index, first, second, last = place
        if index == len(programs[rank]):
            return
        (one, other), done = call(rank, index)
        if first < len(one):
            yield one[first], (index, first + 1, second, 0)
        if second < len(other):
            yield other[second], (index, first, second + 1, 0)
        if (first, second) == (len(one), len(other)):
            yield done[last], (index, first, second, last + 1) if last + 1 < len(done) else (index + 1, 0, 0, 0)

    start = ((0, 0, 0, 0),) * len(RANKS)
    seen, pending = {(start, frozenset())}, [(start, {})]
    while pending:
        places, memory = pending.pop()
        stuck = True
        for rank in RANKS:
            for step, place in moves(rank, places[rank]):
                if (changes := _step(step, memory, skipped)) is None:
                    continue
                stuck = False
                if changes == "trap":
                    if agree:
                        raise ViolationError(f"rank {rank} blames a peer that made the same call")
                    continue
                after, later = (*places[:rank], place, *places[rank + 1 :]), {**memory, **changes}
                if (state := (after, frozenset(item for item in later.items() if item[0][0] == "slot"))) not in seen:
                    seen.add(state)
                    pending.append((after, later))
        if stuck and (not agree or any(place[0] < len(programs[0]) for place in places)):
            raise ViolationError("a hang")
    return len(seen)


OPERATORS = ["gather", "pull", "push", "two shots"]
# Each operator follows each, and the epochs wrap four times.
EVERY_PAIR = tuple(OPERATORS[int(digit)] for digit in "00102031121322330")


def test_no_interleaving_gives_a_wrong_number_a_hang_or_a_false_alarm():
    assert len(set(itertools.pairwise(EVERY_PAIR))) == len(OPERATORS) ** 2
    assert explore([EVERY_PAIR] * 3) > 10_000


@pytest.mark.parametrize("ours", OPERATORS)
@pytest.mark.parametrize("theirs", OPERATORS)
def test_rank_in_another_call_is_always_caught_before_its_data_is_read(ours, theirs):
    assert explore([("gather", ours), ("gather", ours), ("gather", f"{theirs}/other shape")]) > 100


def _waits():
    threads = [thread for operator in OPERATORS for thread in _threads(operator, "", 0, 1)[0]]
    return [step[1] for thread in threads for step in thread if step[0] in ("await", "meet")]


@pytest.mark.parametrize("wait", _waits())
def test_check_fails_without_any_one_wait(wait):
    operator = wait.partition(":")[0]
    with pytest.raises(ViolationError):  # noqa: PT012
        explore([(operator,), (operator,), (f"{operator}/other shape",)], wait)
        explore([("gather", operator, operator)] * 3, wait)
