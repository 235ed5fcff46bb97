"""What a graph's guards say of the numbers that divide its symbolic sizes."""

import math
import weakref
from collections import defaultdict
from typing import Any

from torch.utils._sympy.functions import FloorDiv

Divisors = frozenset[tuple[Any, int]]

# For each shape environment: how many guards and remainders it had, and the answer then.
_known: weakref.WeakKeyDictionary[Any, tuple[tuple[int, int], Divisors]] = weakref.WeakKeyDictionary()


def known_divisors(shape_env: Any) -> Divisors:
    """Each symbol that is provably a multiple of more than 1, with the greatest such number."""
    counts = len(shape_env.guards), len(shape_env.divisible)
    if (known := _known.get(shape_env)) is None or known[0] != counts:
        known = _known[shape_env] = counts, _from_guards(shape_env)
    return known[1]


def _is_quotient(size: Any) -> bool:
    return isinstance(size, FloorDiv) and size.args[0].is_Symbol and size.args[1].is_Integer and size.args[1] > 0


def _from_guards(shape_env: Any) -> Divisors:
    divisors: defaultdict[Any, int] = defaultdict(lambda: 1)

    def note(symbol: Any, divisor: Any) -> None:
        divisors[symbol] = math.lcm(divisors[symbol], int(divisor))

    # A view that infers a size checks only the number of elements: `b * s == 8 * b * (s // 8)`.
    equations = [guard.expr for guard in shape_env.guards if guard.expr.is_Equality and guard.expr.has(FloorDiv)]
    for equation in (each.xreplace(shape_env.replacements) for each in equations):
        for quotient in filter(_is_quotient, equation.atoms(FloorDiv)):
            symbol, divisor = quotient.args
            for whole, parts in (equation.args, equation.args[::-1]):
                if (rest := whole / symbol).is_positive and rest * divisor * quotient == parts:
                    note(symbol, divisor)
    # Where `24 * b` divides `3 * b * s`, 8 divides `s`.
    ratios = [(each.args[0] / each.args[1]).xreplace(shape_env.replacements) for each in shape_env.divisible]
    multiples = [(size, fraction.q) for fraction, size in (each.as_coeff_Mul(rational=True) for each in ratios)]
    for symbol, divisor in multiples:
        if symbol.is_Symbol:
            note(symbol, divisor)
    # The ranks divide the heads, of which there are `s // 8`.
    for quotient, divisor in sorted((each for each in multiples if _is_quotient(each[0])), key=lambda x: x[0].args[1]):
        if divisors[quotient.args[0]] % quotient.args[1] == 0:
            note(quotient.args[0], quotient.args[1] * divisor)
    return frozenset(each for each in divisors.items() if each[1] > 1)
