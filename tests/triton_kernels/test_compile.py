"""Build the launches that a GPU would run, on a machine that has none."""

from unittest import mock

import pytest
import torch

from tpbackend.triton_kernels import gather, operands, scatter, tuning
from tpbackend.triton_kernels.launch import Chip
from tpbackend.triton_kernels.state import Call

# The most shared memory that one program may have, from the CUDA programming guide.
A100, H100, B200 = Chip(80, 108, 163 << 10), Chip(90, 132, 227 << 10), Chip(100, 148, 227 << 10)
RTX_4090 = Chip(89, 128, 99 << 10)


def launches(chip, tile, dtype, count=3, transposed=True, rows=256):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    call = Call(torch.zeros(8, dtype=torch.int64), torch.empty(8 * rows * 2048, dtype=torch.uint8), 0, 8, 1, 10**12)
    whole, shard = empty(8 * rows, 512), empty(rows, 512)
    weights = [empty(512, 512).T if transposed else empty(512, 512)] * count
    return [
        *gather.launches(chip, tile, call, 1, shard, weights, whole, [whole] * count),
        *scatter.launches(chip, tile, call, 1, [whole] * count, weights, shard, False),
    ]


def _cases():
    for chip in (A100, RTX_4090, H100, B200):
        for dtype, precision in ((torch.bfloat16, "ieee"), (torch.float32, "ieee"), (torch.float32, "tf32")):
            marks = [pytest.mark.versions] if dtype == torch.bfloat16 else []
            yield pytest.param(chip, dtype, precision, id=f"sm_{chip.capability}-{dtype}-{precision}", marks=marks)


@pytest.mark.parametrize(("chip", "dtype", "precision"), list(_cases()))
def test_every_tile_compiles_within_shared_memory(chip, dtype, precision):
    for index, tile in enumerate(tuning.candidates(chip, dtype.itemsize)):
        with mock.patch.object(operands, "precision", return_value=precision):
            # The largest tile is built with the layout that needs the most memory.
            planned = launches(chip, tile, dtype, count=3 - index % 3, transposed=index % 2 == 1)
        sizes = [launch.compile(chip.capability).metadata.shared for launch in planned]
        # The two kernels of an operator share an SM, and CUDA reserves a kilobyte for the second.
        assert max(sum(sizes[:2]), sum(sizes[2:])) + 1024 <= chip.shared_bytes


@pytest.fixture(scope="module")
def hopper_ptx():
    tile = tuning.candidates(H100, 2)[0]
    built = [launch.compile(90) for launch in launches(H100, tile, torch.bfloat16, transposed=False)]
    return {kernel.name: kernel.asm["ptx"] for kernel in built}


@pytest.mark.versions
@pytest.mark.parametrize("name", ["gather_matmul", "scatter_matmul"])
def test_matmul_is_pipelined_on_tensor_cores_and_tma(hopper_ptx, name):
    assert "cp.async.bulk.tensor" in hopper_ptx[name]
    assert "wgmma.wait_group.sync.aligned 1" in hopper_ptx[name]


@pytest.mark.versions
def test_flags_have_system_scope_and_tma_is_fenced(hopper_ptx):
    for name in ("gather_rows", "scatter_matmul", "scatter_sum"):
        assert "ld.acquire.sys" in hopper_ptx[name]
        assert "st.release.sys" in hopper_ptx[name]
    matmul = hopper_ptx["gather_matmul"]
    assert matmul.index("fence.proxy.async.global") < matmul.index("cp.async.bulk.tensor.2d.shared")
    assert "cp.async.bulk.wait_group 0" in hopper_ptx["scatter_matmul"]


def test_new_sizes_compile_no_new_kernel():
    tile = tuning.candidates(H100, 2)[0]
    hashes = [
        [launch.compile(90).hash for launch in launches(H100, tile, torch.bfloat16, rows=rows)] for rows in (1, 77, 256)
    ]
    assert hashes == [hashes[0]] * 3
