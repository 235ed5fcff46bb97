"""Several ranks on one GPU, for tests and checks. They take turns on it, so their times mean nothing."""


def gpu_sharing(rank: int) -> dict[str, str]:
    """The environment under which NCCL and symmetric memory accept several ranks on one GPU."""
    return {
        "NCCL_HOSTID": f"rank{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
    }
