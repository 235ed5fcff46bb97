"""A process group whose collectives move their real bytes through a rig's peers, on a stream of their own.

The `fake` group moves next to nothing, so on it, fusing nothing would win.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from .rigs import Loopback


class _Work(dist.Work):
    def __init__(self, stream: torch.cuda.Stream, tensors: object) -> None:
        super().__init__()
        self.done, self.tensors = stream.record_event(), tensors

    def wait(self, timeout: object = None) -> bool:
        self.done.wait()
        self.tensors = None
        return True


class CopyingGroup(dist.ProcessGroup):
    def __init__(self, rig: Loopback) -> None:
        super().__init__(rig.rank, rig.ranks)
        self.rig, self.stream = rig, rig.new_stream()

    def _start(self, move: Callable[..., None], outs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> _Work:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for out, source in zip(outs, inputs, strict=True):
                move(out, source)
        return _Work(self.stream, (outs, inputs))

    def allgather_into_tensor_coalesced(self, outs: list, inputs: list, options: object = None) -> _Work:
        return self._start(self.rig.all_gather, outs, inputs)

    def reduce_scatter_tensor_coalesced(self, outs: list, inputs: list, options: object = None) -> _Work:
        return self._start(self.rig.reduce_scatter, outs, inputs)

    def allreduce(self, tensors: list, options: object = None) -> _Work:
        return self._start(self.rig.all_reduce, tensors, tensors)

    # Later PyTorch's names.
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced

    def getBackendName(self) -> str:
        return "copying"

    @property
    def group_name(self) -> str:
        return dist.distributed_c10d._world.pg_names[self]


def copying_rig(name: str, ranks: int) -> Loopback:
    """A rig whose `group` is a `CopyingGroup`."""
    rig = Loopback(name, ranks)
    dist.Backend.register_backend("copying", lambda *_: CopyingGroup(rig), devices=["cpu", "cuda"])
    rig.join(dist.new_group(backend="copying"))
    return rig
