"""How a call moves data through its group's workspaces."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ..cost.rates import Path
from ..runtime.cpu_workspace import CpuWorkspace
from ..runtime.faults import UnavailableError
from ..runtime.groups import GroupState, W
from ..runtime.kernel_workspace import KernelWorkspace, PacketWorkspace
from ..runtime.messages import Message, sign
from ..triton_kernels.device.state import Need
from ..triton_kernels.fused import gather
from ..triton_kernels.fused.alone import multiply_alone
from ..triton_kernels.launch.products import Epilogue
from ..triton_kernels.transports import packets

R = TypeVar("R")

ON_CPU = "shared memory"  # a message's path, where CPU ranks multiply with ATen


class Transfer(NamedTuple):
    """A fused call that all ranks are making. If a method finds no workspace, they all fall back together."""

    state: GroupState
    message: Message
    path: Path
    timeout_s: float

    @property
    def on_cpu(self) -> bool:
        return self.message.path == ON_CPU

    def workspace(self, kind: type[W], need: Need) -> W:
        if (most := self.message.workspace_mib) is not None and need.slot_bytes > most * 2**20:
            raise UnavailableError(f"a call needs {need.slot_bytes:,} bytes, and workspace_mib is {most:g}")
        return self.state.workspace(kind, need, self.state.peers.describe(self.message), self.timeout_s)

    def exchange(self, shape: tuple[int, ...], write: Callable[[torch.Tensor], object], read: Callable[[Any], R]) -> R:
        """If it is `on_cpu`: `write` fills this rank's slot. `read` gets every rank's, and returns new memory."""
        dtype, peers, count = self.message.dtype, self.state.peers, torch.Size(shape).numel()
        workspace = self.workspace(CpuWorkspace, Need(count * dtype.itemsize))
        slots = [slot.view(dtype)[:count].view(shape) for slot in workspace.slots]
        with workspace.exchange(peers.describe(self.message), self.timeout_s, lambda: write(slots[peers.rank])):
            return read(slots)

    def launch(self, need: Need, launcher: Callable[..., R], *operands: Any) -> R:
        """Otherwise: run a launcher of `triton_kernels`."""
        workspace = self.workspace(PacketWorkspace if self.path is Path.PACKETS else KernelWorkspace, need)
        workspace.record.calls[signature := sign(self.message)] = self.state.peers.describe(self.message)
        return workspace.run(lambda call: launcher(call, *operands), signature, self.timeout_s, self.message.transport)

    def block_scaled(
        self, need: Need, left: torch.Tensor, weights: Sequence[torch.Tensor], epilogues: Sequence[Epilogue]
    ) -> list[torch.Tensor]:
        """On the low-latency path: the first few products, if they have block scales. cuBLAS is left the others.

        Peers may have no such product. So `need` is that of the call's exchange, unless that has run already.
        """
        if not (weights and epilogues[0].in_blocks and weights[0].dim() == 2):
            return []
        return self.launch(need, multiply_alone, left, weights, epilogues)

    def all_gather(self, shard: torch.Tensor) -> torch.Tensor:
        """Every rank's `[outer, inner, k]` shard of the message's dtype, as an `[outer * ranks * inner, k]` matrix."""
        (outer, inner, k), ranks = shard.shape, self.state.peers.size
        if self.on_cpu:
            joined = self.exchange(shard.shape, lambda slot: slot.copy_(shard), lambda slots: torch.cat(slots, 1))
            return joined.view(-1, k)
        if self.path is Path.PACKETS:
            exchange = packets.Exchange.gather(ranks, outer, inner * k * shard.itemsize)
            return self.launch(exchange.requirements(), packets.swap, exchange, shard, (outer * ranks * inner, k))
        need = gather.requirements(shard.shape, shard.dtype, ranks)
        return self.launch(need, gather.all_gather_matmul, shard, [], [])[0]
