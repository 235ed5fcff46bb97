"""One rank of `doctor`'s trial, which compiles a small program and compares its fused operators with a reference."""

import functools
import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from ..compat.distributed import all_gather, c10d, reduce_scatter
from ..cost.rates import PATHS
from ..ops import AllGatherMatmul, MatmulAllReduce, MatmulReduceScatter, Settings, call
from ..pipeline.store import decisions
from ..runtime import journal
from ..runtime.sharing import gpu_sharing
from . import child
from .findings import FAILED, OK, Finding

_OPERATORS = ("all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce")
_ROWS, _DEPTH, _COLUMNS = 128, 64, 256
# A rank's rows in messages that take one shot, two shots, and the transport for large messages.
_SIZES = {"small": 1, "middling": _ROWS, "large": 2048}
_BROKEN_LINK = "peer access is granted but broken: switch off PCIe ACS or the IOMMU, or set NCCL_P2P_DISABLE=1"
_FIXES = {
    "/dev/shm": "make room in /dev/shm; in a container, as with docker run --shm-size=4g",
    "NCCL_P2P": "unset that variable, if peer access does work on this machine",
    "writes to it": _BROKEN_LINK,
    "wrong values": _BROKEN_LINK,
    "peer access": "choose GPUs that reach each other with CUDA_VISIBLE_DEVICES; see nvidia-smi topo -p2p r",
    "map a peer's": "let processes of one user read each other's /proc/PID/fd, which a sandbox may forbid",
    "symmetric memory": "free GPU memory",
}
_REPORT = "report this as a bug, with all of this output"


def _operands(rank: int, ranks: int, rows: int) -> list[torch.Tensor]:
    """Of -1, 0 and 1, so that every sum is exact even in bf16."""
    generator = torch.Generator().manual_seed(rank)
    shapes = [(rows, _DEPTH), (ranks * rows, _DEPTH), (_DEPTH, _COLUMNS)]
    return [torch.randint(-1, 2, shape, generator=generator).float() for shape in shapes]


def _reference(rank: int, ranks: int, count: int) -> list[torch.Tensor]:
    """On the CPU, and without a collective."""
    shards, rows, weights = zip(*(_operands(each, ranks, count) for each in range(ranks)), strict=True)
    total = torch.stack(list(map(torch.mm, rows, weights))).sum(0)
    return [torch.cat(shards) @ weights[rank], total.chunk(ranks)[rank], total]


def _on_path(settings: Settings, shard: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    return [
        call(AllGatherMatmul(settings, shard[None], [weight], weight.dtype))[0],
        call(MatmulReduceScatter(settings, [rows], [weight], weight.dtype, inner=len(shard)))[0][0],
        call(MatmulAllReduce(settings, [rows], [weight], weight.dtype))[0],
    ]


def trial(device: torch.device, timeout_s: float) -> Finding:
    rank, ranks, group = dist.get_rank(), dist.get_world_size(), dist.new_group().group_name

    def program(shard: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
        product, share = all_gather(shard, ranks, group) @ weight, reduce_scatter(rows @ weight, "sum", ranks, group)
        return [product, share, c10d.wait_tensor(c10d.all_reduce(rows @ weight, "sum", group))]

    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    options: dict = {"fuse": "always", "codegen": "eager", "timeout_s": timeout_s}
    runs = [("compiled", _ROWS, torch.compile(program, backend="tpbackend", fullgraph=True, options=options))]
    paths = [path for path in PATHS[device.type] if path != "plain"]
    for path, (size, rows) in itertools.product(paths, _SIZES.items()):
        on_path = functools.partial(_on_path, Settings(group, ranks, timeout_s=timeout_s, path=str(path)))
        runs.append((f"on the {path} path, with {size} messages", rows, on_path))
    for how, rows, run in runs:
        operands, reference = [x.to(device, dtype) for x in _operands(rank, ranks, rows)], _reference(rank, ranks, rows)
        for _ in range(3):  # a workspace is set up at first, and launches are replayed in the end
            for name, ours, expected in zip(_OPERATORS, run(*operands), reference, strict=True):
                if not torch.equal(ours.float().cpu(), expected):
                    wrong = f"{name} differs from its reference on rank {rank}, {how}"
                    return Finding(FAILED, wrong, f"do not use tpbackend here; without plugins, {_REPORT}")
    made = [decision for decision in decisions() if decision.group == group]
    if [decision.outcome for decision in made] != ["fused"] * len(_OPERATORS):
        text = "\n".join(["not all were fused", *map(str, made)])
        return Finding(FAILED, text, f"unset TORCHDYNAMO_DISABLE and uninstall plugins, or else {_REPORT}")
    if plain := [each for each in journal.events if each.group == group and (each.fallback or each.path == "plain")]:
        fix = next((fix for cause, fix in _FIXES.items() if cause in plain[0].reason), _REPORT)
        return Finding(FAILED, f"results are right, but came from plain collectives: {plain[0].reason}", fix)
    where = "CPUs" if device.type == "cpu" else "GPUs" if torch.cuda.device_count() >= ranks else "a shared GPU"
    text = f"gather, scatter and all-reduce ran fused, and equal their reference: {ranks} ranks on {where}"
    return Finding(OK, f"{text}; paths: {', '.join(paths)}")


def main() -> None:
    kind, *numbers = child.arguments()
    rank, ranks = map(int, numbers)
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if kind == "cuda":
        if torch.cuda.device_count() < ranks:
            os.environ.update(gpu_sharing(rank))
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    store = dist.FileStore(str(Path(sys.argv[1]).with_name("store")), ranks)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo", store=store, rank=rank, world_size=ranks)
    finding = trial(device, float(sys.argv[2]))
    child.note(finding)
    if finding.level == OK:  # this rank's memory must stay until its peers have read it
        store.set(f"done {rank}", "")
        store.wait([f"done {peer}" for peer in range(ranks)])
    os._exit(finding.level != OK)  # shutting NCCL down can wait for peers that have gone


if __name__ == "__main__":
    main()
