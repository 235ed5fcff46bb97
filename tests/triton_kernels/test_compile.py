"""Build the launches that a GPU would run, on a machine that has none."""

import functools
import math
import re
import subprocess
from unittest import mock

import pytest
import torch
from triton.backends.nvidia.compiler import get_ptxas

from tpbackend.benchmarks.milestones import timed_hooks
from tpbackend.triton_kernels.device.state import Call
from tpbackend.triton_kernels.fused import arrivals, gather, replicate, scatter
from tpbackend.triton_kernels.fused.matmul import Matmul, Ragged
from tpbackend.triton_kernels.fused.product import Product, swept
from tpbackend.triton_kernels.launch import Chip, Launch, steps, tuning
from tpbackend.triton_kernels.launch.products import Epilogue
from tpbackend.triton_kernels.local import routing
from tpbackend.triton_kernels.local import rows as local
from tpbackend.triton_kernels.transports import rows as arriving
from tpbackend.triton_kernels.transports import sweeps

# The most shared memory that one program may have, from the CUDA programming guide.
A100, H100, B200 = Chip(80, 108, 163 << 10), Chip(90, 132, 227 << 10), Chip(100, 148, 227 << 10)
BF16, E4M3, WIDTH = torch.bfloat16, torch.float8_e4m3fn, 512
CALL = Call(
    torch.zeros(8, dtype=torch.int64),
    torch.empty(16 << 20, dtype=torch.uint8),
    [0] * 8,
    0,
    8,
    True,
    False,
    1,
    10**12,
    0,
)


def _matrix(rows, dtype):
    return torch.empty(rows, WIDTH, dtype=dtype)


def planned(
    operator, chip=H100, tile=0, dtype=BF16, count=1, transposed=True, rows=256, by_engine=False, epilogue=None
):
    """The steps of one call on eight ranks, each of which has `rows` rows."""
    epilogue, tile = epilogue or Epilogue(dtype), tuning.candidates(chip, dtype.itemsize)[tile]
    whole, shard, out = _matrix(8 * rows, dtype), _matrix(rows, dtype), _matrix(8 * rows, epilogue.dtype)
    weights = [_matrix(WIDTH, dtype).T if transposed else _matrix(WIDTH, dtype)] * count
    product = Product([(whole, weight) for weight in weights], epilogue, out if epilogue.addend is not None else None)
    scattered = scatter.Problem(1, 8, rows, WIDTH, epilogue.dtype, True)
    call = CALL._replace(engine_bytes=0 if by_engine else math.inf)
    with (
        mock.patch.object(tuning, "choose_tile", return_value=tile),
        mock.patch.object(replicate, "takes_two_shots", return_value=operator == "two shots"),
    ):
        if operator == "gather":
            biased = epilogue if epilogue.addend is None else epilogue._replace(addend=epilogue.addend[:1])
            matmul = Matmul(tile, [whole], weights, [out] * count, [biased] * count, scratch=torch.empty(4))
            return gather.plan(chip, call, 1, shard, whole, matmul if count else None)
        if operator in ("G.T @ W", "W @ G"):
            matmul = Matmul(tile, [whole], [whole] * count, [_matrix(WIDTH, dtype)] * count, [epilogue] * count)
            matmul = matmul._replace(contracts_rows=True, result_transposed=operator == "W @ G")
            return gather.plan(chip, call, 1, shard, whole, matmul)
        if operator == "scatter" and by_engine:
            return scatter.plan_push(chip, call, scattered, product, out, out[:rows])
        if operator == "scatter":
            return scatter.plan_pull(chip, call, scattered, product, out[:rows])
        problem = replicate.Problem(8, 8 * rows, WIDTH, epilogue.dtype, None if operator == "products" else "avg")
        plan = replicate.plan_engine_gather if by_engine else replicate.plan_pull
        return list(plan(chip, call, problem, product, out if problem.reduction else out.expand(8, -1, -1)))


def built(operator, chip=H100, **how):
    return compiled(planned(operator, chip, **how), chip)


def compiled(plan, chip=H100):
    """The PTX of each kernel, which must fit in shared memory."""
    kernels = [step.compile(chip.capability) for step in plan if isinstance(step, Launch)]
    for kernel in kernels:
        (reserved,) = re.findall(r"reserved\[(\d+)\]", kernel.asm["ptx"])
        assert kernel.metadata.shared + int(reserved) <= chip.shared_bytes
    return [kernel.asm["ptx"] for kernel in kernels]


