"""Tell a wrong result from one that was rounded differently."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from ..compat.tensors import storage_of
from .simulator import Fault, Outcome

_MARGIN = 4
_NOISY_RUNS = 8


def _named(outcome: Outcome) -> dict[str, torch.Tensor]:
    inputs = {f"input {index}": x for index, x in enumerate(outcome.inputs)}
    return inputs | {f"output {index}": x for index, x in enumerate(outcome.outputs)}


def _form(x: torch.Tensor) -> str:
    strides = [stride if size > 1 and x.numel() else "any" for size, stride in zip(x.shape, x.stride(), strict=True)]
    return f"{list(x.shape)} {x.dtype} with strides [{', '.join(map(str, strides))}]"


def _check_forms(rank: int, actual: Outcome, expected: Outcome) -> None:
    if len(actual.outputs) != len(expected.outputs):
        raise Fault(f"on rank {rank}, there are {len(actual.outputs)} outputs in place of {len(expected.outputs)}")
    ours, theirs = _named(actual), _named(expected)
    for name in theirs:
        if _form(ours[name]) != _form(theirs[name]):
            raise Fault(f"on rank {rank}, {name} is {_form(ours[name])} in place of {_form(theirs[name])}")
    memory = {name: (storage_of(ours[name]), storage_of(theirs[name])) for name in theirs}
    for (a, (a_now, a_before)), (b, (b_now, b_before)) in itertools.combinations(memory.items(), 2):
        if a_now == b_now and a_before != b_before:
            raise Fault(f"on rank {rank}, {b} now shares its memory with {a}")


def _distances(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Zero between equal infinities and between NaNs, and infinite between either and a number."""
    a, b = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (a, b))
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))


def _rounding(x: torch.Tensor) -> float:
    return torch.finfo(x.dtype).eps * x.double().abs().nan_to_num(0, 0).max().item() if x.is_floating_point() else 0


def _is_within_noise(error: torch.Tensor, moved: torch.Tensor) -> bool:
    """An element at the edge of overflow excuses only itself."""
    return bool((error <= _MARGIN * moved.clamp(min=moved.nan_to_num(0, 0).max())).all())


def compare(actual: Sequence[Outcome], expected: Sequence[Outcome], rerun: Callable[..., Sequence[Outcome]]) -> None:
    """Raise a `Fault` unless rounding explains all differences.

    How much it explains depends on the program: terms may cancel, or pass through a narrow dtype. So `rerun` repeats
    the original with noise in the last bit of every value, and a tensor may be a few times as far off as that makes it.
    """
    for rank, pair in enumerate(zip(actual, expected, strict=True)):
        _check_forms(rank, *pair)
    noisy = functools.cache(lambda seed: list(map(_named, rerun(noise=torch.Generator().manual_seed(seed)))))
    for rank, ours in enumerate(map(_named, actual)):
        for name, wanted in _named(expected[rank]).items():
            if torch.equal(ours[name], wanted):
                continue
            error = _distances(ours[name], wanted)
            moves = (_distances(noisy(seed)[rank][name], wanted) for seed in range(_NOISY_RUNS))
            if error.max() > _MARGIN * _rounding(wanted) and not any(_is_within_noise(error, each) for each in moves):
                place = tuple(map(int, torch.unravel_index(error.argmax(), error.shape))) if error.ndim else ()
                values = f"{ours[name][place].item():.8g} in place of {wanted[place].item():.8g}"
                what = "changed" if name.startswith("input") else "wrong"
                raise Fault(f"on rank {rank}, {name} is {what}: element {list(place)} is {values}")
