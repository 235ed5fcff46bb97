"""Choose a call's path, from what is the same on every rank."""

import zlib
from typing import NamedTuple

import torch

from ..cost import rates
from ..cost.model import Choice, choose_path
from ..cost.rates import Path, Rates
from ..runtime.groups import GroupState
from ..runtime.journal import Event
from ..runtime.messages import Message, sign
from ..triton_kernels.launch import chip_of
from .declaration import FusedOp
from .transfer import ON_CPU


class Plan(NamedTuple):
    """What all calls with the same settings and sizes do."""

    path: Path | None  # None until the ranks have found out which link they have
    message: Message | None = None  # None if the call runs the program's collectives, and agrees on nothing
    proposal: Message | None = None  # what ranks must have in common to choose the same path at any size
    signature: int = 0
    event: Event | None = None  # for the report


def _choose(op: FusedOp, default: Rates, paths: tuple[Path, ...]) -> Choice:
    profile = rates.from_text(op.settings.profile) if op.settings.profile else default
    return choose_path(op.work(), profile if profile.device == default.device else default, paths)


def estimate(op: FusedOp, device: torch.device) -> str:
    """What the cost model is expected to choose. Which link the ranks have, they find out only as they run."""
    defaults = [rates.NVLINK, rates.PCIE] if op.settings.uses_triton(device) else [rates.CPU] * (device.type == "cpu")
    return "; ".join(dict.fromkeys(_choose(op, default, op.paths).estimate for default in defaults))


def plan(op: FusedOp, state: GroupState) -> Plan:
    settings, device, message, event = op.settings, state.device, op.message(), None
    on_cpu = device.type == "cpu" and not settings.uses_triton(device)
    paths = op.paths if on_cpu or settings.uses_triton(device) else ()
    if 0 in message.shape or not (paths or message.rewrite):
        return Plan(Path.PLAIN)
    operator = message.operator or op.name
    message = message._replace(operator=operator, transport=settings.transport, workspace_mib=settings.workspace_mib)
    if state.refusal:
        return Plan(Path.PLAIN, event=state.fall_back(message, "group", state.refusal))
    rule = repr((on_cpu, settings.path, settings.profile) if paths else ())
    proposal = message._replace(path=f"{zlib.crc32(rule.encode()):08x}")
    if not paths or settings.path != "auto":
        wanted = Path(settings.path) if paths else Path.PLAIN
        usable = [Path.PLAIN, *(each for each in paths if each is not Path.PACKETS or op.work().fits_packets)]
        path = next(each for each in (wanted, Path.SERIAL, Path.PLAIN) if each in usable)
    elif state.fast_link is None and not on_cpu:
        return Plan(None, message, proposal)
    else:
        chip = chip_of(device)
        default = rates.CPU if on_cpu else rates.of_gpu(chip.name, bool(state.fast_link))
        usable = [each for each in paths if each is not Path.OVERLAPPED or chip.multiplies(torch.bfloat16)]
        path, reason = _choose(op, default, tuple(usable))
        event = state.event(message, path, reason)
    if path is Path.PLAIN and not message.rewrite:
        return Plan(path, event=event)
    # The two paths through the kernels' workspace look alike to a peer.
    seen_as = ON_CPU if on_cpu and path is not Path.PLAIN else Path.SERIAL if path is Path.OVERLAPPED else path
    joins = op.join.__func__ is not FusedOp.join.__func__  # type: ignore[attr-defined]
    message = message._replace(path=str(seen_as), joinable=joins and not message.rewrite)
    return Plan(path, message, proposal, sign(message), event)