def name(chip):
    return f"sm_{chip.capability}"


def _assert_pipelined(ptx, folder):
    (folder / "kernel.ptx").write_text(ptx)
    command = [get_ptxas(H100.capability).path, "-v", "-arch=sm_90a", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"C75\d\d", report), "the matrix instructions are serialised, or the registers not dealt out"


def _in_order(ptx, *instructions):
    return re.search(".*?".join(map(re.escape, instructions)), ptx, re.DOTALL) is not None


@pytest.mark.versions
@pytest.mark.parametrize("operator", ["gather", "scatter"])
def test_operator_is_one_kernel_whose_matmul_is_pipelined(operator, tmp_path):
    (ptx,) = built(operator)
    assert "cp.async.bulk.tensor" in ptx
    assert "wgmma.wait_group.sync.aligned 1" in ptx
    assert "cp.async.bulk.shared::cluster.global" in ptx
    _assert_pipelined(ptx, tmp_path)


@pytest.mark.versions
def test_flags_have_system_scope_and_the_other_proxy_is_fenced():
    (gathering,), (scattering,) = built("gather"), built("scatter")
    for ptx in (gathering, scattering):
        assert "st.release.sys" in ptx
        assert "atom.acq_rel.gpu" in ptx
        assert _in_order(ptx, "ld.acquire.sys", "fence.proxy.async.global", "cp.async.bulk.shared::cluster.global")
    assert _in_order(gathering, "ld.acquire.gpu", "fence.proxy.async.global", "cp.async.bulk.tensor.2d.shared")
    assert _in_order(gathering, "cp.async.bulk.wait_group 0", "red.release.gpu")
    assert _in_order(scattering, "ld.acquire.sys", "fence.proxy.async.global", "cp.async.bulk.tensor.2d.global")
    # A tile's stores are complete before the warp that flags it hears of it: within the next tile, and after the last.
    _, *handovers = scattering.split("cp.async.bulk.wait_group 0;")
    assert sum(_in_order(each, "st.shared.v4", "mbarrier.arrive") for each in handovers) >= 4


@pytest.mark.versions
def test_copy_engine_is_ordered_at_system_scope():
    _, gathering = built("gather", tile=1, by_engine=True)
    assert "ld.acquire.sys.global.b32" in gathering
    assert "ld.acquire.gpu" not in gathering
    _, pushing, summing = built("scatter", tile=1, by_engine=True)
    assert "cp.async.bulk.wait_group 0" in pushing
    assert "red.release.sys" in pushing
    assert _in_order(summing, "st.release.sys", "ld.acquire.sys", "cp.async.bulk.shared::cluster.global")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "how"),
    [
        ("gather", {"tile": 1, "count": 3, "transposed": False}),
        ("W @ G", {"count": 2}),
        ("G.T @ W", {"tile": 1, "dtype": torch.float16}),
        ("scatter", {"count": 3, "transposed": False}),
        ("two shots", {}),
        ("one shot", {"tile": 1}),
        ("products", {}),
    ],
    ids=str,
)
def test_every_form_is_one_kernel_within_shared_memory(operator, how):
    assert len(built(operator, **how)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["gather", "scatter"])
@pytest.mark.parametrize("fast", [True, False])
def test_float8_with_a_whole_epilogue_compiles_within_shared_memory(operator, fast):
    scales, addend = (torch.empty(2048, 1), torch.empty(1, WIDTH)), _matrix(2048, BF16)
    epilogue = Epilogue(BF16 if fast else torch.float32, *scales, addend, fast)
    assert len(built(operator, tile=0 if fast else 1, dtype=E4M3, epilogue=epilogue)) == 1


@pytest.mark.parametrize(
    ("chip", "dtype"), [(A100, BF16), pytest.param(B200, BF16, marks=pytest.mark.slow), (H100, torch.float32)], ids=str
)
def test_transports_run_alone_where_cublas_multiplies(chip, dtype):
    assert any(isinstance(step, steps.Multiply) for step in planned("scatter", chip, dtype=dtype))
    *_, gathering = built("gather", chip, dtype=dtype, count=0)
    *_, summing = built("two shots", chip, dtype=dtype)
    assert all(("cp.async.bulk" in ptx) == chip.hopper for ptx in (gathering, summing))


