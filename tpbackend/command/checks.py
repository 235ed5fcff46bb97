"""What `doctor` checks within one process. Each check imports what it needs, since that may be what is broken."""

import importlib.metadata
import itertools
import os
import platform
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from . import child
from .findings import FAILED, OK, SKIPPED, WARNING, Finding, version_of

_DRIVER = Path("/proc/driver/nvidia/version")
_ROOMY_BYTES = 1 << 30


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def torch_version() -> Finding:
    import torch

    text = f"{torch.__version__}, on Python {platform.python_version()}"
    if not torch.distributed.is_available():
        return Finding(FAILED, f"{text}, without torch.distributed", "install one of PyTorch's own builds for Linux")
    if _release(torch.__version__) < (2, 11):
        return Finding(FAILED, text, "install torch 2.11 or later")
    from ..compat.inductor import NEWEST

    if _release(torch.__version__) > NEWEST:
        newest = "{}.{}".format(*NEWEST)
        return Finding(WARNING, f"{text}; the newest tested is {newest}", f"if anything fails, install torch {newest}")
    return Finding(OK, text)


def _triton_of_torch() -> str | None:
    try:
        pin = re.search(r"^triton==([\d.]+)", "\n".join(importlib.metadata.requires("torch") or ()), re.MULTILINE)
    except importlib.metadata.PackageNotFoundError:
        return None
    return pin and pin[1]


def triton_version() -> Finding:
    import triton

    version, wanted = triton.__version__, _triton_of_torch()
    if _release(version) < (3, 6):
        return Finding(FAILED, version, f"install triton {wanted or '3.6 or later'}")
    if wanted and _release(wanted) != _release(version):
        return Finding(WARNING, f"{version}, but this torch was built for {wanted}", f"install triton {wanted}")
    return Finding(OK, version)


def backend() -> Finding:
    entries = importlib.metadata.entry_points(group="torch_dynamo_backends", name="tpbackend")
    if not entries:
        return Finding(FAILED, "torch.compile does not know 'tpbackend'", "install the package, as with pip install .")
    next(iter(entries)).load()
    return Finding(OK, f"tpbackend {version_of('tpbackend')}, in {Path(__file__).parents[1]}")


def passes() -> Finding:
    from ..pipeline.options import parse
    from ..pipeline.plugins import discover, switches

    try:
        available = discover()
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        return Finding(FAILED, str(error), "mend or uninstall that package")
    try:
        options = parse({}, switches(available), ())[0]
    except ValueError as error:
        return Finding(FAILED, str(error), "correct or unset that variable")
    text = ", ".join(f"{count} from {origin}" for origin, count in Counter(each.origin for each in available).items())
    if off := [name for name, on in options.passes.items() if not on]:
        fix = "unless you mean that, unset TPBACKEND_PASSES"
        return Finding(WARNING, f"{text}; switched off: {', '.join(off)}", fix)
    return Finding(OK, text)


def compiler(gpus: int) -> Finding:
    """Triton builds its launchers in C, and Inductor writes its CPU kernels in C++."""
    variable, usual = ("CC", ["gcc", "clang"]) if gpus else ("CXX", ["g++"])
    names = [os.environ[variable]] if os.environ.get(variable) else usual
    if path := next(filter(None, map(shutil.which, names)), None):
        return Finding(OK, path)
    fix = f"install {usual[0]}, or name a compiler in {variable}"
    return Finding(FAILED, f"{' or '.join(names)} is not found", fix)


def gpu_count(device: str) -> int:
    import torch

    return torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0


def devices(device: str) -> Finding:
    import torch

    if device == "cpu":
        return Finding(SKIPPED, "--device cpu")
    if not (gpus := gpu_count(device)):
        if device == "auto" and not _DRIVER.exists():
            return Finding(OK, "none, so ranks run on CPUs")
        fix = "check nvidia-smi, that the driver is new enough for this torch, and that a container was given the GPUs"
        if torch.version.cuda is None:
            fix = "install a build of torch for CUDA"
        elif "CUDA_VISIBLE_DEVICES" in os.environ:
            fix = f"check CUDA_VISIBLE_DEVICES, which is {os.environ['CUDA_VISIBLE_DEVICES']!r}"
        return Finding(FAILED if device == "cuda" else WARNING, "PyTorch sees none", fix)
    names = Counter(map(torch.cuda.get_device_name, range(gpus)))
    text = ", ".join(f"{count} x {name}" for name, count in names.items())
    capabilities = set(map(torch.cuda.get_device_capability, range(gpus)))
    if torch.version.hip or min(capabilities) < (8, 0):
        fix = "the kernels need NVIDIA's compute capability 8.0 or later; choose such GPUs with CUDA_VISIBLE_DEVICES"
        return Finding(FAILED, text, fix)
    if len(capabilities) > 1:
        return Finding(WARNING, text, "keep each group to one kind of GPU, as with CUDA_VISIBLE_DEVICES")
    return Finding(OK, f"{text}, CUDA {torch.version.cuda}")


