"""How two GPUs of a host are linked, and whether the machine's owner lets them use that link.

NVML answers, since it also knows the GPUs that `CUDA_VISIBLE_DEVICES` hides from CUDA.
"""

import ctypes
import functools
import itertools

import pynvml
import torch

# The values of NCCL_P2P_LEVEL, from the nearest pairs to the farthest, and the numbers that are their old names.
_LEVELS = ("LOC", "NVL", "PIX", "PXB", "PHB", "SYS")
_NUMBERED = ("LOC", "PIX", "PXB", "PHB", "SYS")
_BY_ANCESTOR = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PIX",
    pynvml.NVML_TOPOLOGY_SINGLE: "PIX",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PXB",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PHB",
    pynvml.NVML_TOPOLOGY_NODE: "PHB",
}


@functools.cache
def link_between(gpu: str, other: str) -> str:
    """In NCCL's terms, for two UUIDs. A GPU that NVML cannot see, as in a container, counts as the farthest."""
    if gpu == other:
        return "NVL"
    try:
        pynvml.nvmlInit()
        pair = [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{each}") for each in (gpu, other)]
        if pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
            return "NVL"
        return _BY_ANCESTOR.get(pynvml.nvmlDeviceGetTopologyCommonAncestor(*pair), "SYS")
    except pynvml.NVMLError:
        return "SYS"


def has_fast_links() -> bool:
    """Whether this process uses Hopper or later GPUs, and NVLink joins all that it sees."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    links = {link_between(str(a.uuid), str(b.uuid)) for a, b in itertools.combinations(gpus, 2)}
    return bool(gpus) and gpus[0].major >= 9 and links <= {"NVL"}


def _setting(name: str) -> str:
    """From C's environment, to which NCCL adds the contents of nccl.conf, unseen by `os.environ`."""
    getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
    return (getenv(name.encode()) or b"").decode().strip()


def forbidding_setting(link: str) -> str | None:
    """The setting, if any, under which NCCL keeps off such a link. Owners use these where peer access is broken."""
    if _setting("NCCL_P2P_DISABLE") == "1":
        return "NCCL_P2P_DISABLE=1"
    value = _setting("NCCL_P2P_LEVEL")
    level = _NUMBERED[min(int(value), len(_NUMBERED) - 1)] if value.isdecimal() else value.upper()
    forbids = level in _LEVELS and _LEVELS.index(link) > _LEVELS.index(level)
    return f"NCCL_P2P_LEVEL={value}" if forbids else None
