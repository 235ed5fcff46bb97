"""Order tasks so that work runs while collectives are in flight. A task is an FX node or one of Inductor's kernels.

A cursor walks the given order. Work that the next collective does not need is put off, and work from further on is
brought forward, until a wait gives it a transfer to hide. Whatever stays alive for work that was put off, or was made
ahead of the cursor, counts against a budget. So memory never exceeds that of the given order by more than the budget.
"""

from __future__ import annotations

import heapq
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Buffer:
    size: int
    returned: bool = False


@dataclass(eq=False)
class Task:
    """Times are whole picoseconds, so that equally good orders compare equal."""

    after: list[Task] = field(default_factory=list)  # for a collective, these include the one before it
    makes: list[Buffer] = field(default_factory=list)
    uses: list[Buffer] = field(default_factory=list)
    work: int = 0
    transfer: int = 0  # positive if it starts a collective
    fused_transfer: int = 0  # of a fused operator, which shares the link with what is in flight and ends after it
    awaits: Task | None = None
    position: int = 0  # in the program, before any scheduling


class _Clock:
    """One stream of work, beside one link that serves the collectives in turn."""

    def __init__(self) -> None:
        self.now = self.link_free = self.covered = 0
        self.arrival: dict[Task, int] = {}
        self.in_flight: set[Task] = set()

    def run(self, task: Task) -> None:
        if task.fused_transfer:
            self.link_free = max(self.now, self.link_free) + task.fused_transfer
        self.now = max(self.now + task.work, self.link_free if task.fused_transfer else 0)
        self.covered += task.work * len(self.in_flight)
        if task.transfer:
            self.arrival[task] = self.link_free = max(self.now, self.link_free) + task.transfer
            self.in_flight.add(task)
        elif task.awaits:
            self.now = max(self.now, self.arrival[task.awaits])
            self.in_flight.discard(task.awaits)


def cost(order: Sequence[Task]) -> tuple[int, int]:
    """The estimated time and, as a tie-break for slower links, the work that runs with collectives in flight."""
    clock = _Clock()
    for task in order:
        clock.run(task)
    return clock.now, -clock.covered


def _followers(tasks: Sequence[Task]) -> dict[Task, list[Task]]:
    followers: dict[Task, list[Task]] = {task: [] for task in tasks}
    for task in tasks:
        for earlier in task.after:
            followers[earlier].append(task)
    return followers


def in_program_order(tasks: Sequence[Task]) -> list[Task]:
    """By position, as far as their dependencies allow."""
    followers, missing = _followers(tasks), {task: len(task.after) for task in tasks}
    keys = {task: (task.position, index) for index, task in enumerate(tasks)}
    ready, order = sorted(keys[task] for task in tasks if not task.after), []
    while ready:
        order.append(task := tasks[heapq.heappop(ready)[1]])
        for follower in followers[task]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, keys[follower])
    return order


def _size(buffers: Sequence[Buffer]) -> int:
    return sum(buffer.size for buffer in buffers)


class _Budget:
    """The buffers that may be alive only because tasks run out of turn."""

    def __init__(self, tasks: Sequence[Task], size: int) -> None:
        self.size = self.left = size
        self.uses = Counter(buffer for task in tasks for buffer in task.uses)
        self.holders: Counter[Buffer] = Counter()
        self.early: set[Buffer] = set()

    @staticmethod
    def held_by(task: Task) -> list[Buffer]:
        return [buffer for buffer in (*task.uses, *task.makes) if not buffer.returned]

    def can_hold(self, task: Task) -> bool:
        return _size([buffer for buffer in self.held_by(task) if not self.holders[buffer]]) <= self.left

    def hold(self, task: Task, change: int) -> None:
        for buffer in self.held_by(task):
            before = self.holders[buffer]
            self.holders[buffer] += change
            self.left -= buffer.size * (bool(self.holders[buffer]) - bool(before))

    def make_early(self, task: Task) -> None:
        self.early.update(task.makes)
        self.left -= _size(task.makes)

    def forget(self, buffer: Buffer) -> None:
        if buffer in self.early:
            self.early.remove(buffer)
            self.left += buffer.size

    def finish(self, task: Task) -> None:
        self.uses.subtract(task.uses)
        for buffer in (*task.uses, *task.makes):
            if not self.uses[buffer] and not buffer.returned:
                self.forget(buffer)


@dataclass
class _Phase:
    """A collective's start, and the tasks that it is the first to need. The last phase has those that none needs."""

    transfer: int = 0
    tasks: deque[Task] = field(default_factory=deque)
    ready: list[int] = field(default_factory=list)
    # Of the tasks that have not run:
    waits: int = 0
    size: int = 0


