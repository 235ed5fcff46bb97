"""Random chains of views, splits and cats, as data that can be sent to a rank."""

import math

import torch
from hypothesis import strategies as st


def _rejoin(x, dim, parts, order, onto):
    pieces = x.chunk(parts, dim)
    return torch.cat([pieces[index] for index in order], onto)


_STEPS = {
    "reshape": torch.reshape,
    "permute": torch.permute,
    "transpose": torch.transpose,
    "clone": torch.clone,
    "unsqueeze": torch.unsqueeze,
    "select": torch.select,
    "slice": lambda x, dim, *bounds: x[(slice(None),) * (dim % x.ndim) + (slice(*bounds),)],
    "expand": lambda x: x.expand(2, *x.shape),
    "restack": lambda x, dim, onto: torch.stack(x.unbind(dim), onto),
    "rejoin": _rejoin,
    "swap_parts": lambda x, dim, first: torch.cat(x.split([first, x.shape[dim] - first], dim)[::-1], dim),
}


def apply(steps, x):
    for name, *arguments in steps:
        x = _STEPS[name](x, *arguments)
    return x


def divisors(number):
    return st.sampled_from([divisor for divisor in range(1, number + 1) if number % divisor == 0])


@st.composite
def _step(draw, shape, keep_all):
    dims = st.integers(-len(shape), len(shape) - 1)
    dim = draw(dims)
    names = ["rejoin", "rejoin", "reshape", "permute", "transpose", "clone", "unsqueeze", "restack"]
    match name := draw(st.sampled_from(names if keep_all else [*names, "slice", "select", "expand", "swap_parts"])):
        case "reshape":
            left, sizes = math.prod(shape), []
            for _ in range(draw(st.integers(0, 3))):
                sizes.append(draw(divisors(left)))
                left //= sizes[-1]
            return name, (*sizes, left)
        case "permute":
            return name, tuple(draw(st.permutations(range(len(shape)))))
        case "transpose" | "restack" if shape[dim] <= 12:
            return name, dim, draw(dims)
        case "unsqueeze":
            return name, dim
        case "select" if len(shape) > 1:
            return name, dim, draw(st.integers(-shape[dim], shape[dim] - 1))
        case "slice":
            start = draw(st.integers(0, shape[dim] - 1))
            stop = draw(st.integers(start + 1, shape[dim] + 1))
            return name, dim, start - draw(st.sampled_from([0, shape[dim]])), stop, draw(st.sampled_from([1, 1, 2]))
        case "expand":
            return (name,)
        case "swap_parts":
            return name, dim, draw(st.integers(0, shape[dim]))
        case "rejoin":
            parts = draw(divisors(math.gcd(shape[dim], 12)))
            orders = [st.just(range(parts))]
            if not keep_all:
                orders += [st.permutations(range(parts)), st.lists(st.integers(0, parts - 1), min_size=1, max_size=4)]
            return name, dim, parts, tuple(draw(st.one_of(orders))), draw(dims)
    return ("clone",)


@st.composite
def chains(draw, shape, keep_all=False, longest=5):
    """With `keep_all`, each element comes out exactly once."""
    steps, x = [], torch.empty(shape)
    for _ in range(draw(st.integers(1, longest))):
        steps.append(draw(_step(x.shape, keep_all)))
        x = apply(steps[-1:], x)
    return steps
