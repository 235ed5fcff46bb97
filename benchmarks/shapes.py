"""The problems that are timed."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    """One rank's share. A gather has one `k` and a width for each weight; a scatter has a depth for each term."""

    kind: str  # "gather", "scatter", "all-reduce", "experts", or Ulysses' "to heads" and "to tokens"
    name: str
    tokens: int
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    backward: bool = False  # the weights are untransposed, as an input's gradient reads them
    # "fast" or "promoted": how e4m3 operands, with a scale for each row and column, accumulate. Or scales for "blocks".
    float8: str = ""
    experts: int = 0  # of all ranks. The depth is then the model's width, and `backward` adds the backward pass.
    top_k: int = 0
    skewed: bool = False

    def __str__(self) -> str:
        return f"{self.kind} {self.name}, {self.tokens}"


@dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int = 128

    def shapes(self, tokens: int, ranks: int, *, backward: bool = False) -> list[Shape]:
        q, kv = self.heads * self.head_size // ranks, self.kv_heads * self.head_size // ranks
        hidden, mlp = (self.hidden,), self.intermediate // ranks
        columnwise = {"qkv": (q, kv, kv), "gate+up": (mlp, mlp)}
        rowwise = {"out": (q,), "down": (mlp,)}
        gathers, scatters = (rowwise, columnwise) if backward else (columnwise, rowwise)
        return [
            *(Shape("gather", f"{self.name} {name}", tokens, hidden, ns, backward) for name, ns in gathers.items()),
            *(Shape("scatter", f"{self.name} {name}", tokens, ks, hidden, backward) for name, ks in scatters.items()),
        ]


LLAMA_8B = Model("8B", 4096, 14336, 32, 8)
LLAMA_70B = Model("70B", 8192, 28672, 64, 8)
OTHERS = (Model("Qwen2.5 32B", 5120, 27648, 40, 8), Model("Gemma 2 9B", 3584, 14336, 16, 8, 256))
MODELS = {model.name.split()[0]: model for model in (LLAMA_8B, LLAMA_70B, *OTHERS)}

# Their widths, and their tokens at two resolutions: 480p and 720p, and 1,024 and 2,048 pixels.
DIFFUSION = {"Wan 14B": (5120, (32760, 75600)), "FLUX.1": (3072, (4608, 16896))}
# Their widths, an expert's, their experts, and a token's choices.
MIXTURES = {
    "Qwen3 30B": (2048, 768, 128, 8),
    "Qwen3 235B": (4096, 1536, 128, 8),
    "DeepSeek-V3": (7168, 2048, 256, 8),
    "Mixtral": (4096, 14336, 8, 2),
}

SUITES = (
    *("llama", "balanced", "backward", "ragged", "others", "long", "fp8", "fp8-promoted", "fp8-blocks", "all-reduce"),
    *("ulysses", "experts", "experts-training", "few-tokens"),
)


def parse(text: str) -> Shape:
    """`KIND:TOKENS,K,N`, where a gather's N and a reduction's K may be several, joined by `+`."""
    if not (found := re.fullmatch(r"(gather|scatter|all-reduce):(\d+),(\d+(?:\+\d+)*),(\d+(?:\+\d+)*)", text)):
        raise ValueError(f"{text!r} is not KIND:TOKENS,K,N, where KIND is gather, scatter or all-reduce")
    kind, tokens, ks, ns = found.groups()
    depths, widths = (tuple(map(int, sizes.split("+"))) for sizes in (ks, ns))
    if len(depths if kind == "gather" else widths) > 1:
        raise ValueError(f"{text!r} has several {'K' if kind == 'gather' else 'N'}, and a {kind} has one")
    if not int(tokens) or any(size == 0 or size % 16 for size in depths + widths):
        raise ValueError(f"{text!r} needs at least one token, and K and N that are multiples of 16")
    return Shape(kind, f"{ks}x{ns}", int(tokens), depths, widths)


def _ulysses(ranks: int, counts: Callable[[tuple[int, ...]], Iterable[int]]) -> list[Shape]:
    return [
        Shape(kind, name, tokens // ranks * ranks, (hidden,), (hidden // (128 * ranks) * 128 * ranks,))
        for kind in ("to heads", "to tokens")
        for name, (hidden, lengths) in DIFFUSION.items()
        for tokens in counts(lengths)
    ]


def _experts(ranks: int, tokens: int, skews: Iterable[bool], backward: bool = False) -> list[Shape]:
    """`tokens` are one rank's."""
    return [
        Shape(
            "experts", name + " skewed" * skewed, tokens, (k,), (n,), backward, "", count // ranks * ranks, top, skewed
        )
        for name, (k, n, count, top) in MIXTURES.items()
        for skewed in skews
    ]


def suite(name: str, ranks: int, scaled: bool = False) -> list[Shape]:
    """The scale rig has an eighth of the tokens, and one more size."""
    fewer = 8 if scaled else 1
    if name == "ulysses":
        return _ulysses(ranks, lambda lengths: [length // fewer for length in lengths])
    if name.startswith("experts"):
        return _experts(ranks, 4096 // fewer, (False, True), name != "experts")
    if name == "few-tokens":
        small = _ulysses(ranks, lambda _: (ranks, 16 * ranks))
        layers = [layer for count in (ranks, 16 * ranks) for layer in LLAMA_8B.shapes(count, ranks)]
        small += [replace(layer, name=f"{layer.name} blocks", float8="blocks") for layer in layers]
        return [*small, *_experts(ranks, 1, [False]), *_experts(ranks, 16, [False])]
    if name.startswith("fp8"):
        return [replace(shape, float8=name[4:] or "fast") for shape in suite("llama", ranks, scaled)]
    if name == "all-reduce":  # the row-parallel layers without sequence parallelism, from decoding to training
        layers = [shape for model in (LLAMA_8B, LLAMA_70B) for shape in model.shapes(0, ranks)[2:]]
        counts = (256, 1024, 4096) if scaled else (1, 128, 2048, 8192)
        return [replace(layer, kind=name, tokens=tokens) for layer in layers for tokens in counts]
    if name == "balanced":  # across PCIe, the transfer takes about as long as the matmul
        gathers = [(8192, 2048, 14336), (4096, 4096, 14336), (4096, 4096, 28672)]
        scatters = [(8192, 14336, 2048), (8192, 14336, 4096), (4096, 7168, 4096)]
        kinds = [("gather", gathers), ("scatter", scatters)]
        return [Shape(kind, f"{k}x{n}", m, (k,), (n,)) for kind, sizes in kinds for m, k, n in sizes]
    models = OTHERS if name == "others" else (LLAMA_8B,) if name == "long" else (LLAMA_8B, LLAMA_70B)
    counts = {"ragged": (2200, 7000), "long": (8192, 81920)}.get(name, (2048, 8192))
    if scaled:
        counts = {"ragged": (280, 880, 3500), "long": (1024, 10240)}.get(name, (256, 1024, 4096))
    layers = [layer for model in models for layer in model.shapes(0, ranks, backward=name == "backward")]
    layers.sort(key=lambda layer: layer.kind)
    return [replace(layer, tokens=tokens // ranks * ranks) for layer in layers for tokens in counts]
