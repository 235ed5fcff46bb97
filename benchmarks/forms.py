"""Time the gather of logits, and the gathers that contract over their rows, beside their unfused forms."""

from collections.abc import Iterator

import torch

from tpbackend.ops import AllGatherMatmul, MatmulAllGather
from tpbackend.triton_kernels.fused import replicate

from . import results, running, timing
from .operators import Problem, as_compiled, settings_of
from .rigs import DTYPE, LOOPBACKS, SCALE, Loopback, random
from .shapes import LLAMA_8B, LLAMA_70B

_VOCABULARY = 128256


def _logits(rig: Loopback, tokens: int, k: int) -> Problem:
    n = _VOCABULARY // rig.ranks // 8 * 8
    x, weight = random(tokens, k), random(n, k).T * k**-0.5
    height = replicate.Problem(rig.ranks, tokens, n, DTYPE, None).slice_rows()

    def unfused() -> torch.Tensor:
        return rig.gathered(x @ weight).transpose(0, 1).flatten(1)

    def expected() -> list[torch.Tensor]:
        # A peer's slot holds one slice of rows at a time.
        whole = torch.cat([rig.in_slots(rows) for rows in (x @ weight).split(height)], 1)
        return [whole.transpose(0, 1).flatten(1).float()]

    fused = as_compiled(MatmulAllGather(settings_of(rig.group), [x], [weight], DTYPE, side_by_side=True))
    return Problem({"tpbackend": fused, "no fusion": unfused, "matmul": lambda: x @ weight}, expected)


def _weight_gradient(rig: Loopback, form: str, tokens: int, k: int, widths: tuple[int, ...]) -> Problem:
    shard, whole = random(tokens // rig.ranks, k), random(tokens, k)
    weights = [random(tokens, n).T if form == "W @ G" else random(tokens, n) for n in widths]

    def products(rows: torch.Tensor) -> list[torch.Tensor]:
        return [w.to(rows.dtype) @ rows if form == "W @ G" else rows.T @ w.to(rows.dtype) for w in weights]

    runs: dict[str, timing.Run] = {
        "tpbackend": as_compiled(AllGatherMatmul(settings_of(rig.group), shard[None], weights, DTYPE, form=form)),
        "no fusion": lambda: products(rig.gathered(shard).flatten(0, 1)),
        "matmul": lambda: products(whole),
    }
    return Problem(runs, lambda: products(rig.exact_gather(shard).float()))


def problems(rig: Loopback) -> Iterator[tuple[str, Problem]]:
    fewer = SCALE if rig.name == "scale" else 1
    for tokens in (1, 128 // fewer, 2048 // fewer):
        yield f"logits 8B, {tokens}", _logits(rig, tokens, LLAMA_8B.hidden)
    for model in (LLAMA_8B, LLAMA_70B):
        for tokens in (2048 // fewer, 8192 // fewer):
            for shape in model.shapes(tokens // rig.ranks * rig.ranks, rig.ranks):
                # A column-parallel layer gathers its input again, and a row-parallel one its output's gradient.
                form, widths = ("W @ G", shape.widths) if shape.kind == "gather" else ("G.T @ W", shape.depths)
                contest = _weight_gradient(rig, form, shape.tokens, model.hidden, widths)
                yield f"{form} {shape.name}, {shape.tokens}", contest


def main() -> None:
    arguments = running.new_parser(__doc__, LOOPBACKS).parse_args()
    running.start(arguments.rig)
    rig = Loopback(arguments.rig, arguments.ranks)
    print(f"{arguments.rig} rig, {rig.ranks} ranks, bf16: {results.hardware()}")
    print(f"{'microseconds':34}{'tpbackend':>11}{'no fusion':>11}{'matmul':>11}")
    for name, contest in problems(rig):
        contest.check()
        for run in contest.runs.values():
            run()  # the peers' buffers reach their size before any graph is captured
        times = timing.device_microseconds(contest.runs)
        print(f"{name:34}" + "".join(f"{time:>11.1f}" for time in times.values()), flush=True)


if __name__ == "__main__":
    main()
