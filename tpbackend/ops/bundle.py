"""A run of all-reduces of products, which share transfers once all ranks have the same run."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from ..runtime.messages import Message, dtype_named
from ..triton_kernels.launch.products import multiply
from .all_reduce import MatmulAllReduce
from .declaration import FusedOp, Results, Settings
from .dispatch import dispatch


@dataclass
class MatmulAllReduceBundle(FusedOp):
    """Each result is the sum of some of the program's all-reduces. Each transfer is a call of `MatmulAllReduce`."""

    name = "matmul_all_reduce_bundle"

    inputs: Sequence[torch.Tensor]
    weights: Sequence[torch.Tensor]
    # For each of the program's all-reduces, in its order: three tensors, its number of matmuls, and its result.
    epilogue: Sequence[torch.Tensor | None]
    matmuls: Sequence[int]
    results: Sequence[int]
    # For each result: the transfer in which it travels, side by side with any others, and the name of its dtype.
    transfers: Sequence[int]
    dtypes: str
    reduction: str

    def _call(self, reductions: Sequence[int], settings: Settings) -> MatmulAllReduce:
        """For the sum of some all-reduces that have the same result."""
        starts = list(accumulate(self.matmuls, initial=0))
        terms = [term for index in reductions for term in range(starts[index], starts[index + 1])]
        return MatmulAllReduce(
            settings,
            [self.inputs[term] for term in terms],
            [self.weights[term] for term in terms],
            dtype_named(self.dtypes.split()[self.results[reductions[0]]]),
            [tensor for index in reductions for tensor in self.epilogue[3 * index : 3 * index + 3]],
            reduction=self.reduction,
            merged=[self.matmuls[index] for index in reductions] if reductions[1:] else [],
        )

    @property
    def _written(self) -> list[MatmulAllReduce]:
        return [self._call([index], self.settings) for index in range(len(self.matmuls))]

    def fake(self) -> Results:
        calls = dict(zip(self.results, self._written, strict=True))
        return [calls[result].fake()[0] for result in range(len(self.transfers))]

    def message(self) -> Message:
        calls = self._written
        plan = repr(([call.shape for call in calls], [*self.results], [*self.transfers], self.dtypes))
        rewrite = f"{len(calls)} bundled into {len({*self.transfers})} as {zlib.crc32(plan.encode()):08x}"
        return Message("all_reduce", calls[0].shape, calls[0].dtype, self.reduction, rewrite=rewrite)

    def plain(self) -> Results:
        totals: dict[int, torch.Tensor] = {}
        for result, call in zip(self.results, self._written, strict=True):
            (total,) = call.plain()
            totals[result] = totals[result].add_(total) if result in totals else total
        return [totals[result] for result in range(len(totals))]

    def rewritten(self) -> Results:
        totals: dict[int, torch.Tensor] = {}
        for transfer in dict.fromkeys(self.transfers):
            settings = self.settings._replace(call_id=self.settings.call_id and f"{self.settings.call_id} {transfer}")
            results = _places(self.transfers, transfer)
            calls = [self._call(_places(self.results, result), settings) for result in results]
            totals.update(zip(results, _side_by_side(calls) if calls[1:] else dispatch(calls[0]), strict=True))
        return [totals[result] for result in range(len(totals))]


def _places(values: Sequence[int], wanted: int) -> list[int]:
    return [index for index, value in enumerate(values) if value == wanted]


def _side_by_side(calls: list[MatmulAllReduce]) -> Results:
    """The results of calls with the same rows and dtype, from one transfer. It has no matmul of its own."""
    joined, first = torch.cat([multiply(*call.product()) for call in calls], 1), calls[0]
    nothing = [joined.new_empty(len(joined), 0)], [joined.new_empty(0, joined.shape[1])]
    sent = MatmulAllReduce(first.settings, *nothing, first.dtype, [None, None, joined], reduction=first.reduction)
    parts = dispatch(sent)[0].split([call.shape[1] for call in calls], 1)
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]
