"""`fuse="auto"` on real ranks, by profiles that put the turning point at the tests' sizes."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import tpbackend
from tests.support.programs import (
    assert_equal,
    c10d,
    calls_of,
    compile_program,
    gather,
    randn,
    reduce,
    scatter,
    wait,
)
from tpbackend.cost import profiles
from tpbackend.cost.rates import CPU, NVLINK

# The plain collective wins up to 1,000 received bytes, and the workspace from there on.
TURNING = CPU._replace(lines=((0.0, 0.001) * 2, (1000.0, 1000.0) * 2) * 3)
NEVER = CPU._replace(lines=((0.0, 1000.0) * 2, (1e6, 1.0) * 2) * 3)


def saved(rates, folder):
    profiles.save(rates, "a test", path := folder / "profile.json")
    return str(path)


def _plain_collectives(function):
    return calls_of(function)["_c10d_functional::wait_tensor"]


def _program(x, w):
    return reduce(scatter((gather(x) @ w).relu() @ w.T) @ w @ w.T)


def _vary_the_tokens(profile, codegen):
    torch.compiler.reset()
    counters.clear()
    compiled = compile_program(_program, dynamic=True, profile=profile, codegen=codegen, strict=True)
    w, plain = randn(8, 5 + dist.get_rank()), []  # as an uneven split leaves them
    for tokens in (3, 100, 4):
        x = randn(tokens, 8)
        assert_equal(compiled(x, w), _program(x, w))
        plain.append(_plain_collectives(partial(compiled, x, w)))
    report = tpbackend.last_report()
    in_graphs = [row for row in report.rows if "the program calls" not in row.reason]  # earlier tests call functions
    assert {row.estimate for row in in_graphs} == {"chosen for each call, from its sizes"}
    chosen = {(call.path, call.fallback) for call in report.calls if "by the profile" in call.reason}
    return plain, counters["stats"]["unique_graphs"], chosen


@pytest.mark.parametrize("codegen", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_each_call_takes_its_own_path_with_no_recompile(ranks, tmp_path, codegen):
    expected = ([3, 0, 3], 1, {("plain", False), ("serial", False)})
    assert ranks(2).run(_vary_the_tokens, saved(TURNING, tmp_path), codegen) == [expected] * 2


@pytest.mark.usefixtures("fake_group")
@pytest.mark.parametrize(("tokens", "path"), [(3, "plain"), (100, "serial")])
def test_report_shows_the_estimate_behind_each_choice(tmp_path, monkeypatch, tokens, path):
    monkeypatch.setenv("TPBACKEND_PROFILE", saved(TURNING, tmp_path))
    report = tpbackend.explain(_program, randn(tokens, 8), randn(8, 5))
    assert [row.estimate.partition(", about ")[0] for row in report.rows] == [path] * 3
    assert "µs by the profile" in str(report)


@pytest.mark.usefixtures("fake_group")
@pytest.mark.parametrize(("fuse", "rates", "plain"), [("auto", NEVER, 3), ("always", NEVER, 0), ("auto", NVLINK, 0)])
def test_profile_counts_only_under_auto_and_on_its_own_kind_of_device(tmp_path, fuse, rates, plain):
    compiled = compile_program(_program, fuse=fuse, profile=saved(rates, tmp_path))
    step = partial(compiled, randn(3, 8), randn(8, 5))
    step()
    assert _plain_collectives(step) == plain


def _cast_differently(profile):
    """A plain gather would take one rank's bfloat16 for float16."""
    name, dtype = dist.new_group().group_name, (torch.bfloat16, torch.float16)[dist.get_rank()]

    def program(x, w):
        return wait(c10d.all_gather_into_tensor(x, 2, name)).to(dtype) @ w

    compiled, x, w = compile_program(program, profile=profile), randn(3, 8), randn(8, 8, dtype=dtype)
    for _ in range(2):
        assert_equal(compiled(x, w), program(x, w))


def test_shards_that_ranks_have_converted_differently_are_never_gathered_unchecked(ranks, tmp_path):
    ranks(2).run(_cast_differently, saved(NEVER, tmp_path))


@pytest.mark.parametrize("rates", [CPU, NVLINK], ids=["cpu", "cuda"])
def test_profile_holds_all_the_rates(tmp_path, rates):
    assert profiles.load(saved(rates, tmp_path))[1:] == rates[1:]


def test_profile_of_version_1_opens(tmp_path):
    line = {"small_latency_us": 1, "small_gb_per_s": 2, "large_latency_us": 3, "large_gb_per_s": 4.5}
    paths = {kind: {"plain": line, "serial": line} for kind in ("gather", "scatter", "all_reduce")}
    device = {"device": "cpu", "multiprocessors": 1, "teraflops": 0.25, "memory_gb_per_s": 9}
    (path := tmp_path / "old.json").write_text(json.dumps({"version": 1, **device, "paths": paths}), "utf-8-sig")
    assert profiles.load(path)[1:] == ("cpu", 1, 0.25, 9, ((1, 2, 3, 4.5),) * 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "it is not JSON from line"),
        (lambda text: " \n", "it is empty; 'tpbackend bench profile' writes a whole one"),
        (lambda text: "[]", "it has no 'version'"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "its version is 2, and this tpbackend reads"),
        (lambda text: text.replace('"cpu"', '"tpu"'), "'device' must be 'cuda' or 'cpu', not 'tpu'"),
        (lambda text: text.replace('"scatter"', '"other"'), "it has no 'paths.scatter'"),
        (lambda text: text.replace("0.001", "0", 1), "'paths.gather.plain.small_gb_per_s' must be a positive"),
        (lambda text: text.replace("0.001", "NaN", 1), "finite number, not nan"),
        (lambda text: text.replace("0.001", '"fast"', 1), "finite number, not 'fast'"),
    ],
)
def test_bad_profile_is_named_with_its_fault(tmp_path, change, message):
    path = tmp_path / "profile.json"
    saved(TURNING, tmp_path)
    path.write_text(change(path.read_text()))
    with pytest.raises(ValueError, match=r"cannot use the profile .*profile\.json") as caught:
        tpbackend.inductor_configs({"profile": path})
    assert message in str(caught.value)


@pytest.mark.parametrize(("profile", "message"), [("absent.json", "No such file"), (3, "must be the path of a file")])
def test_profile_that_is_no_file_is_named(profile, message):
    with pytest.raises(ValueError, match=message):
        tpbackend.inductor_configs({"profile": profile})