def peer_access(gpus: int) -> Finding:
    import torch

    from ..runtime import topology

    if gpus < 2:
        return Finding(SKIPPED, "it takes two GPUs")
    pairs = list(itertools.combinations(range(gpus), 2))
    reaches = torch.cuda.can_device_access_peer
    if apart := [f"{a}-{b}" for a, b in pairs if not (reaches(a, b) and reaches(b, a))]:
        fix = "groups with such a pair run unfused; see nvidia-smi topo -p2p r, and choose GPUs that reach each other"
        return Finding(WARNING, f"none between GPUs {', '.join(apart)}", fix)
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(gpus)]
    links = [topology.link_between(uuids[a], uuids[b]) for a, b in pairs]
    if setting := next(filter(None, map(topology.forbidding_setting, links)), None):
        return Finding(WARNING, f"{setting} forbids it", "groups run unfused; unset that if peer access works here")
    return Finding(OK, f"between all GPUs; {links.count('NVL')} of {len(pairs)} pairs have NVLink")


def symmetric_memory(gpus: int) -> Finding:
    import torch

    from ..runtime.device_memory import Mappings

    if not gpus:
        return Finding(SKIPPED, "it takes a GPU")
    for index in range(gpus):
        try:
            with torch.cuda.device(index):
                torch.cuda.synchronize()  # which makes its context
                os.close(Mappings(1 << 21, torch.device("cuda", index)).allocate()[1])
        except RuntimeError as error:
            fix = "free some of its memory; if there is enough, the driver or a virtual GPU lacks CUDA's virtual memory"
            return Finding(FAILED, f"GPU {index} cannot allocate it: {str(error).splitlines()[0]}", fix)
    return Finding(OK, "each GPU allocates it")


def shared_memory(gpus: int) -> Finding:
    from ..runtime.shared_memory import FOLDER

    # On GPUs only NCCL uses it.
    broken, fix = WARNING if gpus else FAILED, "give a container more, as with docker run --shm-size=4g"
    try:
        with tempfile.TemporaryFile(dir=FOLDER) as file:
            os.posix_fallocate(file.fileno(), 0, 1 << 20)
        free = shutil.disk_usage(FOLDER).free
    except OSError as error:
        return Finding(broken, f"cannot reserve 1 MiB ({error.strerror})", f"mount a writable tmpfs there, or {fix}")
    if free < _ROOMY_BYTES:
        return Finding(WARNING, f"only {free >> 20} MiB free; on CPUs, calls that need more run unfused", fix)
    return Finding(OK, f"{free / (1 << 30):.1f} GiB free")


def _check(topic: str, run: Callable[[], Finding]) -> bool:
    child.note({topic: None})  # which stands, if the check hangs or crashes
    try:
        finding = run()
    except Exception as error:
        finding = Finding(FAILED, f"{type(error).__name__}: {error}", "install torch, triton and tpbackend afresh")
    child.note({topic: finding})
    return finding.level != FAILED


def main() -> None:
    (device,) = child.arguments()
    if not (_check("torch", torch_version) and _check("triton", triton_version)):
        return
    _check("backend", backend)
    _check("passes", passes)
    gpus = gpu_count(device) if _check("GPUs", lambda: devices(device)) else 0
    _check("peer access", lambda: peer_access(gpus))
    _check("symmetric memory", lambda: symmetric_memory(gpus))
    _check("/dev/shm", lambda: shared_memory(gpus))
    _check("compiler", lambda: compiler(gpus))
    child.note({"gpus": gpus})


if __name__ == "__main__":
    main()
