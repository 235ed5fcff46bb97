"""The kit's real ranks, as the tests use them."""

import torch
import torch.distributed as dist

from tpbackend import testing


class Ranks(testing.Ranks):
    _preloaded = [*testing.Ranks._preloaded, "tests.support.llama", "tests.support.thrift"]  # noqa: RUF012


def device():
    """Where this rank computes."""
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")
