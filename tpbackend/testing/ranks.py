"""Real ranks, each in a process that stays alive between tests."""

import atexit
import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from ..runtime.sharing import gpu_sharing

T = TypeVar("T")

_STACK_PATIENCE_S = 2


def _join(rank: int, size: int, device: str, folder: str) -> None:
    torch.set_num_threads(1)
    if device == "cuda":
        if torch.cuda.device_count() < size:
            os.environ.update(gpu_sharing(rank))
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)


def _serve(
    rank: int, size: int, device: str, folder: str, pipe: Connection, prepare: Callable[[int], object] | None
) -> None:
    faulthandler.register(signal.SIGUSR1, os.open(f"{folder}/stack{rank}", os.O_WRONLY | os.O_CREAT), all_threads=False)
    try:
        if prepare:
            prepare(rank)
        _join(rank, size, device, folder)
        problem = None
    except Exception:
        problem = traceback.format_exc()
    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, arguments = pickle.loads(job)
            torch.compiler.reset()
            torch.manual_seed(rank)
            pipe.send((False, problem) if problem else (True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks(contextlib.AbstractContextManager["Ranks"]):
    """`size` processes in a default process group: gloo on "cpu", NCCL on "cuda", where they may share a GPU.

    Each calls `prepare` with its rank before it joins.
    """

    _preloaded: ClassVar[list[str]] = ["tpbackend.backend", "torch._inductor.compile_fx"]

    def __init__(self, size: int, device: str = "cpu", prepare: Callable[[int], object] | None = None) -> None:
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ValueError(f"size must be a positive whole number, not {size!r}")
        if device not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
        if device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("device is 'cuda', but PyTorch sees no GPU")
        # Forking from a server that has imported PyTorch saves seconds a rank, but CUDA does not survive a fork.
        context: Any = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        multiprocessing.set_forkserver_preload(self._preloaded)
        self._folder = tempfile.TemporaryDirectory()
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        atexit.register(self.close)  # or multiprocessing would wait for them for ever
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, device, self._folder.name, theirs, prepare))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    @property
    def closed(self) -> bool:
        return not self._processes

    def run(
        self, function: Callable[..., T], *arguments: Any, timeout: float = 400, dying: Collection[int] = ()
    ) -> list[T]:
        """Call a module's function on every rank, with PyTorch seeded by the rank, and return the results in order.

        If a rank raises, dies or is not done in `timeout` seconds, an `AssertionError` has its traceback, and the ranks
        are closed, since they may be out of step. Ranks in `dying` are expected to die, and have no result.
        """
        __tracebackhide__ = True
        if self.closed:
            raise RuntimeError("these ranks are closed, as they are after a failure; start new ones")
        try:
            job = pickle.dumps((function, arguments))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"the ranks need a function from the top level of a module, and arguments that pickle: {error}"
            ) from error
        survivors = [rank for rank in range(len(self._pipes)) if rank not in dying]
        results: dict[int, T] = {}
        deadline = time.monotonic() + timeout
        try:
            for rank in range(len(self._pipes)):
                with self._pipe_to(rank) as pipe:
                    pipe.send_bytes(job)
            while pending := [rank for rank in survivors if rank not in results]:
                ready = wait([self._pipes[rank] for rank in pending], deadline - time.monotonic())
                if not ready:
                    raise AssertionError(f"ranks {pending} hang" + "".join(map(self._stack, pending)))
                results |= self._receive([rank for rank in pending if self._pipes[rank] in ready])
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in survivors]

    @contextlib.contextmanager
    def _pipe_to(self, rank: int) -> Iterator[Connection]:
        try:
            yield self._pipes[rank]
        except (EOFError, ConnectionError):
            self._processes[rank].join(_STACK_PATIENCE_S)
            code = self._processes[rank].exitcode
            how = f"of signal {-code} ({signal.strsignal(-code)})" if code and code < 0 else f"with exit code {code}"
            raise AssertionError(f"rank {rank} died {how}") from None

    def _receive(self, ranks: list[int]) -> dict[int, Any]:
        """A death comes before any failure, which it may have caused."""
        __tracebackhide__ = True
        replies = {}
        for rank in ranks:
            with self._pipe_to(rank) as pipe:
                replies[rank] = pipe.recv()
        for rank, (succeeded, result) in replies.items():
            if not succeeded:
                raise AssertionError(f"rank {rank} failed:\n{result}")
        return {rank: result for rank, (_, result) in replies.items()}

    def _stack(self, rank: int) -> str:
        path, deadline = Path(self._folder.name, f"stack{rank}"), time.monotonic() + _STACK_PATIENCE_S
        if not path.exists():
            return f"\nrank {rank} has not started"
        os.kill(self._processes[rank].pid, signal.SIGUSR1)
        while f"in {_serve.__name__}\n" not in path.read_text() and time.monotonic() < deadline:
            time.sleep(0.01)
        return f"\nrank {rank}: {path.read_text()}"

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._processes = []
        self._folder.cleanup()
        atexit.unregister(self.close)

    def __exit__(self, *_: object) -> None:
        self.close()
