import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.llama import mesh
from tests.support.programs import (
    assert_equal,
    c10d,
    check,
    compile_program,
    pending_work,
    randn,
    start_gather,
    wait,
    world,
)
from tpbackend.pipeline.options import Options
from tpbackend.pipeline.plugins import discover
from tpbackend.pipeline.runner import Pipeline

pytestmark = pytest.mark.versions


def start(x):
    return c10d.all_reduce(x, "sum", world())


# Each program takes the function that waits, so that eager can run it with waits and the compiler without.
def never_waited(x, wait):
    return wait(start(x)).sin()


def returned_unwaited(x, wait):
    return wait(start(x))


def waited_three_times(x, _):
    started = start(x)
    return wait(wait(started)).sin(), wait(started).cos()


def waited_early(x, _):
    viewed = wait(start(x)).view(-1)
    other = x.sin()
    return viewed.cos(), other


def waited_late(x, early):
    started = early(start(x))
    return started.sin(), wait(started).cos()


def waited_as_another_dtype(x, _):
    return wait(start_gather(x.view(torch.uint8)).view(torch.float32)).sin()


def coalesced(x, wait):
    a, b = c10d.all_reduce_coalesced([x, x], "sum", world())
    return wait(a).sin(), wait(b).cos()


def coalesced_half_unused(x, wait):
    used, _ = map(wait, c10d.all_reduce_coalesced([x, x], "sum", world()))
    return used.sin()


def all_to_all(x, wait):
    return wait(c10d.all_to_all_single(x, [2, 2], [2, 2], world())).sin()


def _operators(program, on, codegen="eager"):
    passes = {"wait_insertion": on, "collective_inplacing": False}
    eager = lambda x: program(x, wait)  # noqa: E731
    compiled = check(lambda x: program(x, lambda y: y), randn(4, 4), eager=eager, passes=passes, codegen=codegen)
    assert pending_work() == 0
    return " ".join(name for name in compiled.operators if name != "detach").replace("wait_tensor", "wait")


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (never_waited, "all_reduce wait sin"),
        (returned_unwaited, "all_reduce wait"),
        (waited_three_times, "all_reduce wait sin cos"),
        (waited_early, "all_reduce sin wait view cos"),
        (waited_late, "all_reduce wait sin cos"),
        (waited_as_another_dtype, "view all_gather_into_tensor wait view sin"),
        (coalesced, "all_reduce_coalesced getitem getitem wait sin wait cos"),
        (coalesced_half_unused, "all_reduce_coalesced getitem getitem wait sin wait"),
        (all_to_all, "all_to_all_single wait sin"),
    ],
)
def test_each_result_is_waited_once_just_before_its_first_use(ranks, program, expected):
    assert ranks(2).run(_operators, program, True) == [expected] * 2


@pytest.mark.parametrize("program", [returned_unwaited, coalesced_half_unused, waited_as_another_dtype])
def test_added_waits_survive_inductor(ranks, program):
    for operators in ranks(2).run(_operators, program, True, "inductor"):
        assert operators.split().count("wait") == (2 if program is coalesced_half_unused else 1)


def test_switched_off_the_waits_stay_as_written(ranks):
    assert ranks(2).run(_operators, waited_early, False) == ["all_reduce wait view sin cos"] * 2


def _rewritten(function, *inputs):
    module = make_fx(function, tracing_mode="fake")(*inputs)
    Pipeline(Options({"collective_inplacing": False}, verify=True), discover())(module.graph)
    return " ".join(node.target.__name__.split(".")[0] for node in module.graph.nodes if node.op == "call_function")


@pytest.mark.usefixtures("fake_group")
@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.index_put((x[0].long(),), x[0])])
def test_wait_stays_before_a_write_to_what_is_being_sent(write):
    def program(x):
        sent = x.sin()
        whole = wait(start_gather(sent))
        written = write(sent)
        return whole.cos(), written

    operators = _rewritten(program, torch.ones(4, 4)).split()
    assert operators[operators.index("wait_tensor") + 1] in ("add_", "index_put")


@pytest.mark.usefixtures("fake_group")
def test_wait_of_a_collective_that_is_already_in_place_does_not_move():
    def program(x):
        y = x.sin()
        wait(c10d.all_reduce_(y.view(-1), "sum", world()))
        return y.cos()

    assert _rewritten(program, torch.ones(4, 4)) == "sin view all_reduce_ wait_tensor cos"


@pytest.mark.usefixtures("fake_group")
def test_input_that_is_waited_for_is_read_only_afterwards():
    assert (
        _rewritten(lambda x: (x.sin(), wait(x).cos(), wait(x.view(-1)).tan()), torch.ones(4))
        == "wait_tensor sin cos view tan"
    )


@pytest.mark.usefixtures("fake_group")
@pytest.mark.skipif(not hasattr(c10d, "wait_tensors"), reason="this torch has no wait_tensors")
def test_joint_wait_becomes_one_for_each_result():
    def program(x):
        a, b = c10d.wait_tensors([start(x), start(x)])
        return a.sin(), b.cos()

    assert _rewritten(program, torch.ones(4)) == "all_reduce all_reduce wait_tensor sin wait_tensor cos"


def _in_flight(wrap):
    """A sum that is certainly unfinished on rank 0, since rank 1 joins it late."""
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(0.3)
    return wrap(AsyncCollectiveTensor(start(torch.full((4, 4), dist.get_rank() + 1.0))))


def _arrive_in_flight(role, as_dtensor, codegen):
    group = mesh()

    def wrap(x):
        return DTensor.from_local(x, group, [Replicate()], run_check=False) if as_dtensor else x

    def program(x):
        return (x.T * 2, x.view(-1) + 1, x * x) if role == "input" else x * x

    function, summed = compile_program(program, codegen=codegen), wrap(torch.full((4, 4), 3.0))
    leaf = wrap(torch.ones(4, 4)).requires_grad_()
    # The first call compiles, and a warm one may take another path.
    for _ in range(2):
        if role == "input":
            actual, expected = function(_in_flight(wrap)), program(summed)
        else:
            actual, expected = torch.autograd.grad(function(leaf), leaf, _in_flight(wrap)), [2 * summed]
        assert pending_work() == 0
        assert_equal(*([x.to_local() if as_dtensor else x for x in side] for side in (actual, expected)))
    return True


@pytest.mark.parametrize("codegen", ["eager", "inductor"])
@pytest.mark.parametrize("as_dtensor", [False, True])
@pytest.mark.parametrize("role", ["input", "gradient"])
def test_async_collective_tensor_is_waited_before_it_is_read(ranks, role, as_dtensor, codegen):
    assert all(ranks(2).run(_arrive_in_flight, role, as_dtensor, codegen))
