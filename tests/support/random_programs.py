"""Random programs for all ranks, as lines of Python that can be printed, and sent to a rank."""

import contextlib
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

PASSES = (
    *("wait_insertion", "merge_collectives", "all_gather_matmul"),
    *("matmul_reduce_scatter", "matmul_all_reduce", "overlap_scheduling", "collective_inplacing"),
)


@dataclass(frozen=True, repr=False)
class Program:
    """`gather`, `scatter`, `reduce` and `shared` in its lines are the collectives that `function` is given."""

    ranks: int
    inputs: dict[str, tuple[tuple[int, ...], str, bool]]  # each one's shape, dtype, and whether it needs a gradient
    lines: list[str]
    options: dict
    scales: tuple[int, ...] = (1,)  # of the inputs' sizes, in each call; shapes are dynamic if these differ

    @property
    def source(self):
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *self.lines])

    def __repr__(self):
        lines = "".join(f"\n    {line!r}," for line in self.lines)
        return f"Program({self.ranks}, {self.inputs}, [{lines}\n], {self.options}, {self.scales})"

    def function(self, collectives):
        names = _names(collectives)
        exec(self.source, names)
        return names["program"]

    def arguments(self, scale=1):
        return [
            small_numbers([size if size == 1 else size * scale for size in shape], dtype).requires_grad_(learns)
            for shape, dtype, learns in self.inputs.values()
        ]


def small_numbers(shape, dtype):
    return torch.randint(-2, 3, tuple(shape)).to(getattr(torch, dtype))


def _names(collectives):
    return {"__name__": __name__, "torch": torch, "F": torch.nn.functional, **collectives}


def _alone(ranks):
    """Collectives for one process, with the right shapes and magnitudes."""

    def scatter(x, dim, reduction):
        return x.unflatten(dim, (ranks, -1)).sum(dim)

    return {
        "gather": lambda x, dim: torch.cat([x] * ranks, dim),
        "scatter": scatter,
        "reduce": lambda x, reduction: x.contiguous() * ranks,
        "shared": torch.clone,
    }


