"""The rigs: where the peers are, and how each contender reaches them."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from torch.testing._internal.distributed.fake_pg import FakeStore

from tpbackend.cost import rates
from tpbackend.ops import replay
from tpbackend.runtime import loopback, topology
from tpbackend.runtime.groups import state_of
from tpbackend.runtime.kernel_workspace import PacketWorkspace
from tpbackend.runtime.sharing import gpu_sharing
from tpbackend.runtime.workspace import Memory, Workspace
from tpbackend.triton_kernels.device.state import RECEIVED
from tpbackend.triton_kernels.fused import replicate, scatter
from tpbackend.triton_kernels.launch import driver, tuning

from . import timing
from .partitions import partitions

DTYPE = torch.bfloat16
LOOPBACKS = ("scale", "solo", "link")
SCALE = 8  # how many times fewer SMs and tokens the scale rig has, and how much slower PCIe is than NVLink
SCALE_MULTIPROCESSORS = 16


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=DTYPE, device="cuda")


def _bytes(size: int, *, on_host: bool) -> torch.Tensor:
    if not on_host:
        return torch.empty(size, dtype=torch.uint8, device="cuda")
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    layout = {"shape": (size,), "typestr": "|u1", "data": (pinned.data_ptr(), False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout, keep_alive=pinned), device="cuda")


def _shrink() -> Callable[[], torch.cuda.Stream]:
    """Confine this process to a few SMs, and scale down tpbackend's size thresholds to match."""
    (part,) = partitions(1, SCALE_MULTIPROCESSORS)
    torch.cuda.set_stream(part.new_stream())
    part.tell_libraries()
    torch.autograd.set_multithreading_enabled(False)  # another thread would have another cuBLAS
    capture, side = part.new_stream(), part.new_stream()
    timing.capture_stream = lambda: capture
    symmetric_memory._get_backend_stream = lambda priority=0: side
    tuning.SLICE_BYTES //= SCALE
    replicate._ROUND_BYTES[True] //= SCALE
    tuning.LARGE_MESSAGE //= SCALE
    return part.new_stream


def _scaled_rates() -> str:
    """NVLink's, for the cost model of a GPU with an eighth of the SMs and of the link. An SM reads 55 GB/s at most."""
    whole, count = rates.NVLINK, SCALE_MULTIPROCESSORS
    lines = tuple((us, rate / SCALE, large_us, large / SCALE) for us, rate, large_us, large in whole.lines)
    teraflops = whole.teraflops * count / whole.multiprocessors
    return str(whole._replace(multiprocessors=count, teraflops=teraflops, memory=55.0 * count, lines=lines))