def test_new_sizes_compile_no_new_kernel():
    def hashes(rows):
        return [planned(operator, rows=rows)[0].compile(90).hash for operator in ("gather", "scatter")]

    assert hashes(1) == hashes(77) == hashes(256)


def _all_to_all(operator, chip=H100):
    """Or an expert layer's."""
    rows, stack, epilogue = _matrix(2048, BF16), torch.empty(4, WIDTH, WIDTH, dtype=BF16), Epilogue(BF16)
    ragged = Ragged(torch.empty(4, dtype=torch.int32), torch.empty(64, dtype=torch.int32), 1 << 20)
    pulled = functools.partial(arrivals.plan, chip, CALL)
    match operator:
        case "into columns":
            return pulled(arriving.BY_COLUMNS, arriving.Source(8, 2048, 1, 128), rows, rows, [stack[0].T], [epilogue])[
                0
            ]
        case "into groups of rows":
            return pulled(arriving.BY_ROWS, arriving.Source(8, 4, 64, 1024), rows, rows, [stack], [epilogue])[0]
        case "dispatch":
            source = arriving.Source(8, 32, 8, 1024, 16)
            return pulled(arriving.ROUTED, source, rows, rows, [stack.mT] * 2, [epilogue] * 2, ragged, gated=True)[0]
        case "from columns":
            target = sweeps.Target(sweeps.BY_COLUMNS, 8, 2048, 1, 128, 16)
            return swept(chip, CALL, target, Product([(rows, stack[0])], epilogue))
    product = Product([(rows, stack.mT)], Epilogue(BF16, torch.empty(2048, 1)), ragged=ragged)
    return swept(chip, CALL, sweeps.Target(sweeps.ROUTED, 8, 32, 8, 1024, 16, 16), product)


@pytest.mark.parametrize(
    "operator",
    [
        pytest.param("dispatch", marks=pytest.mark.versions),
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("combine", "into columns", "from columns")),
        pytest.param("into groups of rows", marks=pytest.mark.exhaustive),
    ],
)
def test_all_to_all_is_one_kernel_with_the_same_fences(operator):
    (ptx,) = compiled(_all_to_all(operator))
    assert "wgmma.wait_group.sync.aligned 1" in ptx
    assert _in_order(ptx, "ld.acquire.sys", "fence.proxy.async.global", "cp.async.bulk.shared::cluster.global")
    assert _in_order(ptx, "cp.async.bulk.wait_group 0", "red.release.gpu")


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["dispatch", "combine"])
def test_experts_transports_compile_before_hopper(operator):
    assert "cp.async.cg" in compiled(_all_to_all(operator, A100), A100)[-1]


@pytest.mark.slow
def test_benchmarks_can_read_the_clock_in_a_transports_hooks():
    (launch,) = _all_to_all("from columns")
    config, hooks = launch.constants
    (ptx,) = compiled([launch._replace(constants=(config, timed_hooks(hooks)))])
    assert "red.relaxed.gpu.global.max.u64" in ptx


@pytest.mark.versions
def test_matmul_with_block_scales_is_pipelined(tmp_path):
    epilogue = Epilogue(BF16, torch.empty(2048, 4), torch.empty(4, 4))
    (ptx,) = built("scatter", tile=1, dtype=E4M3, epilogue=epilogue)
    _assert_pipelined(ptx, tmp_path)


@pytest.mark.versions
def test_kernels_of_an_expert_layer_compile_and_move_whole_vectors():
    sizes, ints, rows = routing.Sizes(8, 128, 4096, 8), torch.empty(8, 16, dtype=torch.int32), _matrix(8, BF16)
    placing = routing.placing(ints, routing.empty_tables(sizes, 8, ints), 0, sizes, 128)
    for launch in (*routing.numbering(ints.long(), rows, ints, sizes), placing):
        launch.compile(90)
    for launch in (
        local.launch_on(local.each_tile, [rows] * 5, ints, step=local._gate_backward),
        local.launch_on(local.weigh_rows, [rows] * 4, ints, (ints.float(), ints, ints.float())),
        local.launch_on(local.clear_rows, [rows], ints),
    ):
        assert "st.global.v4" in launch.compile(90).asm["ptx"]
