"""Real ranks, kept alive between tests."""

import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from demo_setup import gpu_sharing

_PRELOADED = ["tpbackend.backend", "torch._inductor.compile_fx", "tests.support.llama"]


def _serve(rank, size, device, path, pipe, prepare):
    if prepare:
        prepare(rank)
    torch.set_num_threads(1)
    if device == "cuda":
        if torch.cuda.device_count() < size:
            os.environ.update(gpu_sharing(rank))
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo", f"file://{path}", rank=rank, world_size=size)
    while (job := pipe.recv()) is not None:
        function, arguments = job
        try:
            torch.compiler.reset()
            torch.manual_seed(rank)
            pipe.send((True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


def device():
    """Where this rank computes."""
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


class Ranks:
    def __init__(self, size, device="cpu", prepare=None):
        # Forking from a server that has imported PyTorch saves seconds a rank, but CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        multiprocessing.set_forkserver_preload(_PRELOADED)
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, device, f"{self.folder.name}/store", theirs, prepare)
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, function, *arguments, timeout=400, dying=()):
        """Each survivor's result. A failure brings back its traceback and ends the ranks, which may be out of step."""
        for pipe in self.pipes:
            pipe.send((function, arguments))
        results, deadline = {}, time.monotonic() + timeout
        survivors = [pipe for rank, pipe in enumerate(self.pipes) if rank not in dying]
        try:
            while pending := [pipe for pipe in survivors if pipe not in results]:
                ready = wait(pending, deadline - time.monotonic())
                assert ready, f"ranks {[self.pipes.index(pipe) for pipe in pending]} hang"
                for pipe in ready:
                    succeeded, results[pipe] = pipe.recv()
                    assert succeeded, f"rank {self.pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in survivors]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
        self.folder.cleanup()
