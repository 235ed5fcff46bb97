"""The workspace of the Triton kernels, which run the protocol themselves."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch

from ..triton_kernels.device.state import EPOCH, READY, SIGNATURE_BITS, TICKETS, Call, TrapError, new_state
from ..triton_kernels.launch import chip_of, tuning
from ..triton_kernels.transports import packets
from .faults import PeerError, Record, watch
from .peers import Peers
from .stream_order import order_of
from .workspace import Memory, Workspace, lasting_bytes

T = TypeVar("T")

_SIGNATURES = 1 << SIGNATURE_BITS.value


class KernelWorkspace(Workspace):
    def __init__(self, memory: Memory, peers: Peers, slot_bytes: int, counters: int) -> None:
        super().__init__(memory, peers, slot_bytes, counters)
        own, slots = self.slots[self.rank], [slot.data_ptr() for slot in self.slots]
        self.device = own.device
        self.record = Record(self.device, self.ranks, peers.lost, peers.fail)
        state = new_state(slots, self.inboxes, self.outboxes, self.record.words.data_ptr(), counters)
        self.state = lasting_bytes(state.nbytes, self.device).view(state.dtype).copy_(state)
        self._fixed = (self.state, own, slots, self.rank, self.ranks, memory.fast_link, memory.mirrored)
        watch(self.record.poll, self)

    def announced(self) -> int | None:
        ahead = self.mailboxes[:, READY.value].cpu() - (self.state[EPOCH.value].cpu() + 1) * _SIGNATURES
        return next((signature for signature in ahead.tolist() if signature >= 0), None)

    def run(self, launcher: Callable[[Call], T], signature: int, timeout_s: float, transport: str = "") -> T:
        """`transport` is "copy engine" or "bulk copies". Without one, each message takes the one that suits it."""
        usual = tuning.engine_bytes(chip_of(self.device), self.memory.fast_link)
        engine_bytes = {"": usual, "copy engine": 0, "bulk copies": math.inf}[transport]

        def launch(stream: int) -> T:
            return launcher(Call(*self._fixed, signature, int(timeout_s * 1e9), stream, engine_bytes))

        if self.device.type == "cuda":
            self.captured |= (capturing := torch.cuda.is_current_stream_capturing())
            return order_of(self.device).run(launch, capturing)
        try:
            return launch(0)
        except TrapError:
            raise PeerError(self.record.read()) from None


class PacketWorkspace(KernelWorkspace):
    """For the low-latency kernel, whose slot is all zeros between calls."""

    def __init__(self, memory: Memory, peers: Peers, slot_bytes: int, counters: int) -> None:
        super().__init__(memory, peers, slot_bytes, counters)
        self.slots[self.rank].zero_()

    def announced(self) -> int | None:
        words = packets.first_words(int(self.state[TICKETS.value]) >> 32, self.slots[self.rank], self.ranks)
        return next(((word >> 32) % _SIGNATURES for word in words if word), None)