class Loopback:
    """Rank 0 of a group whose peers are buffers of random numbers: in this GPU on solo, and else across PCIe."""

    rank = 0
    _starts: Sequence[torch.Tensor] = ()  # of the peers' slots

    def __init__(self, name: str, ranks: int) -> None:
        self.name, self.ranks, self.on_host, self.fast_link = name, ranks, name != "solo", name != "link"
        topology.has_fast_links = lambda: self.fast_link
        self.new_stream = _shrink() if name == "scale" else torch.cuda.Stream
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        self.dtype, self.moved_bytes, self.profile = DTYPE, 0, _scaled_rates() if name == "scale" else None
        self.join(dist.new_group())
        symmetric_memory.get_symm_mem_workspace = self._async_tp_workspace

    def join(self, group: dist.ProcessGroup) -> None:
        """Go on with this group, which has no workspace yet."""
        torch.cuda.synchronize()
        # Each contender has peers of its own. Outgrown ones stay in `_peers`, since a CUDA graph may still read them.
        self.group, self.slots, self._far, self._async_tp, self._peers = group, None, None, None, []
        self._starts = ()
        loopback.play_peers(group, self._provide)

    def _random(self, memory: torch.Tensor) -> None:
        """The bytes of another type would read as NaNs and giants."""
        memory.view(self.dtype).copy_(random(len(memory) // self.dtype.itemsize))

    def _peer(self, size: int) -> torch.Tensor:
        self._peers.append(_bytes(-(-size // 2048) * 2048, on_host=self.on_host))
        self._random(self._peers[-1])
        return self._peers[-1]

    def _ranks(self, size: int) -> list[torch.Tensor]:
        return [_bytes(size, on_host=False), *(self._peer(size) for _ in range(1, self.ranks))]

    def fill_peers(self, fill: Callable[[torch.Tensor], object] | None = None) -> None:
        for memory in self._peers:
            (fill or self._random)(memory)

    def hold(self, dtype: torch.dtype) -> None:
        """Make the peers' numbers of this type."""
        if dtype != self.dtype:
            self.dtype = dtype
            self.fill_peers()

    def start_slots_with(self, contents: Sequence[torch.Tensor]) -> None:
        """For each peer, in the workspaces that this group makes from now on."""
        self._starts = contents

    def _provide(self, size: int) -> Memory:
        self.slots = self._ranks(size)
        for slot, start in zip(self.slots[1:], self._starts, strict=False):
            slot[: start.nbytes] = start.view(torch.uint8)
        return Memory(self.slots, mirrored=True, fast_link=self.fast_link)

    def _async_tp_workspace(self, group_name: str, min_size: int) -> SimpleNamespace:
        """Its barriers do nothing here, which favours async-TP."""
        if self._async_tp is None or len(self._async_tp[0]) < min_size:
            self._async_tp = self._ranks(min_size)

        def get_buffer(rank: int, shape: Sequence[int], dtype: torch.dtype, storage_offset: int = 0) -> torch.Tensor:
            self.moved_bytes += math.prod(shape) * dtype.itemsize * (rank != self.rank)  # each is copied once
            return self._async_tp[rank].view(dtype)[storage_offset:][: math.prod(shape)].view(shape)

        return SimpleNamespace(rank=0, world_size=self.ranks, get_buffer=get_buffer, barrier=lambda channel=0: None)

    def workspace_bytes(self, contender: str) -> int:
        memory = {"tpbackend": self.slots, "async-TP": self._async_tp}.get(contender)
        return len(memory[0]) if memory else 0

    def _from_peers(self, size: int) -> torch.Tensor:
        if self._far is None or len(self._far) < size:
            self._far = self._peer(size)
        self.moved_bytes += size
        return self._far[:size]

    def receive(self, target: torch.Tensor) -> None:
        """One copy of as many bytes as `target` has."""
        target.view(torch.uint8).copy_(self._from_peers(target.nbytes).view(*target.shape[:-1], -1))

    def all_gather(self, out: torch.Tensor, shard: torch.Tensor) -> None:
        """The peers' shards come in one copy, or with this rank's in one kernel if they are small."""
        whole, own = out.view(-1), shard.reshape(-1)
        if shard.nbytes < tuning.LARGE_MESSAGE:
            torch.cat([own, self._from_peers(out.nbytes - shard.nbytes).view(own.dtype)], out=whole)
        else:
            whole[: len(own)].copy_(own)
            self.receive(whole[len(own) :])

    def gathered(self, own: torch.Tensor) -> torch.Tensor:
        self.all_gather(parts := own.new_empty(self.ranks, *own.shape), own)
        return parts

    def all_reduce(self, out: torch.Tensor, whole: torch.Tensor) -> None:
        """In one shot, or as a scatter and a gather where that is quicker."""
        if whole.nbytes <= (32 << 10 if self.on_host else 512 << 10) or whole.numel() % self.ranks:
            torch.sum(self.gathered(whole), 0, out=out)
        else:
            self.all_gather(out, self.gathered(whole.view(self.ranks, -1)[0]).sum(0))

    def reduce_scatter(self, out: torch.Tensor, whole: torch.Tensor, spent: bool = False) -> None:
        """One copy and one sum. The peers' rows may overwrite a product that is `spent`."""
        parts = whole.view(self.ranks, *out.shape)
        if spent:
            self.receive(parts[1:])
        torch.sum(parts if spent else self.gathered(parts[0]), 0, out=out)

    def all_to_all(self, sent: torch.Tensor, given: Sequence[int] = (), received: Sequence[int] = ()) -> torch.Tensor:
        """The peers' rows come in one copy, and this rank's own cost nothing. The splits are equal by default."""
        out = sent.new_empty(sum(received) if received else len(sent), *sent.shape[1:])
        if len(remote := out[received[0] if received else len(sent) // self.ranks :]):
            self.receive(remote)
        return out

    @property
    def has_packets(self) -> bool:
        """Whether `slots` are those of the low-latency path."""
        return any(
            each.memory.buffers is self.slots for each in self._workspaces() if isinstance(each, PacketWorkspace)
        )

    def _workspaces(self) -> list[Workspace]:
        return state_of(self.group, torch.device("cuda", 0)).workspaces

    def skip_packets(self) -> None:
        """Let `slots` be those of the other kernels, if the last workspace to be made was for packets."""
        self.slots = [each for each in self._workspaces() if not isinstance(each, PacketWorkspace)][-1].memory.buffers

    def in_slots(self, like: torch.Tensor) -> torch.Tensor:
        """`like`, and then what each peer's slot holds where this rank's would hold that."""
        peers = [slot.view(like.dtype)[: like.numel()].view(like.shape) for slot in self.slots[1:]]
        return torch.stack([each.view(torch.uint8) for each in (like.contiguous(), *peers)]).view(like.dtype)

    def exact_gather(self, shard: torch.Tensor) -> torch.Tensor:
        """A packet comes back as that of the peer to which it is sent."""
        return shard.repeat(self.ranks, 1) if self.has_packets else self.in_slots(shard).flatten(0, 1)

    def exact_sum(self, partial: torch.Tensor) -> torch.Tensor:
        """The scatter's result. It also does the peers' part of a push, by putting their rows in this rank's slot."""
        rows, n = len(partial) // self.ranks, partial.shape[1]
        if self.has_packets:
            return partial.view(self.ranks, rows, n).sum(0)
        widths = [part.n for part in scatter.Problem(1, self.ranks, rows, n, DTYPE, average=False).slices()]
        sums = []
        for own in partial[:rows].split(widths, 1):  # a peer's slot holds one slice of columns at a time
            parts = self.in_slots(own.to(DTYPE))
            self.slots[0].view(DTYPE)[: parts.numel()].copy_(parts.flatten())
            sums.append(own + parts[1:].float().sum(0))
        return torch.cat(sums, 1)

    @contextlib.contextmanager
    def watching(self, *, answered: bool = False) -> Iterator[None]:
        """Count in `moved_bytes` what crosses the link: as the kernels tally it, and copy by copy.

        If pushes are `answered`, each peer sends this rank some of its numbers in return.
        """

        def received() -> int:
            return 16 * sum(int(each.state[RECEIVED.value]) for each in self._workspaces())

        def copy(stream: int, target: int, source: int, size: int) -> None:
            for slot in self.slots[1:]:
                self.moved_bytes += size * any(0 <= end - slot.data_ptr() < len(slot) for end in (target, source))
                if answered and 0 <= (offset := target - slot.data_ptr()) < len(slot):
                    return copy_bytes(stream, self.slots[0].data_ptr() + offset, target, size)
            return copy_bytes(stream, target, source, size)

        copy_bytes, self.moved_bytes = driver.copy, -received()
        with mock.patch.object(replay, "run", lambda fused, *_: fused()), mock.patch.object(driver, "copy", copy):
            yield
        self.moved_bytes += received()


class Real:
    """The ranks that torchrun started, with NCCL."""

    name, fast_link, profile = "real", True, None

    def __init__(self) -> None:
        self.rank, self.ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.shares_gpu = torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"])
        if self.shares_gpu:
            os.environ.update(gpu_sharing(self.rank))
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl")
        self.group = dist.group.WORLD

    def hold(self, dtype: torch.dtype) -> None:
        """Real peers bring their own numbers."""

    def gathered(self, own: torch.Tensor) -> torch.Tensor:
        dist.all_gather_into_tensor(parts := own.new_empty(self.ranks, *own.shape), own)
        return parts

    def exact_gather(self, shard: torch.Tensor) -> torch.Tensor:
        return self.gathered(shard.view(torch.uint8)).view(shard.dtype).flatten(0, 1)

    def reduce_scatter(self, out: torch.Tensor, whole: torch.Tensor, spent: bool = False) -> None:
        dist.reduce_scatter_tensor(out, whole)

    def all_to_all(self, sent: torch.Tensor, given: Sequence[int] = (), received: Sequence[int] = ()) -> torch.Tensor:
        out = sent.new_empty(sum(received) if received else len(sent), *sent.shape[1:])
        dist.all_to_all_single(out, sent, list(received) or None, list(given) or None)
        return out

    def receive(self, target: torch.Tensor) -> None:
        workspace = symmetric_memory.get_symm_mem_workspace(self.group.group_name, len(target))
        target.copy_(workspace.get_buffer((self.rank + 1) % self.ranks, target.shape, torch.uint8))

    def exact_sum(self, partial: torch.Tensor) -> torch.Tensor:
        out = partial.new_empty(len(partial) // self.ranks, partial.shape[1])
        self.reduce_scatter(out, partial)
        return out


Rig = Loopback | Real
