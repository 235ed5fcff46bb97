"""The rates of a device and its link, which the cost model reads."""

import functools
from enum import StrEnum
from typing import NamedTuple


class Path(StrEnum):
    PLAIN = "plain"  # the group's own collective, and the library's matmul
    SERIAL = "serial"  # the workspace, and the library's matmul
    OVERLAPPED = "overlapped"  # the workspace, and our matmul beside the transfer
    PACKETS = "low latency"  # one kernel whose data carries its own flags, and the library's matmul


KINDS = ("gather", "scatter", "all_reduce")
PATHS = {"cuda": tuple(Path), "cpu": (Path.PLAIN, Path.SERIAL)}

# A latency in microseconds and the received GB/s, for small messages and then for large ones.
Lines = tuple[float, float, float, float]


class Rates(NamedTuple):
    name: str  # how an estimate names them
    device: str
    multiprocessors: int
    teraflops: float  # of a large 16-bit matmul
    memory: float  # GB/s
    lines: tuple[Lines, ...]  # for each kind, and within it for each path

    @property
    def paths(self) -> tuple[Path, ...]:
        return PATHS[self.device]

    def line(self, kind: str, path: Path, small: bool) -> tuple[float, float]:
        lines = self.lines[KINDS.index(kind) * len(self.paths) + self.paths.index(path)]
        return lines[:2] if small else lines[2:]

    def __str__(self) -> str:
        """In a form that any generated code can hold."""
        return " ".join(map(str, [*self[1:5], *(number for lines in self.lines for number in lines)]))


@functools.cache
def from_text(text: str) -> Rates:
    device, multiprocessors, *words = text.split()
    teraflops, memory, *numbers = map(float, words)
    lines = tuple(zip(numbers[::4], numbers[1::4], numbers[2::4], numbers[3::4], strict=True))
    return Rates("by the profile", device, int(multiprocessors), teraflops, memory, lines)


_GUESS = ((12.0, 450.0, 20.0, 450.0), (10.0, 450.0, 10.0, 450.0), (10.0, 450.0, 10.0, 450.0), (4.0, 225.0, 4.0, 225.0))
NVLINK = Rates("over NVLink", "cuda", 132, 680.0, 2800.0, _GUESS * 3)
PCIE = Rates("over PCIe", "cuda", 132, 680.0, 2800.0, _GUESS * 3)
CPU = Rates("on CPU", "cpu", 1, 0.1, 10.0, ((300.0, 1.0, 300.0, 1.0), (100.0, 3.0, 100.0, 3.0)) * 3)
