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


def _h100(name: str, *lines: Lines) -> Rates:
    return Rates(name, "cuda", 132, 680.0, 2800.0, lines)


def _nvlink(plain: tuple[float, float], workspace: tuple[float, float]) -> list[Lines]:
    """One kind's lines, from the latencies for small and large messages. Half of a packet is its tags."""
    return [*((small, 450, large, 450) for small, large in (plain, workspace, workspace)), (4, 225, 4, 225)]


def _cpu(*lines: tuple[float, float]) -> Rates:
    """For each kind: Gloo's latency and rate, and the workspace's."""
    return Rates("on CPU", "cpu", 1, 0.14, 18.0, tuple(line * 2 for line in lines))


# docs/cost-model.md says where each number comes from.
NVLINK = _h100("over NVLink", *_nvlink((10, 20), (10, 11)), *_nvlink((10, 20), (10, 13)), *_nvlink((15, 25), (10, 21)))
PCIE = _h100(
    "over PCIe",
    *((1.9, 50.1, 31, 54.1), (9.6, 48.2, 37, 54.1), (3.5, 25.8, 56, 55.1), (0.1, 28.1, 0.1, 28.1)),
    *((5.3, 48, 35, 52.2), (13, 52.4, 25, 52.4), (9.5, 38.4, 34, 51.7), (0.1, 27, 0.1, 27)),
    *((7.1, 47.1, 63, 53), (11, 49.3, 63, 53.3), (8.2, 39.8, 77, 53.2), (2.4, 30.2, 2.4, 30.2)),
)
CPU = _cpu((800, 0.6), (420, 2.0), (850, 0.4), (470, 5.0), (580, 1.0), (330, 5.0))
