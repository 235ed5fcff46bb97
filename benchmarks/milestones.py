"""When things happen inside a fused kernel. Its transport's hooks are wrapped in others that read the GPU's clock."""

import functools
from dataclasses import dataclass, replace
from unittest import mock

import torch
import triton
import triton.language as tl

from tpbackend.ops import replay
from tpbackend.triton_kernels.device import ptx
from tpbackend.triton_kernels.device.flags import Warp
from tpbackend.triton_kernels.device.state import RECEIVED, Call
from tpbackend.triton_kernels.fused.matmul import Matmul
from tpbackend.triton_kernels.launch import Chip, Launch
from tpbackend.triton_kernels.transports import Hooks, Transport
from tpbackend.triton_kernels.transports.bulk import Piece

from .timing import Run

_START, _LOCATED, _DELIVERED, _MOVED, _STORED = map(tl.constexpr, range(5))
_WORDS = slice(RECEIVED.value + 2, RECEIVED.value + 12)  # spare ones of the state: each event's first and last time
_FIRST_WORD = tl.constexpr(_WORDS.start)


@dataclass(frozen=True, repr=False)
class _TimedHooks(Hooks):
    plain: Hooks | None = None


@triton.jit
def _note(warp: Warp, event: tl.constexpr) -> None:
    """The first time is kept as its complement, so that both words start at zero."""
    code: tl.constexpr = """{
        .reg .pred p;
        .reg .b64 now;
        mov.u32 $0, %laneid;
        setp.eq.u32 p, $0, 0;
        mov.u64 now, %globaltimer;
        @p red.relaxed.gpu.global.max.u64 [$1 + 8], now;
        not.b64 now, now;
        @p red.relaxed.gpu.global.max.u64 [$1], now;
        }"""
    ptx.asm(code, "=&r,l,~{memory}", (warp.call.state + _FIRST_WORD + 2 * event,))


@triton.jit
def _prepare(warp: Warp, params: tl.tuple, hooks: tl.constexpr) -> None:
    plain: tl.constexpr = hooks.plain
    _note(warp, _START)
    plain.prepare(warp, params, hooks)


@triton.jit
def _locate(warp: Warp, params: tl.tuple, index: tl.tensor, hooks: tl.constexpr) -> Piece:
    way: tl.constexpr = hooks.plain.first
    _note(warp, _LOCATED)
    return way.locate(warp, params, index, hooks)


@triton.jit
def _deliver(warp: Warp, params: tl.tuple, piece: Piece, buffer: tl.tensor, hooks: tl.constexpr) -> None:
    way: tl.constexpr = hooks.plain.first
    way.deliver(warp, params, piece, buffer, hooks)
    _note(warp, _DELIVERED)


@triton.jit
def _move(warp: Warp, params: tl.tuple, buffer: tl.tensor, mover: tl.tensor, hooks: tl.constexpr) -> None:
    plain: tl.constexpr = hooks.plain
    plain.move(warp, params, buffer, mover, hooks)
    _note(warp, _MOVED)


@triton.jit
def _publish(warp: Warp, params: tl.tuple, block: tl.tensor, tile: tl.tensor, hooks: tl.constexpr) -> None:
    plain: tl.constexpr = hooks.plain
    _note(warp, _STORED)
    if plain.publish is not None:
        plain.publish(warp, params, block, tile, hooks)


@functools.cache
def timed_hooks(hooks: Hooks) -> Hooks:
    first = replace(hooks.first, locate=_locate, deliver=_deliver)
    wrappers = {"prepare": _prepare, "move": _move, "publish": _publish, "first": first}
    return _TimedHooks(**vars(hooks) | wrappers, plain=hooks)


def _words_of(run: Run) -> list[torch.Tensor]:
    """For each kernel that has both a matmul and bulk copies."""
    beside, kernels = Matmul.beside, []

    def timed(matmul: Matmul, chip: Chip, call: Call, transport: Transport) -> Launch:
        if transport.hooks.first is not None:
            kernels[-1:] = [each.clone() for each in kernels[-1:]]
            kernels.append(call.state[_WORDS].zero_())
            transport = transport._replace(hooks=timed_hooks(transport.hooks))
        return beside(matmul, chip, call, transport)

    with mock.patch.object(Matmul, "beside", timed), mock.patch.object(replay, "run", lambda fused, *_: fused()):
        run()
    return [each.cpu().view(-1, 2) for each in kernels]


def milestones(run: Run, repeats: int = 5) -> list[str]:
    """Median microseconds from each kernel's start: until the ranks have met, and its first and last piece and tile."""
    lines = []
    for samples in zip(*(_words_of(run) for _ in range(repeats)), strict=True):
        firsts, lasts = ~(words := torch.stack(samples))[..., 0], words[..., 1]
        first, last = (((each - firsts[:, :1]).median(0).values / 1000).tolist() for each in (firsts, lasts))
        pieces, tiles = (first[_DELIVERED], last[_MOVED]), (first[_STORED], last[_STORED])
        lines.append("met {:.0f}, pieces {:.0f}-{:.0f}, tiles {:.0f}-{:.0f}".format(first[_LOCATED], *pieces, *tiles))
    return lines
