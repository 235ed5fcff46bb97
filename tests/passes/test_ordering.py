"""The scheduler alone, on random tasks."""

import random

import pytest

from tpbackend.passes.overlap_scheduling.ordering import Buffer, Task, cost, overlapped


def _random_tasks(seed, count):
    rng, tasks, in_flight, finished, latest = random.Random(seed), [], [], [], []
    inputs = [Buffer(rng.randrange(50)) for _ in range(5)]
    while len(tasks) < count or in_flight:
        if in_flight and (rng.random() < 0.5 or len(tasks) >= count):
            start = in_flight.pop(rng.randrange(len(in_flight)))
            task = Task([start], uses=[*start.makes, *start.uses], awaits=start)
            finished.append((task, start.makes[0]))
        else:
            sources = rng.sample(finished[-8:], min(len(finished), rng.randrange(3)))
            made = Buffer(rng.randrange(100), returned=rng.random() < 0.1)
            task = Task([source for source, _ in sources], [made], [rng.choice(inputs), *(b for _, b in sources)])
            if rng.random() < 0.2:
                task.transfer, task.after, latest = rng.randrange(1, 100), task.after + latest, [task]
                in_flight.append(task)
            else:
                task.work = rng.randrange(40)
                finished.append((task, made))
        tasks.append(task)
    return tasks, inputs


def _peak(order, freed):
    """With these inputs freed after their last use, as a backward graph frees what was saved."""
    last = {buffer: task for task in order for buffer in (*task.makes, *task.uses)}
    live = {buffer for buffer in freed if buffer in last}
    peak = sum(buffer.size for buffer in live)
    for task in order:
        live.update(task.makes)
        peak = max(peak, sum(buffer.size for buffer in live))
        live -= {buffer for buffer in live if last[buffer] is task and not buffer.returned}
    return peak


@pytest.mark.parametrize("budget", [0, 60, 250, 10**6])
def test_order_keeps_dependencies_and_the_budget(budget):
    quicker = 0
    for seed in range(150):
        tasks, inputs = _random_tasks(seed, 50)
        order = overlapped(tasks, budget)
        place = {task: index for index, task in enumerate(order)}
        assert len(order) == len(place) == len(tasks)
        assert all(place[earlier] < place[task] for task in tasks for earlier in task.after)
        for freed in ([], inputs[:2], inputs):
            assert _peak(order, freed) <= _peak(tasks, freed) + budget
        quicker += cost(order)[0] < cost(tasks)[0]
    assert quicker > 100 or not budget


def test_no_wait_moves_ahead_of_a_collective_that_a_peer_may_need_first():
    for seed in range(150):
        tasks, _ = _random_tasks(seed, 50)
        order = overlapped(tasks, 250)
        for wait in (task for task in tasks if task.awaits):
            before, after = (sum(bool(task.transfer) for task in each[: each.index(wait)]) for each in (tasks, order))
            assert after >= before


def test_work_is_shared_out_among_the_transfers_that_follow():
    spare = [Task(work=10), Task(work=10)]
    first = Task(transfer=10)
    first_wait = Task([first], awaits=first)
    second = Task([first, first_wait], transfer=10)
    second_wait = Task([second], awaits=second)
    order = overlapped([*spare, first, first_wait, second, second_wait], 0)
    assert order == [first, spare[0], first_wait, second, spare[1], second_wait]
