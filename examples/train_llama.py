"""Train a Hugging Face Llama with tensor and sequence parallelism, compiled by tpbackend.

    torchrun --nproc-per-node 3 examples/train_llama.py

`llama_plan.py` and `train_step` are the parts to copy. The rest compares with the unsharded model and with Inductor.
"""

import copy
import statistics
import time
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from demo_setup import join_ranks, load, parse_arguments, say
from llama_plan import shard
from torch.distributed.tensor import DTensor

import tpbackend  # only for the report: the backend needs no import


def train_step(model: Any, tokens: torch.Tensor, learning_rate: float = 0.002) -> float:
    model.zero_grad()
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=learning_rate, foreach=False).step()
    return loss.item()


def gradient_difference(sharded: Any, whole: Any) -> float:
    """The largest relative error of any parameter's gradient."""
    errors = []
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        errors.append((gradient.float() - theirs.grad.float()).norm() / theirs.grad.float().norm())
    return torch.stack(errors).max().item()


def main() -> None:
    arguments = parse_arguments()
    mesh = join_ranks(arguments)
    whole, tokens = load(arguments, mesh)
    models = {name: shard(copy.deepcopy(whole), mesh, backend=name) for name in ("tpbackend", "inductor")}
    say("Running the unsharded model, to compare with")
    expected = train_step(whole, tokens)

    seconds = {}
    for backend, model in models.items():
        say(f"\nCompiling with {backend}, which takes a minute the first time")
        times = []
        for step in range(arguments.steps + 1):
            start = time.perf_counter()
            loss = train_step(model, tokens)
            times.append(time.perf_counter() - start)
            say(f"  step {step}: loss {loss:.5f} in {times[-1]:.2f} s")
            if step == 0:
                difference = f"loss {abs(loss - expected):.1e}, gradients {gradient_difference(model, whole):.1e}"
                say(f"  difference from the unsharded model: {difference} (relative, the worst parameter)")
        seconds[backend] = statistics.median(times[1:])

    say("\nThe collectives of one layer:")
    for decision in tpbackend.decisions():
        say(f"  {decision}")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train_step(models["tpbackend"], tokens)
    calls = Counter(event.name.partition("::")[0] for event in profile.events())
    say(f"A step of {len(whole.model.layers)} layers ran {calls['tpbackend']} fused collectives.")
    say(f"Median step: tpbackend {seconds['tpbackend']:.3f} s, Inductor {seconds['inductor']:.3f} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
