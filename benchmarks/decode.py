"""Time a decoding step of Llama 3 blocks, replayed from a CUDA graph, and its all-reduce and norm alone."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import tpbackend
from tpbackend.compat.distributed import c10d
from tpbackend.runtime.groups import state_of
from tpbackend.runtime.kernel_workspace import PacketWorkspace
from tpbackend.triton_kernels.transports import packets

from . import results, running, timing
from .copying_group import copying_rig
from .rigs import Loopback, random
from .shapes import MODELS, Model

_BLOCKS = 4  # so that the weights do not stay in the L2 cache
_EPSILON = 1e-5


def _norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + _EPSILON)).to(x.dtype)


def _block(model: Model, ranks: int, tokens: int, context: int) -> dict[str, torch.Tensor]:
    """One rank's share, with q, k and v joined and gate and up joined, as serving engines hold them."""
    hidden, mlp = model.hidden, model.intermediate // ranks
    q, kv = (heads // ranks * model.head_size for heads in (model.heads, model.kv_heads))
    matrices = {"qkv": (q + 2 * kv, hidden), "out": (hidden, q), "gate_up": (2 * mlp, hidden), "down": (hidden, mlp)}
    cache = (tokens, model.kv_heads // ranks, context, model.head_size)
    return {
        **{name: random(*shape) * shape[1] ** -0.5 for name, shape in matrices.items()},
        **{"keys": random(*cache), "values": random(*cache), "first": random(hidden), "second": random(hidden)},
    }


def _step(x: torch.Tensor, normed: torch.Tensor, angles: torch.Tensor, blocks: list[Any], group: str) -> Any:
    """One new token for each sequence. A block ends with the norm that the next one starts from."""

    def reduced(partial: torch.Tensor) -> torch.Tensor:
        return c10d.wait_tensor(c10d.all_reduce(partial, "sum", group))

    for block in blocks:
        _, kv_heads, _, size = block["keys"].shape
        heads = F.linear(normed, block["qkv"]).unflatten(1, (-1, size))
        turning, (cos, sin) = heads[:, :-kv_heads], angles
        turned = turning * cos + torch.cat([-turning[..., size // 2 :], turning[..., : size // 2]], -1) * sin
        block["keys"][:, :, -1], block["values"][:, :, -1] = turned[:, -kv_heads:], heads[:, -kv_heads:]
        queries = turned[:, :-kv_heads].unflatten(1, (kv_heads, -1))
        attended = F.scaled_dot_product_attention(queries, block["keys"], block["values"])
        x = x + reduced(F.linear(attended.flatten(1), block["out"]))
        gate, up = F.linear(_norm(x, block["second"]), block["gate_up"]).chunk(2, 1)
        x = x + reduced(F.linear(F.silu(gate) * up, block["down"]))
        normed = _norm(x, block["first"])
    return x, normed


def time_steps(rig: Loopback, model: Model, tokens: int, context: int, profile: bool) -> dict[str, float]:
    x, angles = random(tokens, model.hidden), random(2, tokens, 1, model.head_size)
    inputs = (x, x.clone(), angles, [_block(model, rig.ranks, tokens, context) for _ in range(_BLOCKS)])
    contenders = {
        "tpbackend": (running.compiled(_step, backend="tpbackend", options={"strict": True}), rig.group.group_name),
        "no fusion": (running.compiled(_step), rig.group.group_name),
        "communication free": (running.compiled(_step), dist.group.WORLD.group_name),
    }
    runs = {name: lambda step=step, group=group: step(*inputs, group) for name, (step, group) in contenders.items()}
    runs["tpbackend"]()
    if (fused := sum("RMSNorm" in made.reason for made in tpbackend.decisions(clear=True))) != 2 * _BLOCKS:
        raise AssertionError(f"{fused} of {2 * _BLOCKS} all-reduces were fused with their norms")
    if profile:
        for name in ("tpbackend", "communication free"):
            print(f"{name}: {timing.timeline(runs[name])}")
    return {name: us / _BLOCKS for name, us in timing.device_microseconds(runs, rounds=31).items()}


def _sum_and_norm(parts: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Any:
    # As a reduction, the sum would be a kernel of its own, whose time depends on what Inductor's autotuner picks.
    hidden = sum(parts.unbind(), residual)
    return hidden, _norm(hidden, weight)


def time_kernel(rig: Loopback, model: Model, tokens: int) -> dict[str, float]:
    product, residual, weight = random(tokens, model.hidden), random(tokens, model.hidden), random(model.hidden)
    norm = packets.Norm(residual, weight, _EPSILON)
    unfused, alone = running.compiled(_sum_and_norm), running.compiled(_sum_and_norm)

    def fused(way: int) -> timing.Run:
        exchange = packets.Exchange(way, rig.ranks, tokens, product[0].nbytes // packets.WORD)
        need = exchange.requirements()
        workspace = state_of(rig.group, product.device).workspace(PacketWorkspace, need, "a benchmark", 60.0)
        return lambda: workspace.run(lambda call: packets.reduce_and_normalize(call, exchange, product, norm), 0, 60.0)

    runs = {
        "one shot": fused(packets.ONE_SHOT.value),
        "two shots": fused(packets.TWO_SHOT.value),
        "copy, then norm": lambda: unfused(rig.gathered(product), residual, weight),
        "norm alone": lambda: alone(product[None], residual, weight),
    }
    return timing.device_microseconds(runs, calls=20)


def main() -> None:
    parser = running.new_parser(__doc__, ("solo", "link"))
    parser.add_argument("--model", choices=MODELS, default="8B")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64], help="sequences in the batch")
    parser.add_argument("--context", type=int, default=512, help="tokens in each sequence's cache")
    parser.add_argument("--profile", action="store_true", help="show when each kernel starts and ends")
    arguments = parser.parse_args()
    running.start(arguments.rig)
    model, rig = MODELS[arguments.model], copying_rig(arguments.rig, arguments.ranks)
    print(f"{arguments.rig} rig, {model.name}, microseconds a block or a kernel: {results.hardware()}")
    rows = []
    with torch.no_grad():
        for tokens in arguments.tokens:
            step = time_steps(rig, model, tokens, arguments.context, arguments.profile)
            kernel = time_kernel(rig, model, tokens)
            rows.append({"tokens": tokens, "step_us": step, "kernel_us": kernel})
            times = "".join(f"  {name} {us:.1f}" for name, us in (step | kernel).items())
            print(f"{tokens:>3} tokens {step['tpbackend'] / step['communication free']:5.2f} x{times}", flush=True)
    run = {"rig": arguments.rig, "model": model.name, "context": arguments.context, "hardware": results.hardware()}
    results.save(arguments.out / f"decode-{arguments.rig}-{model.name}.json", {**run, "rows": rows})
    dist.destroy_process_group()
