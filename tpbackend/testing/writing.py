"""Turn a plan, which is only bytes, into the lines of a program.

Each byte is a die that makes one choice, and zero always makes the simplest. Most choices are made even if they turn
out not to matter, so that lowering one byte does not shift the meaning of the next. The writer runs each line as it
writes it, and drops those that are not valid.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from .program import Drawn, Input, words_in

T = TypeVar("T")

DICE_BYTES = 20
_LONG_ENOUGH = 8  # lines, after which no further motif starts


class Motif(NamedTuple):
    """A collective with what surrounds it. Each part has dice of its own, so that dropping it leaves the others."""

    dice: bytes
    first: bytes  # for its first matmul or term
    others: list[bytes]  # for further ones
    detour: list[bytes]  # for each step between the collective and the matmuls


class _Call(NamedTuple):
    name: str
    dim: int | None
    reduction: str = "sum"
    in_pairs: bool = False
    waits: bool = True

    def on(self, x: str) -> str:
        settings = [str(self.dim)] * (self.dim is not None) + [repr(self.reduction)] * (self.reduction != "sum")
        settings += ["group=pairs()"] * self.in_pairs + ["wait=False"] * (not self.waits)
        return f"{self.name}({', '.join([x, *settings])})"


def alone(ranks: int) -> dict[str, Any]:
    """The collectives for one process, with the right shapes, magnitudes and gradients or lack of them."""

    def ending(x: torch.Tensor, wait: bool) -> torch.Tensor:
        return x.contiguous() if wait else x.detach().contiguous()

    def scatter(x: torch.Tensor, dim: int, _: str = "", group: int = ranks, wait: bool = True) -> torch.Tensor:
        return ending(x.unflatten(dim, (group, -1)).sum(dim), wait)

    def reduce(x: torch.Tensor, _: str = "", group: int = ranks, wait: bool = True) -> torch.Tensor:
        return ending(x * group, wait)

    def all_to_all(x: torch.Tensor, split_dim: int = 0, join_dim: int = 0, group: int = ranks) -> torch.Tensor:
        return torch.cat(x.unflatten(split_dim, (group, -1)).unbind(split_dim), join_dim).contiguous()

    return {
        "gather": lambda x, dim, group=ranks, wait=True: ending(torch.cat([x] * group, dim), wait),
        "scatter": scatter,
        "reduce": reduce,
        "reduce_together": lambda xs, _="": [reduce(x, wait=False) for x in xs],
        "broadcast": lambda x, source: ending(x.clone(), False),
        "all_to_all": all_to_all,
        "own": lambda x, dim: x.chunk(ranks, dim)[0],
        "pairs": lambda: 2,
        "shared": torch.clone,
        "wait": lambda x: x,
    }


@functools.cache
def _small_numbers() -> torch.Tensor:
    return torch.randint(-2, 3, (4096,), generator=torch.Generator().manual_seed(0))


class _Writer:
    def __init__(self, ranks: int, dtype: torch.dtype, gradients: bool) -> None:
        self.ranks, self.dtype, self.gradients = ranks, dtype, gradients
        self.names = {"torch": torch, "F": torch.nn.functional, **alone(ranks)}
        self.inputs: dict[str, Input] = {}
        self.lines: list[str] = []
        self.pool: list[str] = []  # the values that a line may use
        self.in_flight: list[str] = []
        self.output_dice: dict[str, int] = {}  # for each value, the byte that decides whether it is returned
        self.dice: Iterator[int] = iter(())
        self.spare = 0  # the last of the dice, kept for choosing outputs and the inputs that require gradients

    @contextlib.contextmanager
    def rolling(self, dice: bytes) -> Iterator[None]:
        """Choose by these bytes, and give up at the first line that is not valid."""
        outer = self.dice, self.spare
        self.dice, self.spare = itertools.cycle(dice[:-1]), dice[-1]
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            yield
        self.dice, self.spare = outer

    def pick(self, options: Sequence[T]) -> T:
        return options[next(self.dice) * len(options) // 256]

    def chance(self, probability: float) -> bool:
        return next(self.dice) >= 256 * (1 - probability)

    def size(self) -> int:
        return self.pick([self.ranks, self.ranks, 2, 1, 3, 4, 2 * self.ranks, 2 * self.ranks])

    def shape(self, x: str) -> tuple[int, ...]:
        return tuple(self.names[x].shape)

    def dim(self, x: str) -> int:
        return self.pick(range(len(self.shape(x))))

    def even_dims(self, x: str) -> list[int]:
        return [dim for dim, size in enumerate(self.shape(x)) if size % self.ranks == 0]

    def input(self, shape: Sequence[int], like: str | None = None) -> str:
        name, learns = f"a{len(self.inputs)}", self.gradients and (self.spare + 37 * len(self.inputs)) % 256 < 192
        dtype = self.names[like].dtype if like else self.dtype
        numbers = _small_numbers()[len(self.inputs) * 37 :][: torch.Size(shape).numel()]
        self.names[name] = numbers.view(tuple(shape)).to(dtype).requires_grad_(learns)
        self.inputs[name] = Input(tuple(shape), dtype, learns)
        self.pool.insert(0, name)
        return name

    def value(self) -> str:
        is_old, old = self.chance(0.7), self.pick(self.pool[-1:] * len(self.pool) + self.pool[::-1] or [""])
        shape = [self.size() for _ in range(3)][: self.pick([2, 2, 3])]
        return old if is_old and old else self.input(shape)

    def operand(self, shape: Sequence[int], like: str) -> str:
        """Often a value that is there already."""
        wanted = (tuple(shape), self.names[like].dtype)
        found = [x for x in self.pool if (self.shape(x), self.names[x].dtype) == wanted]
        old = self.pick(found[::-1] or [""])
        match self.pick(["new"] * 3 + ["transposed"] + ["old"] * 3):
            case "old" if old:
                return old
            case "transposed" if len(shape) == 2:
                name = self.input(shape[::-1], like)
                self.names[f"{name}.T"] = self.names[name].T
                return f"{name}.T"
        return self.input(shape, like)

    def broadcastable(self, x: str) -> str:
        shape = [1 if self.chance(0.4) else size for size in self.shape(x)]
        return self.operand(self.pick([self.shape(x), self.shape(x)[-1:], shape]), x)

    def let(self, expression: str) -> str:
        tensor = eval(expression, self.names)
        # Within these bounds sums of small whole numbers are exact, and Triton's interpreter is quick.
        if not (0 < tensor.numel() <= 500 and 1 < tensor.ndim < 5 and tensor.abs().max().item() < 2000):
            raise ValueError(expression)
        name = f"v{len(self.lines)}"
        self.names[name], self.output_dice[name] = tensor, self.spare
        self.spare = self.spare * 37 % 256
        self.lines.append(f"{name} = {expression}")
        self.pool.append(name)
        return name

    def matmul(self, x: str, n: int | None = None) -> str:
        *batch, m, k = self.shape(x)
        form = self.pick(["mm", "mm", "linear", "linear", "bmm" if batch else "addmm"] + ([] if n else ["right"]))
        n = n or self.size()
        alpha, beta = self.pick([1, 1, 2, -1, 0.5]), self.pick([1, 1, 2, -1, 0])
        factors = f", alpha={alpha}" * (alpha != 1) + f", beta={beta}" * (beta != 1)
        addend = self.pick([(n,), (m, n), (m, 1)])
        match form:
            case "linear":
                bias = f", {self.operand([n], x)}" if self.chance(0.75) else ""
                return self.let(f"F.linear({x}, {self.operand([n, k], x)}{bias})")
            case "addmm":
                return self.let(f"torch.addmm({self.operand(addend, x)}, {x}, {self.operand([k, n], x)}{factors})")
            case "bmm" if len(batch) == 1:
                expand = f".expand({x}.shape[0], -1, -1)" * self.chance(0.7)
                w = self.operand([k, n] if expand else [*batch, k, n], x) + expand
                if self.chance(0.5):
                    return self.let(f"torch.baddbmm({self.operand(addend, x)}, {x}, {w}{factors})")
                return self.let(f"torch.bmm({x}, {w})")
            case "right" if not batch and self.chance(0.3):
                return self.let(f"torch.addmm({self.operand([k], x)}, {self.operand([n, m], x)}, {x}{factors})")
            case "right":
                return self.let(f"{self.operand([n, m], x)} @ {x}")
        return self.let(f"{x} @ {self.operand([k, n], x)}")

    def move(self, x: str) -> str:
        shape, dim, other = self.shape(x), self.dim(x), self.dim(x)
        order = self.pick(list(itertools.permutations(range(len(shape)))))
        start, pads = self.pick([0, 0, 1]), (0, 0) * (len(shape) - 1 - dim) + (self.pick([0, 0, 1]), self.pick([1, 2]))
        moves = [
            *(f"{x}.mT", f"{x}.permute{order}", f"{x}.unsqueeze({dim})"),
            *(f"{x}.flatten(0, 1)", f"{x}.unflatten({dim}, ({self.ranks}, -1))", f"{x}.reshape(-1, {self.size()})"),
            f"{x}.mT.reshape({x}.shape)",
            f"{x}.narrow({dim}, {start}, {x}.shape[{dim}] - 1)",
            f"{x}.select({dim}, -1)",
            f"F.pad({x}, {pads})",
            f"torch.cat({x}.chunk({self.ranks}, {dim}){self.pick(['', '', '[::-1]'])}, {other})",
            f"own({x}, {dim})" if dim in self.even_dims(x) else None,
            None,
        ]
        return self.let(self.pick(moves) or f"torch.cat([{x}, {self.operand(shape, x)}], {dim})")

    def copy(self, x: str) -> str:
        return self.let(self.pick([f"{x}.clone()", f"{x}.clone()", f"{x}.mT.contiguous()"]))

    def cast(self, x: str) -> str:
        return self.let(f"{x}.{self.pick(['float', 'bfloat16', 'half'])}()")

    def arithmetic(self, x: str) -> str:
        if not self.chance(0.7):
            return self.let(self.pick([f"{x} * 2", f"{x} / 2", f"-{x}", f"{x} + 1", f"1 - {x}", f"{x} + {x}"]))
        a, b = (x, self.broadcastable(x))[:: self.pick([1, -1])]
        return self.let(self.pick([f"{a} + {b}", f"{a} * {b}", f"{a} - {b}", f"torch.add({a}, {b}, alpha=2)"]))

    def pointwise(self, x: str) -> str:
        # The kinks lie off the whole numbers, so that the rounding of an average does not change a gradient.
        return self.let(self.pick([f"{x} * {x}", f"{x}.clamp(min=0.5)", f"{x}.clamp(-2.5, 2.5)", f"{x}.detach()"]))

    def write(self, x: str) -> str:
        self.land()
        target = self.pick([x, x, self.pick(self.pool)])
        view = self.pick(["", "", "[0]", ".mT", "[..., :1]"])
        method = self.pick(["add_(1)", "mul_(2)", *([] if view else ["add_({})", "copy_({})"])])
        line = f"{target}{view}.{method.format(self.broadcastable(target)) if '{}' in method else method}"
        exec(line, self.names)
        self.lines.append(line)
        return x

    def detour(self, x: str, steps: Sequence[bytes]) -> str:
        """What may lie between a collective and its matmul."""
        kinds: list[Callable[[str], str]] = [*[str] * 10, *[self.move] * 5, *[self.arithmetic] * 3]
        kinds += [self.copy, self.copy, self.cast, self.cast, self.pointwise, self.write, self.write]
        for dice in steps:
            with self.rolling(dice):
                x = self.pick(kinds)(x)
        return x

    def in_pairs(self) -> bool:
        return self.chance(0.4) and self.ranks > 2 and self.ranks % 2 == 0

    def gather(self, x: str) -> _Call:
        return _Call("gather", self.pick([0, self.dim(x)]), in_pairs=self.in_pairs())

    def reductions(self) -> list[str]:
        return ["sum", "avg"] if self.gradients else ["sum", "avg", "max"]

    def reduction(self, x: str) -> _Call:
        how, dim = self.pick(["sum"] * 4 + ["avg"] * 2 + self.reductions()), self.pick(self.even_dims(x) or [-1])
        if self.chance(0.55) and dim >= 0:
            return _Call("scatter", dim, how, self.in_pairs())
        return _Call("reduce", None, how, self.in_pairs())

    def near(self, call: _Call, x: str) -> _Call:
        """A call that differs in one setting."""
        dims = range(len(self.shape(x))) if call.name == "gather" else self.even_dims(x)
        others = [call._replace(reduction=how) for how in self.reductions() if call.name != "gather"]
        others += [call._replace(dim=dim) for dim in dims if call.name != "reduce"]
        others += [call._replace(in_pairs=not call.in_pairs)] * (self.ranks > 2 and self.ranks % 2 == 0)
        return self.pick([other for other in others if other != call])

    def land(self) -> None:
        """Wait for what is in flight."""
        while self.in_flight:
            self.let(f"wait({self.in_flight.pop()})")

    def products(self, motif: Motif) -> str:
        x = total = self.value()
        x = self.let(f"shared({x})") if self.gradients and self.chance(0.3) else x
        with self.rolling(motif.first):
            total = self.matmul(x)
        for dice in motif.others:
            with self.rolling(dice):
                if sign := self.pick("     +++-").strip():
                    *rows, n = self.shape(total)
                    total = self.let(f"{total} {sign} {self.matmul(self.operand([*rows, self.size()], total), n)}")
        return self.detour(total, motif.detour)

    def lone_collectives(self, motif: Motif) -> None:
        """Several on one value, which may repeat each other or nearly so."""
        x = self.detour(self.value(), motif.detour[1:])
        call = self.gather(x) if self.chance(0.25) else self.reduction(x)
        result = self.let(call.on(x))
        for dice in motif.others:
            with self.rolling(dice):
                match self.pick(["same"] * 2 + ["near"] * 4 + ["beside", "late", "late", "broadcast", "many", "deal"]):
                    case "same":
                        self.let(call.on(x))
                    case "near":
                        self.let(self.near(call, x).on(x))
                    case "beside":
                        self.let(call.on(self.operand(self.shape(x), x)))
                    case "late":
                        self.let(self.pick([self.reduction(x), _Call("gather", 0)])._replace(waits=False).on(x))
                        self.in_flight.append(self.pool.pop())
                    case "broadcast":
                        self.let(f"broadcast({x}, {self.pick(range(self.ranks))})")
                    case "many":
                        self.let(f"torch.sub(*reduce_together([{x}, {self.operand(self.shape(x), x)}]))")
                    case "deal":
                        self.let(f"all_to_all({x})")
        self.detour(result, motif.detour[:1])

    def gather_then_multiply(self, motif: Motif) -> None:
        x = self.value()
        self.multiply(self.let(self.gather(x).on(x)), motif)

    def multiply(self, whole: str, motif: Motif) -> None:
        moved = self.detour(whole, motif.detour)
        with self.rolling(motif.first):
            self.matmul(moved)
        for dice in motif.others:
            with self.rolling(dice):
                if source := self.pick([None, None, None, moved, moved, whole]):
                    self.matmul(source)

    def multiply_then_reduce(self, motif: Motif) -> None:
        x = self.products(motif)
        self.let(self.reduction(x).on(x))

    def multiply_then_gather(self, motif: Motif) -> None:
        x = self.products(motif._replace(detour=motif.detour[1:]))
        self.detour(self.let(self.gather(x).on(x)), motif.detour[:1])

    def exchange(self, x: str) -> str:
        split_dim, join_dim = self.pick(self.even_dims(x) or [0]), self.dim(x)
        return self.let(f"all_to_all({x}, {split_dim}, {join_dim}{', group=pairs()' * self.in_pairs()})")

    def exchange_then_multiply(self, motif: Motif) -> None:
        self.multiply(self.exchange(self.value()), motif)

    def multiply_then_exchange(self, motif: Motif) -> None:
        self.detour(self.exchange(self.products(motif)), motif.detour[:1])

    def reduce_then_norm(self, motif: Motif) -> None:
        """The end of a row-parallel layer. The large epsilon keeps a row of zeros from magnifying gradients."""
        x = self.products(motif._replace(detour=[]))
        x = self.let(self.reduction(x)._replace(name="reduce", dim=None).on(x))
        x = self.detour(self.let(f"{x} + {self.operand(self.shape(x), x)}"), motif.detour[:1])
        weight = self.operand(self.shape(x)[-1:], x)
        scale = f"torch.rsqrt({x}.float().pow(2).mean({self.pick([-1, -1, -1, 0])}, keepdim=True) + 0.5)"
        by_hand = f"{weight} * ({x}.float() * {scale}).to({x}.dtype)"
        self.let(self.pick([f"F.rms_norm({x}, {x}.shape[-1:], {weight}, 0.5)", by_hand]))

    def add_reductions(self, motif: Motif) -> None:
        x = self.products(Motif(b"", motif.first, [], [])) if self.chance(0.5) else self.value()
        call = self.reduction(x)
        total = self.let(call.on(x))
        for index, dice in enumerate([motif.first, *motif.others[:1]]):
            with self.rolling(dice):
                if index == 0 or self.chance(0.5):
                    other = self.near(call, x) if self.chance(0.2) else call
                    term = self.let(other.on(self.operand(self.shape(x), x)))
                    total = self.let(f"{total} + {self.detour(term, motif.detour[index : index + 1])}")

    def program(self, motifs: Sequence[Motif], all_to_all: bool) -> Drawn | None:
        kinds = [self.lone_collectives, self.gather_then_multiply, self.multiply_then_reduce]
        kinds = [kind for kind in kinds for _ in range(3)]
        kinds += [self.multiply_then_gather, self.add_reductions, self.add_reductions, self.reduce_then_norm]
        kinds = [self.exchange_then_multiply, self.multiply_then_exchange] * len(kinds) * all_to_all + kinds
        # Hypothesis fails to drop an element from a list of the greatest length, but it can zero one.
        for motif in [motif for motif in motifs if any(motif.dice)] or motifs[:1]:
            if len(self.lines) < _LONG_ENOUGH:
                with self.rolling(motif.dice):
                    self.pick(kinds)(motif)
        self.land()
        words, values = words_in(self.lines), [x for x in self.pool if x not in self.inputs]
        # A value that nothing reads is nearly always returned, and one that is read sometimes.
        outputs = [x for x in values if (self.output_dice[x] < 230) == (words.count(x) == 1) or x == values[-1]]
        if not outputs or not self._can_learn([self.names[x] for x in outputs]):
            return None
        inputs = {name: each for name, each in self.inputs.items() if name in words}
        return Drawn(self.ranks, inputs, [*self.lines, f"return [{', '.join(outputs)}]"])

    def _can_learn(self, outputs: Sequence[torch.Tensor]) -> bool:
        """A write can spoil a backward."""
        try:
            torch.autograd.backward([x.sum() for x in outputs if x.requires_grad])
        except RuntimeError:
            return False
        return True


def write(ranks: int, dtype: torch.dtype, motifs: Sequence[Motif], gradients: bool, all_to_all: bool) -> Drawn | None:
    with torch.enable_grad():
        return _Writer(ranks, dtype, gradients).program(motifs, all_to_all)
