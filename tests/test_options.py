import pytest
import torch

from tests.support.plugins import BUILT_IN
from tests.support.programs import c10d, compile_program, gather, observed, randn, wait, world
from tpbackend.pipeline.options import Options, parse


def parsed(**given):
    return parse(given, BUILT_IN, ["max_autotune"])[0]


def test_defaults():
    assert parsed() == Options({}, "auto", "auto", "inductor", False, False, None)


def test_each_option_has_a_variable(monkeypatch):
    texts = {"PASSES": " -wait_insertion, +all_gather_matmul,", "FUSE": "always", "KERNELS": "aten", "CODEGEN": "eager"}
    for name, text in {**texts, "STRICT": "1", "VERIFY": "True", "TIMEOUT_S": "2.5"}.items():
        monkeypatch.setenv(f"TPBACKEND_{name}", text)
    switches = {"all_gather_matmul": True, "wait_insertion": False}
    assert parsed() == Options(switches, "always", "aten", "eager", True, True, 2.5)


@pytest.mark.parametrize("text", ["ALWAYS", "Always", '"always"', " always\r"])
def test_value_is_read_in_any_case_and_as_an_env_file_keeps_it(monkeypatch, text):
    monkeypatch.setenv("TPBACKEND_FUSE", text)
    monkeypatch.setenv("TPBACKEND_PASSES", "-WAIT_INSERTION")
    assert parsed(kernels="ATen") == Options({"wait_insertion": False}, "always", "aten")


@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("TPBACKEND_TIMEOUT", "did you mean TPBACKEND_TIMEOUT_S"),
        ("TPBACKEND_KERNEL", "did you mean TPBACKEND_KERNELS"),
        ("TPBACKEND_OVERLAP_MEMORY_MB", "did you mean TPBACKEND_OVERLAP_MEMORY_MIB"),
        ("tpbackend_fuse", "did you mean TPBACKEND_FUSE"),
        ("TPBACKEND_MERGE_COLLECTIVES", "set TPBACKEND_PASSES=-merge_collectives"),
    ],
)
def test_misspelt_variable_is_an_error(monkeypatch, variable, advice):
    monkeypatch.setenv(variable, "60")
    with pytest.raises(ValueError, match=f"unknown variable {variable}; .*{advice}"):
        parsed()


def test_variable_that_may_be_another_programs_gets_a_warning(monkeypatch):
    monkeypatch.setenv("TPBACKEND_SERVICE_HOST", "a name")
    with pytest.warns(UserWarning, match="does not read TPBACKEND_SERVICE_HOST"):
        assert parsed() == Options()


def test_option_overrides_its_variable_and_passes_do_so_by_name(monkeypatch):
    monkeypatch.setenv("TPBACKEND_STRICT", "on")
    monkeypatch.setenv("TPBACKEND_PASSES", "-wait_insertion,-all_gather_matmul")
    options = parsed(strict=False, passes={"wait_insertion": True})
    assert (options.strict, options.passes) == (False, {"all_gather_matmul": False, "wait_insertion": True})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"passes": {"all_gather_matmuls": False}},
            "unknown pass 'all_gather_matmuls'; did you mean 'all_gather_matmul'",
        ),
        ({"passes": ["wait_insertion"]}, "must map pass names to True or False"),
        ({"passes": {"wait_insertion": "off"}}, "pass 'wait_insertion' must be True or False, not 'off'"),
        ({"merge_collectives": False}, "as in options={'passes': {'merge_collectives': False}}"),
        ({"merge_collective": 0}, "as in options={'passes': {'merge_collectives': False}}"),
        ({"FUSE": "always"}, "did you mean 'fuse'"),
        ({"kernel": "aten"}, "unknown option 'kernel'; did you mean 'kernels'"),
        ({"max_autotun": True}, "did you mean 'max_autotune'"),
        ({"kernels": "trition"}, "'trition'; did you mean 'triton'"),
        ({"fuse": True}, "option 'fuse', True; did you mean"),
        ({"strict": "no"}, "option 'strict' must be True or False, not 'no'"),
        *(
            ({"timeout_s": bad}, "positive, finite number of seconds")
            for bad in (0, -1, float("inf"), float("nan"), "5", True)
        ),
    ],
)
def test_bad_option_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        parsed(**given)


@pytest.mark.parametrize(
    ("name", "text"),
    [("PASSES", "wait_insertion"), ("PASSES", "-waits"), ("FUSE", "never"), ("STRICT", "2"), ("TIMEOUT_S", "1m")],
)
def test_bad_variable_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"TPBACKEND_{name}", text)
    with pytest.raises(ValueError, match=f"TPBACKEND_{name}"):
        parsed()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verfy": True}, "did you mean 'verify'"),
        ({"mode": "fastest"}, "fastest"),
        ({"max_autotune": "yes"}, "max_autotune"),
    ],
)
def test_torch_compile_raises_on_a_bad_option(options, message):
    torch.compiler.reset()
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="tpbackend", options=options)(torch.ones(2))


@pytest.mark.usefixtures("fake_group")
@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda x: gather(x.double()) @ x.double(), "its dtype is torch.float64"),
        (lambda x: wait(c10d.all_reduce(x @ x, "max", world())), "all_reduce: .*its reduction is max"),
    ],
)
def test_strict_raises_for_an_unfused_collective_beside_a_matmul(program, reason):
    with pytest.raises(Exception, match=f"(?s)strict=True.*{reason}"):
        compile_program(program, strict=True)(randn(4, 4))


@pytest.mark.usefixtures("fake_group")
@pytest.mark.parametrize("fuse", ["auto", "always"])
def test_strict_accepts_a_collective_with_no_matmul_beside_it(fuse):
    with observed() as compiled:
        compile_program(lambda x: (gather(x) @ x, gather(x + 1).sum()), strict=True, fuse=fuse)(randn(4, 4))
    assert compiled.outcomes == ["fused", "in place"]
