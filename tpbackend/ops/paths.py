"""Choose a call's path as it runs, so that a new size needs no new graph."""

import functools
from collections.abc import Callable

import torch

from ..runtime import journal
from ..runtime.device import KernelWorkspace
from ..runtime.groups import has_fast_link
from . import rates
from .costs import Work, choose_path
from .library import Algorithm
from .rates import Path, Rates

AUTO = "auto"
_FORCED = {"": Path.OVERLAPPED, **{str(path): path for path in Path}}


def rates_for(label: str, default: Rates) -> Rates:
    """A profile serves the kind of device that it was made on."""
    return default if label == AUTO or (profile := rates.from_text(label)).device != default.device else profile


def route(
    algorithm: Algorithm,
    label: str,
    work: Callable[[], Work],
    group: str,
    device: torch.device,
    call: str,
    timeout_s: float,
    site: tuple[str, int] | None = None,
) -> Path:
    """`label` is the call's `path`: `AUTO`, a profile's rates as text, or a path to take, by default the overlapped."""
    if algorithm is Algorithm.PLAIN:
        return Path.PLAIN
    if (forced := _FORCED.get(label)) is not None:
        return Path.SERIAL if forced is Path.PACKETS and not work().fits_packets else forced
    if algorithm is Algorithm.HOST:
        fast = None
    elif (fast := has_fast_link(KernelWorkspace, group, device, call, timeout_s, site)) is None:
        return Path.PLAIN
    path, event = _choice(label, fast, work(), group, call)
    journal.note(event)
    return path


@functools.lru_cache(maxsize=4096)
def _choice(label: str, fast_link: bool | None, work: Work, group: str, call: str) -> tuple[Path, journal.Event]:
    """`fast_link` is None on CPUs."""
    default = rates.CPU if fast_link is None else rates.NVLINK if fast_link else rates.PCIE
    path, estimate = choose_path(work, rates_for(label, default))
    return path, journal.Event(group, call, path, estimate, fallback=False)
