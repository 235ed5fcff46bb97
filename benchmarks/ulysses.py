"""A projection and the all-to-all after it, which deals out the heads, or before it, which deals out the tokens."""

import torch

from tpbackend import ops

from .operators import Problem, as_compiled, settings_of, transfer
from .rigs import DTYPE, Loopback, Rig, random
from .shapes import Shape
from .timing import Run


def problem(rig: Rig, shape: Shape) -> Problem:
    rig.hold(DTYPE)
    (hidden,), (heads,), m, ranks = shape.depths, shape.widths, shape.tokens // rig.ranks, rig.ranks
    settings, to_heads = (
        settings_of(rig.group)._replace(path="auto", profile=rig.profile),
        shape.kind == "to heads",
    )
    k, n = (hidden, heads) if to_heads else (heads, hidden)
    x, weight = random(m, k), random(n, k).T * k**-0.5
    if to_heads:
        op: ops.FusedOp = ops.MatmulAllToAll(settings, [x], [weight], DTYPE, outer=m, by_columns=True)
    else:
        op = ops.AllToAllMatmul(settings, x.view(ranks, m, 1, -1), [weight], DTYPE, by_columns=True)

    def unfused() -> torch.Tensor:
        if to_heads:
            return rig.all_to_all((x @ weight).view(m, ranks, -1).transpose(0, 1).contiguous())
        return rig.all_to_all(x.view(ranks, m, -1)).transpose(0, 1).reshape(m, k) @ weight

    def expected() -> list[torch.Tensor]:
        if not isinstance(rig, Loopback):
            return [unfused().flatten(0, -2).float()]
        if rig.has_packets:  # what this rank sends a peer comes back as that peer's
            joined = x.view(ranks, m, -1).transpose(0, 1).reshape(m, k)
            dealt = (x @ weight).view(m, ranks, -1).transpose(0, 1).flatten(0, 1)
            return [dealt.float() if to_heads else joined.float() @ weight.float()]
        if to_heads:
            return [rig.in_slots(x @ weight)[..., : n // ranks].flatten(0, 1).float()]
        return [rig.in_slots(x.view(ranks, m, -1)[0]).transpose(0, 1).reshape(m, k).float() @ weight.float()]

    runs: dict[str, Run] = {
        "tpbackend": as_compiled(op),
        "no fusion": unfused,
        "matmul": lambda: x @ weight,
        "transfer": transfer(rig, m * heads // ranks * DTYPE.itemsize * (ranks - 1)),
    }
    return Problem(runs, expected)
