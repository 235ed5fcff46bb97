"""The rates of a device and its link, which the cost model reads."""

import functools
import json
import re
from enum import StrEnum
from importlib import resources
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


# docs/cost-model.md says where each number comes from. The lines for NVLink are an H100's.
_TABLE = json.loads(resources.files(__package__).joinpath("rates.json").read_text())
_USUAL_CHIP = "H100"


def _rates(name: str, device: str, chip: str, link: str, speed: float = 1.0) -> Rates:
    figures, paths = _TABLE["chips"][chip], _TABLE["links"][link]
    listed = [paths[kind][path] for kind in KINDS for path in PATHS[device]]
    lines = tuple((float(us), rate * speed, float(large_us), large * speed) for us, rate, large_us, large in listed)
    teraflops, memory = float(figures["teraflops"]), float(figures["memory_gb_per_s"])
    return Rates(name, device, figures["multiprocessors"], teraflops, memory, lines)


@functools.cache
def of_gpu(name: str, fast_link: bool) -> Rates:
    """For a GPU with this name, as CUDA gives it. One that the table lacks counts as an H100.

    Only NVLink shows that all ranks have the same chip. So over PCIe all count as H100s, and so choose alike.
    """
    if not fast_link:
        return _rates("over PCIe", "cuda", _USUAL_CHIP, "PCIe")
    chips = _TABLE["chips"]
    chip = next((word for word in re.split(r"\W+", name) if "nvlink_gb_per_s" in chips.get(word, ())), _USUAL_CHIP)
    link_speed = chips[chip]["nvlink_gb_per_s"] / chips[_USUAL_CHIP]["nvlink_gb_per_s"]
    return _rates("over NVLink", "cuda", chip, "NVLink", link_speed)


NVLINK, PCIE = of_gpu(_USUAL_CHIP, True), of_gpu(_USUAL_CHIP, False)
CPU = _rates("on CPU", "cpu", "CPU", "CPU")
