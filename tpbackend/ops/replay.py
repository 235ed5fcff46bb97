"""Record a fused call once it comes again with its operands at the same addresses, and replay it from then on.

A training loop gets the same addresses from PyTorch's allocator at each step, and planning and launching take the host
several times as long as a replay.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ..compat.tensors import Intercepted, bytes_at, map_tensors, schema_of_operator, storage_of, tensors_in
from ..runtime.stream_order import order_of
from ..triton_kernels.launch import Launch, driver, steps
from .declaration import Results

# A layer makes about ten calls. One with copies is recorded as a CUDA graph, which takes about 110 KB on the device.
_MOST_CALLS, _MOST_GRAPHS = 4096, 512
_MOST_TRACES = 4  # of one call, whose results may come to lie at other addresses
_PAGE_BYTES = 2 << 20  # the least that PyTorch allocates from the driver
_ALLOCATIONS = {torch.ops.aten.new_empty.default, torch.ops.aten.empty_like.default}
_capturing = threading.Lock()


class _Recording(NamedTuple):
    """A graph's copies hold on to the driver's allocations, and not just to their addresses.

    Once `empty_cache` has freed one, a replay can crash the process, even if another now lies at the same address.
    """

    actions: list[Callable[[int], object]]  # each takes the stream
    allocations: dict[int, int]  # by the driver's number, an address in each

    def is_current(self) -> bool:
        return all(driver.allocation_at(address) == number for number, address in self.allocations.items())

    def launch(self, stream: int) -> None:
        for action in self.actions:
            action(stream)


class _Call:
    """What is known of the calls with the same operands at the same addresses."""

    def __init__(self) -> None:
        self.traces_left = _MOST_TRACES
        self.buffers: list[tuple[torch.Size, torch.dtype]] = []  # that each call allocates
        self.results: list[int] = []  # which of those it returns
        self.recordings: dict[tuple[int, ...], _Recording] = {}  # by the buffers' addresses


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    memory = bytes_at(storage.data_ptr(), storage.nbytes(), tensor.device).untyped_storage()
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Trace:
    """A call can be recorded if its operators only allocate, take views, and write to memory that is there."""

    def __init__(self, fused: Callable[[], Results]) -> None:
        self.buffers: list[torch.Tensor] = []
        self.entries: list[Any] = []  # steps, and functions that call an operator
        self.can_repeat = True
        token = steps.trace.set(self.entries)
        try:
            with Intercepted(self._run_operator):
                self.results = fused()
        finally:
            steps.trace.reset(token)

    def _run_operator(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = target(*args, **kwargs)
        if target in _ALLOCATIONS:
            self.buffers.append(result)
        elif getattr(schema_of_operator(target), "is_mutable", False):
            args, kwargs = map_tensors(_unowned, (args, kwargs))
            self.entries.append(lambda stream: target(*args, **kwargs))
        else:
            self.can_repeat &= {*map(storage_of, tensors_in(result))} == {*map(storage_of, tensors_in(args[:1]))}
        return result

    def record(self, call: _Call, device: torch.device) -> None:
        """Add the recording to `call`, if there can be one."""
        places = {storage_of(buffer): index for index, buffer in enumerate(self.buffers)}
        whole = [x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes() for x in self.results]
        results = [places.get(storage_of(result), -1) for result in self.results]
        if not (self.can_repeat and all(whole)) or -1 in results:
            return
        actions = []
        for is_operator, group in itertools.groupby(self.entries, callable):
            entries = list(group)
            branches = [entry for entry in entries if isinstance(entry, steps.Branch)]
            if is_operator:
                actions += entries
            elif all(isinstance(entry, Launch) for entry in entries):
                actions += [steps.captured([entry], device).launch for entry in entries]
            elif branches[-1] is steps.Branch.JOIN and len(driver.Graph.instantiated) < _MOST_GRAPHS:
                actions.append(steps.captured(entries, device).launch)
            else:  # cuBLAS runs beside the copies
                return
        # Copies go between the slots, which outlast the recording, and the buffers.
        storages = [buffer.untyped_storage() for buffer in self.buffers]
        copied = storages if any(isinstance(entry, steps.Copy) for entry in self.entries) else []
        spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in copied]
        addresses = [address for span in spans for address in (*span[::_PAGE_BYTES], *span[-1:])]
        call.buffers, call.results = [(torch.Size([each.nbytes()]), torch.uint8) for each in storages], results
        for index, result in zip(results, self.results, strict=True):
            call.buffers[index] = result.shape, result.dtype
        allocations = {driver.allocation_at(address): address for address in addresses}
        call.recordings[tuple([buffer.data_ptr() for buffer in self.buffers])] = _Recording(actions, allocations)


def run(fused: Callable[[], Results], calls: dict[Any, _Call], key: Hashable, operands: list[torch.Tensor]) -> Results:
    """`key` must cover all that `fused` can see, but for the operands' addresses and values."""
    if torch.cuda.is_current_stream_capturing():
        return fused()
    key, device = (key, *[operand.data_ptr() for operand in operands]), operands[0].device
    if (call := calls.get(key)) is None:
        if len(calls) >= _MOST_CALLS:
            del calls[next(iter(calls))]
        calls[key] = _Call()
        return fused()
    buffers = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in call.buffers]
    if recording := call.recordings.get(addresses := tuple([buffer.data_ptr() for buffer in buffers])):
        if not recording.allocations or recording.is_current():
            order_of(device).run(recording.launch, False)
            return [buffers[index] for index in call.results]
        del call.recordings[addresses]
        call.traces_left += 1
    del buffers
    if not call.traces_left:
        return fused()
    call.traces_left -= 1
    trace = _Trace(fused)
    # The call itself is under way, and later ones can do without the recording if there is no memory for it.
    with _capturing, contextlib.suppress(driver.DriverError):
        trace.record(call, device)
    return trace.results
