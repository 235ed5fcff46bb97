"""The kit's real ranks, as the tests use them."""

import os
import signal

import torch
import torch.distributed as dist

from tpbackend import testing


class Ranks(testing.Ranks):
    _preloaded = [*testing.Ranks._preloaded, "tests.support.llama", "tests.support.thrift"]  # noqa: RUF012

    def _signal(self, number):
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def pause(self):
        """Until the next `run`. The threads of idle ranks' gloo groups would take a fifth of the tests' time."""
        self._signal(signal.SIGSTOP)

    def run(self, *arguments, **keywords):
        __tracebackhide__ = True
        self._signal(signal.SIGCONT)
        return super().run(*arguments, **keywords)


def device():
    """Where this rank computes."""
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")
