"""Estimate how long a call takes on each path, and choose the shortest.

Ranks must agree on what crosses the link. But with uneven shards, a gather's weights and a scatter's depth differ
between ranks. So the choice among packets, the workspace and the plain collective assumes a narrow matmul, from sizes
that all ranks have in common. Only the choice between the two paths of the workspace, which look alike to a peer,
sees the matmul's own sizes.
"""

from collections.abc import Collection
from typing import NamedTuple

from ..triton_kernels.launch import Chip, ceil_div, tuning
from ..triton_kernels.transports import packets
from .rates import Path, Rates

_IN_WORKSPACE = (Path.SERIAL, Path.OVERLAPPED)
_LAUNCH_US = 3.0  # the least that a matmul takes
_BENEFIT_OF_DOUBT = 0.98  # no gather of a forward pass has a matmul as narrow as the one that is assumed
SLOWNESS = {1: 0.5, 2: 1.0, 4: 2.0}  # of a matmul, by its operands' bytes


class Work(NamedTuple):
    """The first four fields are the same on every rank."""

    kind: str  # "gather", "scatter" or "all_reduce"
    ranks: int
    message_bytes: int  # a shard, or a rank's share of a product
    row_bytes: int  # of what is sent
    rows: int = 0  # this rank multiplies `[rows, depth]` by `[depth, width]` for each depth and width
    depths: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    itemsize: int = 2
    promoted: bool = False  # float8 products are summed in float32, which only the smaller tile can do
    in_blocks: bool = False  # they have scales for blocks, which cuBLAS needs two kernels to lay out

    @property
    def received_bytes(self) -> int:
        return self.message_bytes * (self.ranks - 1) * (2 if self.kind == "all_reduce" else 1)

    @property
    def is_small(self) -> bool:
        return self.message_bytes < tuning.LARGE_MESSAGE

    @property
    def fits_packets(self) -> bool:
        return self.is_small and self.row_bytes % packets.WORD == 0


def library_us(work: Work, rates: Rates) -> float:
    """The time of cuBLAS's matmuls, or of ATen's."""
    rate = rates.teraflops * 1e6 / SLOWNESS.get(work.itemsize, 1)
    sizes = [(2 * work.rows * k * n, k * n + work.rows * (k + n)) for k in work.depths for n in work.widths]
    launches_us = _LAUNCH_US * (1 + 2 * work.in_blocks)
    return sum(launches_us + max(flops / rate, moved * work.itemsize / rates.memory / 1e3) for flops, moved in sizes)


def kernel_us(work: Work, rates: Rates) -> float:
    """The time of our own matmul, whose large tiles suit few rows badly."""
    chip, depth = Chip(90, rates.multiprocessors, 227 << 10), sum(work.depths)
    divided = depth if work.kind == "gather" else 0
    tile = tuning.choose_tile(chip, work.itemsize, work.rows, work.widths, work.promoted, divided)
    largest = tuning.candidates(chip, work.itemsize)[0]
    waves = tuning.schedule(chip, tile, work.rows, work.widths, divided).waves
    wave = 2 * largest.m * largest.n * ceil_div(depth, tile.k) * tile.k * chip.multiprocessors
    return waves * tile.time * wave / (rates.teraflops * 1e6) * SLOWNESS.get(work.itemsize, 1)


def busy_us(work: Work, path: Path, gb_per_s: float, matmul_us: float) -> float:
    """A call's time, less its latency."""
    transfer_us = work.received_bytes / gb_per_s / 1e3
    if path is not Path.OVERLAPPED:
        return transfer_us + matmul_us
    # A matmul cannot start before the first message, or a transfer end before the last tile.
    return max(transfer_us, matmul_us) + min(transfer_us, matmul_us) / work.ranks


def path_times(work: Work, rates: Rates, paths: Collection[Path] = tuple(Path)) -> dict[Path, float]:
    times = {}
    for path in rates.paths:
        if path in (*paths, Path.PLAIN) and (path is not Path.PACKETS or work.fits_packets):
            latency_us, gb_per_s = rates.line(work.kind, path, work.is_small)
            matmul_us = (kernel_us if path is Path.OVERLAPPED else library_us)(work, rates)
            times[path] = latency_us + busy_us(work, path, gb_per_s, matmul_us)
    return times


def _narrow(work: Work) -> Work:
    """With a rank's share of a square 16-bit weight: a transformer's attention output, and its narrowest."""
    rows, whole = ceil_div(work.message_bytes * work.ranks, work.row_bytes), ceil_div(work.row_bytes, 2)
    depths, widths = [(whole,), (ceil_div(whole, work.ranks),)][:: 1 if work.kind == "gather" else -1]
    return work._replace(rows=rows, depths=depths, widths=widths, itemsize=2, promoted=False, in_blocks=False)


class Choice(NamedTuple):
    path: Path
    estimate: str


def choose_path(work: Work, rates: Rates, paths: Collection[Path] = tuple(Path)) -> Choice:
    """Among an operator's fused `paths`, and the plain one."""
    times, common = path_times(work, rates, paths), path_times(_narrow(work), rates, paths)
    if work.itemsize > 2 or work.depths == (0,):  # our matmul has no float32, or there is nothing to overlap
        times.pop(Path.OVERLAPPED, None)
    if Path.OVERLAPPED in common:
        # One path stands for the workspace. With few rows, a matmul's estimate is off by more than overlap could gain,
        # so it is the serial one, which has the same matmul as its rivals.
        del common[Path.OVERLAPPED if work.is_small else Path.SERIAL]
    if Path.OVERLAPPED in common and work.kind == "gather":
        common[Path.OVERLAPPED] *= _BENEFIT_OF_DOUBT
    path = min(common, key=common.__getitem__)
    if path in _IN_WORKSPACE:
        path = min((each for each in times if each in _IN_WORKSPACE), key=times.__getitem__)
    others = ", ".join(f"{each} {time:.0f}" for each, time in times.items() if each is not path)
    return Choice(path, f"{path}, about {times[path]:.0f} µs {rates.name} ({others})")
