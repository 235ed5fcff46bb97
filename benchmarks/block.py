"""Time a Llama 3 block, forward and backward, through `torch.compile`: on a GPU rig, or on two CPU ranks."""

import argparse
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed import fake_pg  # noqa: F401 - registers the backend
from transformers import LlamaConfig, LlamaModel

from tpbackend.cost import profiles
from tpbackend.triton_kernels.launch import steps as kernel_steps

from . import results, running, timing
from .copying_group import copying_rig
from .llama_plan import shard_layer
from .rigs import DTYPE, LOOPBACKS, SCALE, Loopback
from .shapes import MODELS, Model
from .sweep import scaled_rates

SCALED = (Model("8B at 1/8 the width", 512, 1792, 8, 2, 64), Model("8B at 1/16 the width", 256, 896, 8, 2, 32))
_FUSIONS = ("all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce")
_HALVES = {"fusing alone": (True, False), "scheduling alone": (False, True), "neither": (False, False)}
_CPU_SECONDS = 45  # for a row, since bfloat16 is very slow on a processor without AVX-512


def training_step(
    model: Model, batch: int, tokens: int, dtype: torch.dtype, mesh: DeviceMesh, **compile_arguments: Any
) -> timing.Run:
    """One block's forward and backward, which returns the output and the gradients."""
    sizes = {"hidden_size": model.hidden, "intermediate_size": model.intermediate, "head_dim": model.head_size}
    heads = {"num_attention_heads": model.heads, "num_key_value_heads": model.kv_heads}
    torch.manual_seed(0)
    with torch.device(mesh.device_type):
        whole = LlamaModel(LlamaConfig(num_hidden_layers=1, vocab_size=8, **sizes, **heads)).to(dtype)
        x, gradient = (torch.randn(batch, tokens // batch // mesh.size(), model.hidden, dtype=dtype) for _ in range(2))
        positions = whole.rotary_emb(x, torch.arange(tokens // batch)[None])
    layer = whole.layers[0]
    shard_layer(layer, mesh, src_data_rank=None)
    compiled = running.compiled(lambda layer, x, angles: layer(x, position_embeddings=angles), **compile_arguments)

    def step() -> list[torch.Tensor]:
        leaf = x.detach().requires_grad_()
        out = compiled(layer, leaf, positions)
        return [out.detach(), *torch.autograd.grad(out, [leaf, *layer.parameters()], gradient)]

    return step


def _mesh(group: dist.ProcessGroup, device: str, name: str) -> DeviceMesh:
    # DTensor's caches take meshes with the same ranks and names for one, whatever their groups.
    return DeviceMesh.from_group(group, device, mesh_dim_names=(name,))


def _check(ours: timing.Run, theirs: timing.Run) -> None:
    for pair in zip(ours(), theirs(), strict=True):
        actual, expected = ((part.to_local() if isinstance(part, DTensor) else part).float() for part in pair)
        if not (error := (actual - expected).norm() / expected.norm()) < 0.05:
            raise AssertionError(f"a result of shape {list(actual.shape)} has a relative error of {error:.3g}")


def _fused_calls(step: timing.Run) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    calls = [event for event in profile.events() if event.name.startswith(("tpbackend::", "symm_mem::fused"))]
    return sum(not any(inner.name.startswith("_c10d") for inner in call.cpu_children) for call in calls)


def _peak_bytes(step: timing.Run) -> int:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


@contextlib.contextmanager
def _graph_bytes() -> Iterator[list[int]]:
    """What the device's free memory falls by, for each graph that tpbackend records meanwhile."""

    def recorded(*arguments: Any) -> object:
        free, graph = torch.cuda.mem_get_info()[0], record(*arguments)
        sizes.append(max(free - torch.cuda.mem_get_info()[0], 0))
        return graph

    sizes, record = [], kernel_steps.captured
    with mock.patch.object(kernel_steps, "captured", recorded):
        yield sizes


def _check_on_rig(rig: Loopback, steps: dict[str, timing.Run]) -> None:
    """The contenders read their peers at different places, which a repeating pattern hides."""
    pattern = torch.randn(1024, dtype=DTYPE, device="cuda")
    rig.fill_peers(lambda memory: memory.view(DTYPE).view(-1, 1024).copy_(pattern))
    with rig.watching(answered=True):
        _check(steps["tpbackend"], steps["no fusion"])
    rig.fill_peers()


def on_gpu(arguments: argparse.Namespace) -> dict[str, Any]:
    model, rig = MODELS[arguments.model], copying_rig(arguments.rig, arguments.ranks)
    tokens = arguments.tokens or 8192 // (SCALE if arguments.rig == "scale" else 1)
    copying, free = _mesh(rig.group, "cuda", "copying"), _mesh(dist.group.WORLD, "cuda", "free")
    ours: dict[str, Any] = {"strict": True, "timeout_s": 60, "workspace_mib": arguments.workspace_mib}
    if arguments.rig == "scale":
        ours["profile"] = arguments.out / "scale-rates.json"
        profiles.save(scaled_rates(), "the default rates for NVLink, scaled down", ours["profile"])
    contenders = {
        "tpbackend": (copying, {"backend": "tpbackend", "options": ours}),
        "async-TP": (copying, {"options": {"_micro_pipeline_tp": True}}),
        "no fusion": (copying, {}),
        "communication free": (free, {}),
    }
    if arguments.passes:
        for name, (fuses, schedules) in _HALVES.items():
            passes = {**dict.fromkeys(_FUSIONS, fuses), "overlap_scheduling": schedules}
            options = {**ours, "strict": False, "passes": passes}
            contenders[name] = (copying, {"backend": "tpbackend", "options": options})
    torch.distributed._symmetric_memory.is_symm_mem_enabled_for_group = lambda name: True
    steps, rows = {}, {}
    for name, (mesh, settings) in contenders.items():
        steps[name] = training_step(model, arguments.batch, tokens, DTYPE, mesh, **settings)
        steps[name]()
    for name, step in steps.items():
        with _graph_bytes() as graphs:  # a second call at the same addresses is the first to record one
            peak = max(_peak_bytes(step) for _ in range(3))
        peak += rig.workspace_bytes(name) + sum(graphs)
        with rig.watching():
            step()
        rows[name] = {"moved_bytes": rig.moved_bytes, "fused": _fused_calls(step), "peak_bytes": peak}
    _check_on_rig(rig, steps)
    replayed = timing.device_microseconds(steps, *((1, 9) if rig.on_host else ()))
    launched = timing.in_turn(steps, 5)

    title = f"{results.rig_title(arguments.rig)}, {model.name} block, {tokens} tokens, batch {arguments.batch}"
    print(f"\n{title}: {results.hardware()}")
    print(f"{'':20}{'fused':>6}{'moved MiB':>11}{'peak MiB':>10}{'replayed us':>13}{'launched us':>13}")
    for name, row in rows.items():
        row.update(replayed_us=replayed[name], launched_us=launched[name])
        sizes = f"{row['moved_bytes'] / 2**20:>11.0f}{row['peak_bytes'] / 2**20:>10.0f}"
        print(f"{name:20}{row['fused']:>6}{sizes}{replayed[name]:>13.0f}{launched[name]:>13.0f}")
    if arguments.profile:
        for name, step in steps.items():
            print(f"{name}: {timing.timeline(step)}")
    return {"model": model.name, "tokens": tokens, "hardware": results.hardware(), "rows": rows}


def on_cpu(arguments: argparse.Namespace) -> dict[str, Any]:
    gloo, free = _mesh(dist.group.WORLD, "cpu", "gloo"), _mesh(dist.new_group(backend="fake"), "cpu", "free")
    contenders = {
        "tpbackend": (gloo, "tpbackend"),
        "no fusion": (gloo, "inductor"),
        "communication free": (free, "inductor"),
    }
    tokens, rows = arguments.tokens or 1024, []
    for model, dtype in itertools.product(SCALED, (torch.float32, torch.bfloat16)):
        steps = {
            name: training_step(model, arguments.batch, tokens, dtype, mesh, backend=backend)
            for name, (mesh, backend) in contenders.items()
        }
        _check(steps["tpbackend"], steps["no fusion"])
        times = {name: us / 1000 for name, us in timing.on_cpu_ranks(steps, _CPU_SECONDS, range(3, 30)).items()}
        rows.append({"model": model.name, "dtype": str(dtype), "fused": _fused_calls(steps["tpbackend"]), "ms": times})
        shown = ", ".join(f"{name} {ms:.1f} ms" for name, ms in times.items())
        speed = times["no fusion"] / times["tpbackend"]
        running.say(f"{model.name}, {tokens} tokens, {dtype}, {rows[-1]['fused']} fused: {shown}; {speed:.2f} x")
    return {"tokens": tokens, "hardware": f"2 CPU ranks, torch {torch.__version__}", "rows": rows}


def main() -> None:
    parser = running.new_parser(__doc__, (*LOOPBACKS, "cpu"))
    parser.add_argument("--model", choices=MODELS, default="8B", help="on the GPU rigs")
    parser.add_argument("--batch", type=int, default=2, help="async-TP fuses far less at 1")
    parser.add_argument("--tokens", type=int, help="in the batch; default: 8192, and 1024 on scale and on CPUs")
    parser.add_argument("--workspace-mib", type=float, help="the option of that name")
    parser.add_argument("--passes", action="store_true", help="on a GPU, also time fusing and scheduling each alone")
    parser.add_argument("--profile", action="store_true", help="on a GPU, show when each kernel starts and ends")
    arguments = parser.parse_args()
    if arguments.batch < 1 or (arguments.tokens or 1024) % (8 * arguments.batch):
        parser.error("--tokens must be a multiple of 8 times --batch")
    running.start(arguments.rig)
    run = on_cpu(arguments) if arguments.rig == "cpu" else on_gpu(arguments)
    if dist.get_rank() == 0:
        name = f"block-{arguments.rig}-{arguments.model}-batch{arguments.batch}.json"
        results.save(arguments.out / name, {"rig": arguments.rig, "batch": arguments.batch, **run})
    dist.destroy_process_group()
