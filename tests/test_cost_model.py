"""The cost model's choices, and that ranks reach the same."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpbackend.benchmarks.profile import fit
from tpbackend.benchmarks.shapes import LLAMA_8B, LLAMA_70B
from tpbackend.cost.model import Work, choose_path, library_us, path_times
from tpbackend.cost.rates import CPU, KINDS, NVLINK, PCIE, Path, from_text, of_gpu

ON_THE_WIRE = {Path.OVERLAPPED: Path.SERIAL}
SIZES = st.lists(st.integers(0, 15).map(lambda power: 3**power >> power) | st.just(0), min_size=1, max_size=3).map(
    tuple
)


def layers(tokens):
    for model in (LLAMA_8B, LLAMA_70B):
        for shape in model.shapes(tokens, 8):
            for kind in ["gather"] if shape.kind == "gather" else ["scatter", "all_reduce"]:
                row_bytes = 2 * model.hidden
                yield Work(kind, 8, tokens * row_bytes // 8, row_bytes, tokens, shape.depths, shape.widths, 2)


@pytest.mark.parametrize(
    ("rates", "tokens", "path"),
    [
        (NVLINK, 8, Path.PACKETS),
        (NVLINK, 2048, Path.OVERLAPPED),
        (NVLINK, 8192, Path.OVERLAPPED),
        (PCIE, 8, Path.PACKETS),
        (PCIE, 64, Path.PLAIN),
        (PCIE, 8192, Path.OVERLAPPED),
    ],
)
def test_llama_layers_take_the_path_that_suits_their_size(rates, tokens, path):
    assert {choose_path(work, rates).path for work in layers(tokens)} == {path}


def test_decoding_steps_of_the_8b_model_take_the_low_latency_path():
    works = [work for tokens in (1, 16, 64) for work in layers(tokens) if work.kind == "all_reduce"]
    works = [work for work in works if work.widths == (LLAMA_8B.hidden,)]
    assert [choose_path(work, NVLINK).path for work in works] == [Path.PACKETS] * 6


def test_largest_all_reduces_behind_a_shallow_matmul_are_left_to_the_switch():
    works = [work for work in layers(32768) if LLAMA_8B.hidden in work.depths + work.widths]
    paths = {(work.kind, choose_path(work, NVLINK).path) for work in works}
    assert paths == {("gather", Path.OVERLAPPED), ("scatter", Path.OVERLAPPED), ("all_reduce", Path.PLAIN)}


@pytest.mark.parametrize(("kind", "us"), [("gather", 208), ("scatter", 201), ("all_reduce", 325)])
def test_plain_rates_give_nccls_published_time_for_64_mib(kind, us):
    assert path_times(Work(kind, 8, 8 << 20, 8192, 8192, (), (), 2), NVLINK)[Path.PLAIN] == pytest.approx(us, rel=0.03)


@pytest.mark.parametrize(
    ("name", "multiprocessors", "slowdown"),
    [
        ("NVIDIA H100 80GB HBM3", 132, 1),
        ("NVIDIA H800", 132, 370 / 160),
        ("NVIDIA A100-SXM4-80GB", 108, 370 / 230),
        ("new", 132, 1),
    ],
)
def test_rates_follow_the_chip_only_where_all_ranks_have_the_same(name, multiprocessors, slowdown):
    rates = of_gpu(name, fast_link=True)
    assert rates.multiprocessors == multiprocessors
    assert NVLINK.line("gather", Path.OVERLAPPED, False)[1] == pytest.approx(
        slowdown * rates.line("gather", Path.OVERLAPPED, False)[1]
    )
    assert of_gpu(name, fast_link=False) == PCIE


def test_cublas_multiplies_float32():
    assert Path.OVERLAPPED not in {choose_path(work._replace(itemsize=4), NVLINK).path for work in layers(8192)}


def test_operator_takes_only_the_paths_that_it_has():
    paths = {choose_path(work, NVLINK, [Path.SERIAL]).path for tokens in (8, 8192) for work in layers(tokens)}
    assert paths <= {Path.SERIAL, Path.PLAIN}


def test_small_messages_take_no_path_for_the_sake_of_its_estimated_matmul():
    """A fit can give the overlapped path so short a latency that it seems to beat packets, which it does not."""
    rates = PCIE._replace(lines=tuple((0, 1e3, 0, 1e3) if n % 4 == 2 else line for n, line in enumerate(PCIE.lines)))
    assert {choose_path(work, rates).path for work in layers(8)} == {Path.PACKETS}


@given(st.sampled_from([NVLINK, PCIE, CPU]), st.sampled_from(KINDS), st.data())
def test_ranks_with_any_matmuls_of_their_own_send_in_the_same_way(rates, kind, data):
    ranks, rows = data.draw(st.integers(2, 8)), 1 << data.draw(st.integers(0, 12))
    row_bytes = data.draw(st.sampled_from([1, 14, 512, 8192]))
    paths = set()
    for _ in range(4):
        own = (rows * ranks, data.draw(SIZES), data.draw(SIZES), data.draw(st.sampled_from([1, 2, 4])))
        path = choose_path(Work(kind, ranks, rows * row_bytes, row_bytes, *own), rates).path
        paths.add(ON_THE_WIRE.get(path, path))
    (path,) = paths
    assert path in rates.paths
    assert not (row_bytes % 8 and path is Path.PACKETS)


def test_estimate_shows_the_time_of_each_path():
    work = Work("gather", 8, 44_000, 8000, 44, (4000,), (100,), 2)
    times, (path, estimate) = path_times(work, PCIE), choose_path(work, PCIE)
    assert estimate.startswith(f"{path}, about {times.pop(path):.0f} µs over PCIe (")
    assert [other for other, us in times.items() if f"{other} {us:.0f}" in estimate] == list(times) != []


@pytest.mark.parametrize("rates", [NVLINK, PCIE, CPU], ids=lambda rates: rates.name)
def test_rates_survive_their_text(rates):
    assert from_text(str(rates))[1:] == rates[1:]


@pytest.mark.parametrize("rates", [PCIE, CPU], ids=lambda rates: rates.name)
def test_fit_finds_the_rates_behind_a_sweep(rates):
    works = [work for tokens in (8, 64, 512, 4096) for work in layers(tokens)]
    rows = [{"work": work, "us": {"matmul": library_us(work, rates), **path_times(work, rates)}} for work in works]
    for found, true in zip(fit(rows, rates._replace(lines=())).lines, rates.lines, strict=True):
        assert found == pytest.approx(true, rel=0.03)
