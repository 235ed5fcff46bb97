"""What the runtime keeps for a process group: its agreement, and workspaces that grow on demand and go with it."""

import contextlib
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..compat import distributed
from ..triton_kernels.device.state import Need
from . import compile_options, device_memory, journal, loopback, shared_memory
from .after_capture import History
from .agreement import Agreement, Request
from .faults import PeerError, UnavailableError, watch
from .link_check import check_links
from .messages import Message
from .obstacles import warn_once, why_never_fused
from .peers import Peers, Rendezvous
from .workspace import Workspace

R = TypeVar("R")
W = TypeVar("W", bound=Workspace)

_SLOT_STEP = 1 << 20
_COUNTER_STEP = 4096
# The kernels count rows, columns and pieces of work in 32 bits.
MAX_SLOT_BYTES = 16 << 30
MAX_LENGTH = 1 << 27


@dataclass
class _Pool:
    """A group's workspaces of one kind."""

    # The smallest first. All but the last are outgrown, but some rank has a CUDA graph that replays on them.
    workspaces: list[Any] = field(default_factory=list)
    refused_bytes: float = math.inf  # a slot of this size could not be had
    refusal: str = ""


class GroupState:
    """A group's, on one kind of device. It keeps no reference to the group, so that both can be freed together."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.name, self.device = (name := distributed.name_of(group)), device
        self.fast_link: bool | None = None  # once a workspace has shown it
        self.default_timeout_s: Callable[[], float] = distributed.default_timeout_s
        self.agreement: Agreement | None = None  # none if the peers do not exist, or nothing will be fused
        self.refusal = why_never_fused(group) or ""  # why nothing will be
        self.plans: dict[Any, Any] = {}  # the dispatcher's
        self.recordings: dict[Any, Any] = {}  # of calls, with the addresses of today's workspaces
        self._pools: defaultdict[type, _Pool] = defaultdict(_Pool)
        self._group: Any = weakref.ref(group)
        self._compared: object = None  # the options that were last compared with the peers'
        if self.refusal or loopback.serves(group):
            self.peers = Peers(dist.HashStore(), name, group.rank(), group.size())
            return
        store = dist.PrefixStore(f"tpbackend/{device.type}", distributed.store_of(group))
        self.peers = Peers(store, name, group.rank(), group.size())
        if (backend := distributed.backend_of(group, device)) is None:
            self.refusal = "its backend does not count its collectives, so ranks cannot tell where their peers are"
            return
        self.default_timeout_s = backend.timeout_s
        self.agreement = Agreement(self.peers, History(self.peers, self._announced), device, backend)
        self._stop_watching = watch(self.agreement.poll, group)

    @property
    def workspaces(self) -> list[Workspace]:
        return [workspace for pool in self._pools.values() for workspace in pool.workspaces]

    def _announced(self) -> int | None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return next((found for each in self.workspaces if (found := each.announced()) is not None), None)

    def run(self, request: Request, plain: Callable[[], R], fused: Callable[[], R | None]) -> R | None:
        """As `Agreement.run`. It also tells the user why a call stays plain."""
        message, _, call_id, _ = request
        if (agreement := self.agreement) is None:
            return fused()
        if agreement.is_plain(call_id):
            return plain()
        is_new, result = agreement.is_new(call_id), agreement.run(request, plain, fused)
        if agreement.refusal:
            self.refusal = agreement.refusal
            self.fall_back(message, "group", self.refusal)
        elif agreement.is_plain(call_id):
            cause = "; ".join(compile_options.differences(self._group())) or "not every rank has fused it alike"
            self.fall_back(message, "ranks", f"the ranks differ at {message}: {cause}")
        elif is_new and self._compared != (options := compile_options.latest(self._group())):
            self._compared = options
            if differences := "; ".join(compile_options.differences(self._group())):
                warn_once(self._group(), differences, "may fuse less than it could")
        return result

    def event(self, message: Message, path: str, reason: str, fallback: str = "") -> journal.Event:
        return journal.Event(self.name, message.operator, self.peers.describe(message), path, reason, fallback)

    def fall_back(self, message: Message, trouble: str, reason: str) -> journal.Event:
        warn_once(self._group(), reason)
        journal.note(event := self.event(message, "plain", reason, trouble))
        return event

    def close(self) -> None:
        if self.device.type == "cuda" and self.workspaces:
            with contextlib.suppress(RuntimeError):  # after a trap, there is nothing left to wait for
                torch.cuda.synchronize(self.device)
        self.recordings.clear()
        self._pools.clear()
        if self.agreement:
            self._stop_watching()
            self.agreement = None
        self.peers.close()

    def workspace(self, kind: type[W], need: Need, call: str, timeout_s: float) -> W:
        """All ranks ask together. If the call cannot have one, all get an `UnavailableError`."""
        pool = self._pools[kind]
        slot_bytes, counters, length = need
        if length > MAX_LENGTH:
            raise UnavailableError(f"a matrix has {length:,} rows or columns, and the kernels serve {MAX_LENGTH:,}")
        # The first that fits, so that a rank which replays a graph meets one which makes the same call afresh.
        for found in pool.workspaces:
            if slot_bytes <= found.slot_bytes and counters <= found.counters:
                return found
        if slot_bytes > MAX_SLOT_BYTES:
            raise UnavailableError(f"a call needs {slot_bytes:,} bytes, and a workspace has {MAX_SLOT_BYTES:,} at most")
        if _round_up(need.slot_bytes, _SLOT_STEP) >= pool.refused_bytes:
            raise UnavailableError(pool.refusal)
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UnavailableError("a CUDA graph was captured before its calls had run once at their sizes")
        self.recordings.clear()
        # Ordinary tensors, even if the first call comes under inference_mode or a default device.
        with torch.inference_mode(False), torch.device("cpu"):
            return self._grow(pool, kind, need, Rendezvous(self.peers, call, timeout_s))

    def _when_idle(self, rendezvous: Rendezvous, note: Any) -> list[Any]:
        """Every rank's note, once all their devices are idle."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return rendezvous.exchange(note) if self.agreement else [note]

    def _grow(self, pool: _Pool, kind: type[W], need: Need, rendezvous: Rendezvous) -> W:
        workspaces, counters = pool.workspaces, _round_up(need.counters, _COUNTER_STEP)
        asked = slot_bytes = _round_up(need.slot_bytes, _SLOT_STEP)
        if workspaces:
            slot_bytes, counters = max(slot_bytes, workspaces[-1].slot_bytes), max(counters, workspaces[-1].counters)
        wish = f"a {kind.__name__} of {slot_bytes:,} bytes and {counters:,} counters"
        notes = self._when_idle(rendezvous, [wish, rendezvous.call, bool(workspaces) and workspaces[-1].captured])
        for rank, (other, call, _) in enumerate(notes):
            if other != wish:
                raise PeerError(f"{rendezvous.call} needs {wish}, but rank {rank} made a different call: {call}")
        if any(captured for *_, captured in notes):
            workspaces[-1].captured = True
        else:
            del workspaces[-1:]  # no peer still reads it
        size = kind.size(self.peers.size, slot_bytes)
        try:
            if self.agreement:
                workspace = self._shared(kind, rendezvous, size, slot_bytes, counters)
            else:
                workspace = kind(loopback.provide(self._group(), size, self.device), self.peers, slot_bytes, counters)
        except UnavailableError as reason:
            pool.refused_bytes, pool.refusal = asked, str(reason)
            if asked == _SLOT_STEP and self.fast_link is None:  # not even the smallest
                self.refusal = str(reason)
            raise
        self._when_idle(rendezvous, None)  # every rank's mailboxes are ready
        workspaces.append(workspace)
        self.fast_link = workspace.memory.fast_link
        return workspace

    def _shared(self, kind: type[W], rendezvous: Rendezvous, size: int, slot_bytes: int, counters: int) -> W:
        memory = (device_memory if self.device.type == "cuda" else shared_memory).provide(rendezvous, size, self.device)
        check_links(rendezvous, memory)
        with rendezvous.on_all_ranks("has no memory left for its counters", torch.OutOfMemoryError):
            workspace = kind(memory, self.peers, slot_bytes, counters)
        return workspace


_states: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, GroupState]] = weakref.WeakKeyDictionary()


def existing_state(group: dist.ProcessGroup, device_type: str) -> GroupState | None:
    states = _states.get(group)
    return states.get(device_type) if states else None


def state_of(group: dist.ProcessGroup, device: torch.device) -> GroupState | None:
    """None for a group of `tpbackend.testing`, which has only the plain collectives."""
    if (state := existing_state(group, device.type)) is None and not getattr(group, "simulated", False):
        if group not in _states:
            distributed.when_destroyed(group, _close, _states.setdefault(group, {}))
        state = _states[group][device.type] = GroupState(group, device)
    return state


def _close(states: dict[str, GroupState]) -> None:
    while states:
        states.popitem()[1].close()


def _round_up(size: int, least_step: int) -> int:
    """Steps grow with the size, so that a slowly growing need makes few workspaces and wastes an eighth at most."""
    step = max(least_step, 1 << max(size.bit_length() - 4, 0))
    return max(-(-size // step), 1) * step