class _Scheduler:
    def __init__(self, tasks: Sequence[Task], budget: int) -> None:
        self.tasks, self.budget, self.clock = tasks, _Budget(tasks, budget), _Clock()
        self.place = {task: index for index, task in enumerate(tasks)}
        self.followers, self.missing = _followers(tasks), {task: len(task.after) for task in tasks}
        self.done: dict[Task, None] = {}
        self.ready: list[int] = []  # a heap of places, without waits
        self.backlog: deque[Task] = deque()
        self.backlog_work = self.cursor = self.started = 0
        self.put_off: set[Task] = set()
        numbers = {start: number for number, start in enumerate(task for task in tasks if task.transfer)}
        self.phases = [*(_Phase(start.transfer) for start in numbers), _Phase()]
        for task in reversed(tasks):
            if not task.transfer:
                numbers[task] = min((numbers[each] for each in self.followers[task]), default=len(self.phases) - 1)
        self.phase_of = {task: self.phases[numbers[task]] for task in tasks}
        for task, phase in self.phase_of.items():
            phase.tasks.append(task)
            phase.waits += bool(task.awaits)
            phase.size += _size(task.makes)
            self._offer(task)

    @property
    def next(self) -> _Phase:
        return self.phases[self.started]

    def order(self) -> list[Task]:
        for task in self.tasks:
            self.cursor = self.place[task]
            for buffer in task.makes:
                self.budget.forget(buffer)
            # All that the next collective needs can run now, with no wait and within the budget.
            while self.next.transfer and not self.next.waits and self.next.size <= self.budget.left:
                self._run_through(self.next.tasks[-1])
            if self.phase_of[task] is not self.next:
                self._put_off(task)
            if self.phase_of[task] is self.next and task not in self.done:
                self._run_through(task)
        while oldest := self._oldest(self.backlog):
            self._run(oldest)
        return list(self.done)

    def _oldest(self, queue: deque[Task]) -> Task | None:
        while queue and queue[0] in self.done:
            queue.popleft()
        return queue[0] if queue else None

    def _first(self, heap: list[int]) -> Task | None:
        while heap and self.tasks[heap[0]] in self.done:
            heapq.heappop(heap)
        return self.tasks[heap[0]] if heap else None

    def _offer(self, task: Task) -> None:
        if not self.missing[task] and not task.awaits:
            heapq.heappush(self.ready, self.place[task])
            heapq.heappush(self.phase_of[task].ready, self.place[task])

    def _put_off(self, task: Task) -> None:
        """If need be, older tasks run to make room for it. One that cannot fit runs now."""
        may_fit = _size(self.budget.held_by(task)) <= self.budget.size
        while task not in self.done and self.phase_of[task] is not self.next:
            if self.budget.can_hold(task):
                self.budget.hold(task, 1)
                self.backlog.append(task)
                self.put_off.add(task)
                self.backlog_work += task.work
                return
            oldest = self._oldest(self.backlog)
            self._run(oldest if oldest and (may_fit or self.missing[task]) else task)

    def _run_through(self, last: Task) -> None:
        """Run `last`, and the tasks of its phase that come before it."""
        while last not in self.done:
            self._run(self._oldest(self.phase_of[last].tasks) or last)

    def _run(self, task: Task) -> None:
        while task.awaits and (filler := self._filler(task, task.awaits)):
            self._emit(filler)
        self._emit(task)

    def _filler(self, wait: Task, start: Task) -> Task | None:
        """What to run before a wait: what the next collective needs, then enough to hide this one."""
        if (task := self._first(self.next.ready)) and self._fits(task):
            return task
        exposed = self.clock.now < self.clock.arrival[start]
        if task := self._first(self.ready):
            spare = task in self.put_off and self.backlog_work - task.work >= self.next.transfer
            if (exposed or spare) and self._fits(task):
                return task
        # A wait that would end sooner costs nothing here, and may free the work behind it.
        task = self._oldest(self.backlog)
        if task and task.awaits and self.clock.arrival[task.awaits] < self.clock.arrival[start]:
            return task
        return None

    def _fits(self, task: Task) -> bool:
        return self.place[task] <= self.cursor or _size(task.makes) <= self.budget.left

    def _emit(self, task: Task) -> None:
        self.done[task] = None
        self.clock.run(task)
        if task in self.put_off:
            self.budget.hold(task, -1)
            self.backlog_work -= task.work
        elif self.place[task] > self.cursor:
            self.budget.make_early(task)
        self.budget.finish(task)
        self.phase_of[task].waits -= bool(task.awaits)
        self.phase_of[task].size -= _size(task.makes)
        self.started += bool(task.transfer)
        for follower in self.followers[task]:
            self.missing[follower] -= 1
            self._offer(follower)


def overlapped(tasks: Sequence[Task], budget: int) -> list[Task]:
    """An order that starts collectives early and waits late, with at most `budget` more bytes alive."""
    return _Scheduler(tasks, budget).order()