class _Writer:
    """Runs each line as it writes it, and drops those that are not valid."""

    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.ranks, self.backward = self.pick([2, 2, 3]), self.chance(0.35)
        self.dtype = self.pick(["float32"] * 4 + ["float16", "bfloat16"])
        self.names, self.inputs, self.lines, self.pool = _names(_alone(self.ranks)), {}, [], []

    def chance(self, probability):
        return self.random.random() < probability

    def size(self):
        return self.pick([1, 2, 3, 4, self.ranks, self.ranks, 2 * self.ranks, 2 * self.ranks])

    def shape(self, x):
        return tuple(self.names[x].shape)

    def dim(self, x):
        return self.random.randrange(len(self.shape(x)))

    def input(self, shape, like=None):
        name, learns = f"a{len(self.inputs)}", self.backward and self.chance(0.75)
        dtype = str(self.names[like].dtype).removeprefix("torch.") if like else self.dtype
        self.inputs[name] = (tuple(shape), dtype, learns)
        self.names[name] = small_numbers(shape, dtype).requires_grad_(learns)
        self.pool.insert(0, name)
        return name

    def value(self):
        if not self.pool or self.chance(0.15):
            return self.input([self.size() for _ in range(self.pick([2, 2, 3]))])
        return self.pool[-1] if self.chance(0.4) else self.pick(self.pool)

    def operand(self, shape, like):
        """Often a value that is there already."""
        wanted = (tuple(shape), self.names[like].dtype)
        found = [x for x in self.pool if (self.shape(x), self.names[x].dtype) == wanted]
        if found and self.chance(0.55):
            return self.pick(found)
        if len(shape) == 2 and self.chance(0.2):
            name = self.input(shape[::-1], like)
            self.names[f"{name}.T"] = self.names[name].T
            return f"{name}.T"
        return self.input(shape, like)

    def broadcast(self, x):
        shape = [size if self.chance(0.6) else 1 for size in self.shape(x)]
        return self.operand(self.pick([shape, self.shape(x)[-1:], self.shape(x)]), x)

    def let(self, expression):
        tensor = eval(expression, self.names)
        # Within these bounds sums are exact, and Triton's interpreter is quick.
        if not (0 < tensor.numel() <= 500 and 1 < tensor.ndim < 5 and tensor.abs().max() < 2000):
            raise ValueError(expression)
        name = f"v{len(self.lines)}"
        self.names[name] = tensor
        self.lines.append(f"{name} = {expression}")
        self.pool.append(name)
        return name

    def matmul(self, x, n=None):
        *batch, m, k = self.shape(x)
        forms = ["mm", "mm", "linear", "addmm" if not batch else "bmm"] + ([] if n else ["right"])
        n = n or self.size()
        factors = f"alpha={self.pick([1, 1, 2, -1, 0.5])}, beta={self.pick([1, 1, 2, -1, 0])}"
        addend = self.pick([(n,), (m, n), (m, 1)])
        match self.pick(forms):
            case "linear":
                bias = self.operand([n], x) if self.chance(0.6) else None
                return self.let(f"F.linear({x}, {self.operand([n, k], x)}, {bias})")
            case "addmm":
                return self.let(f"torch.addmm({self.operand(addend, x)}, {x}, {self.operand([k, n], x)}, {factors})")
            case "bmm" if len(batch) == 1:
                one = self.chance(0.7)
                w = f"{self.operand([k, n], x)}.expand(len({x}), -1, -1)" if one else self.operand([*batch, k, n], x)
                if self.chance(0.5):
                    return self.let(f"torch.baddbmm({self.operand(addend, x)}, {x}, {w}, {factors})")
                return self.let(f"torch.bmm({x}, {w})")
            case "right" if not batch and self.chance(0.3):
                return self.let(f"torch.addmm({self.operand([k], x)}, {self.operand([n, m], x)}, {x}, {factors})")
            case "right":
                return self.let(f"{self.operand([n, m], x)} @ {x}")
        return self.let(f"{x} @ {self.operand([k, n], x)}")

    def move(self, x):
        shape, dim, other = self.shape(x), self.dim(x), self.dim(x)
        order = tuple(self.random.sample(range(len(shape)), len(shape)))
        start, pads = self.pick([0, 0, 1]), (0, 0) * (len(shape) - 1 - dim) + (self.pick([0, 0, 1]), self.pick([1, 2]))
        moves = [
            *(f"{x}.mT", f"{x}.mT.contiguous()", f"{x}.permute{order}", f"{x}.clone()", f"{x}.unsqueeze({dim})"),
            *(f"{x}.flatten(0, 1)", f"{x}.unflatten({dim}, ({self.ranks}, -1))", f"{x}.reshape(-1, {self.size()})"),
            f"{x}.mT.reshape({x}.shape)",
            f"{x}.narrow({dim}, {start}, {x}.shape[{dim}] - 1)",
            f"{x}.select({dim}, -1)",
            f"F.pad({x}, {pads})",
            f"torch.cat({x}.chunk({self.ranks}, {dim}){self.pick(['', '', '[::-1]'])}, {other})",
            None,
        ]
        return self.let(self.pick(moves) or f"torch.cat([{x}, {self.operand(shape, x)}], {dim})")

    def cast(self, x):
        return self.let(f"{x}.{self.pick(['float', 'float', 'half', 'bfloat16'])}()")

    def arithmetic(self, x):
        if self.chance(0.3):
            return self.let(self.pick([f"{x} * 2", f"{x} / 2", f"-{x}", f"{x} + 1", f"1 - {x}", f"{x} + {x}"]))
        a, b = self.random.sample([x, self.broadcast(x)], 2)
        return self.let(self.pick([f"{a} + {b}", f"{a} * {b}", f"{a} - {b}", f"torch.add({a}, {b}, alpha=2)"]))

    def pointwise(self, x):
        # The kinks lie off the whole numbers, so that the rounding of an average does not change a gradient.
        return self.let(self.pick([f"{x}.clamp(min=0.5)", f"{x}.clamp(-2.5, 2.5)", f"{x} * {x}", f"{x}.detach()"]))

    def write(self, x):
        target = self.pick([x, x, self.pick(self.pool)])
        view = self.pick(["", "", "[0]", ".mT", "[..., :1]"])
        whole = [] if view else [f"add_({self.broadcast(target)})", f"copy_({self.broadcast(target)})"]
        line = f"{target}{view}.{self.pick(['add_(1)', 'mul_(2)', *whole])}"
        exec(line, self.names)
        self.lines.append(line)
        return x

    def detour(self, x):
        """What may lie between a collective and its matmul."""
        steps = [self.move] * 4 + [self.arithmetic] * 3 + [self.cast, self.cast, self.write, self.write, self.pointwise]
        for _ in range(self.pick([0, 0, 0, 1, 1, 1, 2, 3])):
            with contextlib.suppress(RuntimeError, ValueError, IndexError):
                x = self.pick(steps)(x)
        return x

    def gather(self, x):
        return self.let(f"gather({x}, {self.pick([0, self.dim(x)])})")

    def reduction(self, x):
        """A call with a gap for its operand."""
        dims = [dim for dim, size in enumerate(self.shape(x)) if size % self.ranks == 0]
        how = self.pick(["sum"] * 6 + ["avg"] * 2 + ([] if self.backward else ["max"]))
        return f"scatter({{}}, {self.pick(dims)}, {how!r})" if dims and self.chance(0.65) else f"reduce({{}}, {how!r})"

    def products(self):
        x = self.value()
        total = self.matmul(self.let(f"shared({x})") if self.backward and self.chance(0.3) else x)
        for _ in range(self.pick([0, 0, 1, 2])):
            *rows, n = self.shape(total)
            other = self.matmul(self.operand([*rows, self.size()], total), n)
            total = self.let(f"{total} {self.pick('+++-')} {other}")
        return self.detour(total)

    def gather_then_multiply(self):
        whole = self.detour(self.gather(self.value()))
        for _ in range(self.pick([1, 1, 2, 3])):
            self.matmul(self.detour(whole) if self.chance(0.3) else whole)

    def multiply_then_reduce(self):
        x = self.products()
        self.let(self.reduction(x).format(x))

    def multiply_then_gather(self):
        self.detour(self.gather(self.products()))

    def add_reductions(self):
        x = self.products() if self.chance(0.6) else self.value()
        call, total = self.reduction(x), None
        for _ in range(self.pick([2, 2, 3])):
            term = self.let(call.format(x))
            term = self.detour(term) if self.chance(0.25) else term
            total, x = self.let(f"{total} + {term}") if total else term, self.operand(self.shape(x), x)

    def anything(self):
        self.detour(self.value())

    def program(self, inductor):
        motifs = [self.gather_then_multiply, self.multiply_then_reduce] * 3
        motifs += [self.multiply_then_gather, self.add_reductions, self.anything, self.anything]
        length = self.random.randint(4, 11)
        while len(self.lines) < length:
            with contextlib.suppress(RuntimeError, ValueError, IndexError):
                self.pick(motifs)()
        words = "".join(char if char.isalnum() else " " for char in " ".join(self.lines)).split()
        values = [x for x in self.pool if x not in self.inputs]
        outputs = [x for x in values if self.chance(0.9 if words.count(x) == 1 else 0.15) or x == values[-1]]
        options = self.pick([{}] * 44 + [{"kernels": "triton"}] * 5 + [{"codegen": "inductor"} if inductor else {}])
        passes = {name: False for name in PASSES if self.chance(0.25)} if self.chance(0.5) else {}
        inputs = {name: each for name, each in self.inputs.items() if name in words}
        lines = [*self.lines, f"return [{', '.join(outputs)}]"]
        return Program(self.ranks, inputs, lines, {**options, "passes": passes}, self.pick([(1, 1)] * 11 + [(1, 2)]))


def _is_valid(program):
    """A write can spoil a backward, and larger sizes a reshape."""
    try:
        for scale in set(program.scales):
            outputs = program.function(_alone(program.ranks))(*program.arguments(scale))
            if learning := [x.sum() for x in outputs if x.requires_grad]:
                torch.autograd.backward(learning)
    except (RuntimeError, IndexError):
        return False
    return True


def _write(random, inductor):
    with torch.random.fork_rng([]):
        torch.manual_seed(random.getrandbits(32))
        while not _is_valid(program := _Writer(random).program(inductor)):
            pass
    return program


def programs(inductor):
    """They do not shrink: each attempt would cost a compilation on every rank, and they are short already."""
    return st.randoms(use_true_random=True).map(lambda random: _write(random, inductor))
