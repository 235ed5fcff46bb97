"""Estimate how long a call takes on each path, and choose the shortest.

Ranks must agree on what crosses the link. But with uneven shards, a gather's weights and a scatter's depth differ
between ranks. So the choice among packets, the workspace and the plain collective assumes a narrow matmul, from sizes
that all ranks have in common. Only the choice between the two paths of the workspace, which look alike to a peer,
sees the matmul's own sizes.
"""

import functools
from typing import NamedTuple

from ..triton_kernels import packets, tuning
from ..triton_kernels.launch import Chip, ceil_div
from .rates import Path, Rates

_LAUNCH_US = 3.0  # the least that a matmul takes
_SLOWNESS = {1: 0.5, 2: 1.0, 4: 2.0}  # of a matmul, by its operands' bytes


class Work(NamedTuple):
    """The first five fields are the same on every rank."""

    kind: str  # "gather", "scatter" or "all_reduce"
    ranks: int
    message_bytes: int  # a shard, or a rank's share of a product
    row_bytes: int  # of what is sent
    merged: bool  # a plain collective would need a check before it
    rows: int  # this rank multiplies `[rows, depth]` by `[depth, width]` for each depth and width
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    itemsize: int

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
    rate = rates.teraflops * 1e6 / _SLOWNESS.get(work.itemsize, 1)
    return sum(
        _LAUNCH_US
        + max(2 * work.rows * k * n / rate, (k * n + work.rows * (k + n)) * work.itemsize / rates.memory / 1e3)
        for k in work.depths
        for n in work.widths
    )


def kernel_us(work: Work, rates: Rates) -> float:
    """The time of our own matmul, whose large tiles suit few rows badly."""
    chip, depth = Chip(90, rates.multiprocessors, 227 << 10), sum(work.depths)
    divided = depth if work.kind == "gather" else 0
    tile = tuning.choose_tile(chip, work.itemsize, work.rows, work.widths, False, divided)
    largest, waves = (
        tuning.candidates(chip, work.itemsize)[0],
        tuning.schedule(chip, tile, work.rows, work.widths, divided).waves,
    )
    wave = 2 * largest.m * largest.n * ceil_div(depth, tile.k) * tile.k * chip.multiprocessors
    return waves * tile.time * wave / (rates.teraflops * 1e6) * _SLOWNESS.get(work.itemsize, 1)


def _narrow_us(work: Work, rates: Rates) -> float:
    """A rank's share of a square 16-bit weight: a transformer's attention output, and its narrowest."""
    return work.message_bytes * work.row_bytes / 2 / (rates.teraflops * 1e6)


def path_us(work: Work, rates: Rates, path: Path, matmul_us: float) -> float:
    latency_us, rate = rates.line(work.kind, path, work.is_small)
    transfer_us = work.received_bytes / rate / 1e3
    if path is not Path.OVERLAPPED:
        return latency_us + transfer_us + matmul_us
    # A matmul cannot start before the first message, or a transfer end before the last tile.
    return latency_us + max(transfer_us, matmul_us) + min(transfer_us, matmul_us) / work.ranks


class Choice(NamedTuple):
    path: Path
    estimate: str


@functools.lru_cache(maxsize=4096)
def choose_path(work: Work, rates: Rates) -> Choice:
    paths = [path for path in rates.paths if path is not Path.PACKETS or work.fits_packets]
    times = {
        path: path_us(work, rates, path, (kernel_us if path is Path.OVERLAPPED else library_us)(work, rates))
        for path in paths
    }
    if work.merged:
        paths.remove(Path.PLAIN)
    narrow_us = _narrow_us(work, rates)
    path = min(paths, key=lambda each: path_us(work, rates, each, narrow_us))
    if path in (Path.OVERLAPPED, Path.SERIAL):
        path = min({Path.OVERLAPPED, Path.SERIAL} & set(paths), key=lambda each: (times[each], each))
    others = ", ".join(f"{each} {time:.0f}" for each, time in times.items() if each is not path)
    return Choice(path, f"{path}, about {times[path]:.0f} µs {rates.name} ({others})")
