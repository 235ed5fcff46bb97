"""After the ranks have agreed, one of them compiles anew, leaves compiled code, or pauses."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support.groups import MODES, new_group, plain_calls
from tests.support.operators import overriding
from tests.support.programs import assert_equal, compile_program, randn
from tests.support.ranks import Ranks, device
from tpbackend.cost.rates import Path
from tpbackend.runtime.faults import PeerError


def _shuffled(x):
    return x.unflatten(-1, (2, -1)).mT.flatten(-2)


def gather(group, x, w, changed):
    whole = group.gather(x, 1)
    return whole * 2 if changed else whole @ w


def rearranged_gather(group, x, w, changed):
    whole = _shuffled(group.gather(x, 1))
    return whole * 2 if changed else whole @ w


def scatter(group, x, w, changed):
    product = _shuffled(x @ w)
    return group.scatter(product.relu() if changed else product, 1)


def all_reduce(group, x, w, changed):
    product = x @ w
    total = group.reduce(_shuffled(product * 0.5))
    return (total, product) if changed else total


def gathered_product(group, x, w, changed):
    product = _shuffled(x @ w)
    return group.gather(product.relu() if changed else product, 2)


def other_layout(group, x, w, changed):
    return group.reduce(_shuffled(x @ w) if changed else x @ w)


def print_before_the_collective(group, x, w, changed):
    product = x @ w
    if changed:
        print(end="")
    return group.reduce(product)


def logged_term(group, x, w, changed):
    first = group.reduce(x @ w)
    total = first + group.reduce(x.sin() @ w)
    return (total, first) if changed else total


def cast_gather(group, x, w, changed):
    whole = group.gather(x, 1)
    return whole * 2 if changed else whole.bfloat16() @ w.round().bfloat16()


def gathered_weight(group, x, w, changed):
    whole = group.gather(x, 1)
    early = whole.sum() if changed else 0
    return whole @ (group.gather(w[:4]) + early)


FOLLOWED = [gather, rearranged_gather, scatter, all_reduce, gathered_product, other_layout]
REWRITTEN = [logged_term, cast_gather, gathered_weight]


def _change_later(programs, commits, late_rank, compile_arguments, path=None):
    """Rank 1 alone changes at the third step and back at the fifth. Returns the plain calls of the last steps."""
    group, rank, calls = new_group(commits), dist.get_rank(), []
    with overriding(**{"path": path} if path else {}):
        for program in programs:
            x, w, compiled = randn(2, 4, 8), randn(8, 8), torch.compile(program, dynamic=False, **compile_arguments)
            flags = [False, False, rank == 1, rank == 1, False]
            expected = {step: program(group, x, w, flags[step]) for step in (0, 2)}
            for step, changed in enumerate(flags):
                if step == 3:  # whose graphs are all compiled
                    dist.barrier()
                    time.sleep(0.1 * (rank == late_rank))
                assert_equal(compiled(group, x, w, changed), expected[2 * (step in (2, 3))])
            calls.append(plain_calls(lambda: compiled(group, x, w, False)))  # noqa: B023
    return calls


def _ours(**options):
    return {"backend": "tpbackend", "options": {"codegen": "eager", "verify": True, "timeout_s": 100, **options}}


@MODES
@pytest.mark.parametrize("late_rank", [0, 1])
def test_rank_that_compiles_anew_alone_gets_eagers_result_and_fuses_again_afterwards(ranks, where, commits, late_rank):
    programs = [*FOLLOWED, print_before_the_collective, *REWRITTEN] if late_rank else [gather, logged_term]
    arguments = _ours(fuse="always")
    expected = [int(program is gathered_weight) for program in programs]
    assert ranks(2, where).run(_change_later, programs, commits, late_rank, arguments) == [expected] * 2


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("path", [Path.OVERLAPPED, Path.PACKETS])
def test_plain_collective_joins_each_kind_of_kernel(ranks, where, path):
    programs = [rearranged_gather, scatter, all_reduce, gathered_product]
    assert ranks(2, where).run(_change_later, programs, True, 1, _ours(kernels="triton"), path) == [[0] * 4] * 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "tpbackend"])
def test_what_inductor_runs_after_a_lone_recompile_also_runs_with_default_options(ranks, backend):
    programs = [gather, all_reduce, print_before_the_collective, logged_term]
    calls = ranks(2).run(_change_later, programs, backend == "tpbackend", 1, {"backend": backend})
    assert calls == [[0] * 4 if backend == "tpbackend" else [1, 1, 1, 2]] * 2


def _compile_the_same_anew(commits):
    group, x, w = new_group(commits), randn(6, 8), randn(8, 8)
    first, second = (compile_program(f) for f in (lambda: group.gather(x) @ w, lambda: (group.gather(x) @ w) * 1))
    compiled = second if dist.get_rank() else first
    results = [first(), compiled(), compiled()]
    assert_equal(results[0], group.gather(x) @ w)
    assert all(torch.equal(results[0], each) for each in results)
    return plain_calls(compiled)


@MODES
def test_new_graph_on_one_rank_fuses_with_an_old_one_on_another(ranks, where, commits):
    assert ranks(2, where).run(_compile_the_same_anew, commits) == [0, 0]


def _hit_the_recompile_limit(commits, functional, compile_arguments):
    """Rank 1 alone meets a second shape."""
    group = new_group(commits)

    def program(x, w, other):
        if functional:
            return group.reduce(x @ w), other + 1
        dist.all_reduce(product := x @ w, group=group.group)
        return product, other + 1

    compiled, x, w = torch.compile(program, dynamic=False, **compile_arguments), randn(6, 8), randn(8, 8)
    expected = program(x, w, x)[0]
    with torch._dynamo.config.patch(recompile_limit=1):
        for step in range(5):
            leaves = step >= 2 and dist.get_rank() == 1
            time.sleep(0.1 * leaves)
            assert_equal(compiled(x, w, w if leaves else x)[0], expected)


@MODES
def test_rank_that_leaves_compiled_code_gets_eagers_result_from_functional_collectives(ranks, where, commits):
    ranks(2, where).run(_hit_the_recompile_limit, commits, True, _ours(fuse="always"), timeout=100)


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(_ours(), id="eager"),
        pytest.param({"backend": "inductor"}, id="inductor", marks=pytest.mark.slow),
        pytest.param({"backend": "tpbackend"}, id="default options", marks=pytest.mark.slow),
    ],
)
def test_cpu_rank_that_leaves_compiled_code_gets_eagers_result_from_any_collective(ranks, arguments):
    ranks(2).run(_hit_the_recompile_limit, False, False, arguments, timeout=100)


def _leave_for_a_collective_that_cannot_join(kernels):
    group, x, w = new_group(commits=True), randn(6, 8), randn(8, 8)
    compiled = compile_program(lambda: group.reduce(x @ w), kernels=kernels, timeout_s=1000)
    compiled().cpu()
    group.reduce(x).cpu()  # which sets NCCL up
    if dist.get_rank():
        time.sleep(0.3)
        dist.all_reduce(x @ w, group=group.group, async_op=True)
        return time.sleep(3)
    with pytest.raises(RuntimeError) as caught:
        compiled().cpu()
    time.sleep(0.5)  # for the watchdog
    return str(caught.value)


@pytest.mark.parametrize(
    ("where", "kernels"), [("cpu", "aten"), ("cpu", "triton"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]
)
def test_rank_that_cannot_join_a_launched_call_is_named_within_seconds(capfd, where, kernels):
    with Ranks(2, where) as pool:
        message, _ = pool.run(_leave_for_a_collective_that_cannot_join, kernels, timeout=100)
    message = capfd.readouterr().err if where == "cuda" else message
    assert "rank 1 failed: rank 1 of group '1' ran a plain collective where its peers had already launched" in message
    assert "probably left compiled code" in message


def _send_to_one_peer():
    group, x, w = new_group(), randn(6, 8), randn(8, 8)
    compiled, expected = compile_program(lambda: group.reduce(x @ w)), group.reduce(x @ w)
    for _ in range(3):
        if dist.get_rank() < 2:
            (dist.recv if dist.get_rank() else dist.send)(x.clone(), 1 - dist.get_rank(), group.group)
        results = compiled(), compiled()
        assert_equal(results[0], expected)
        assert torch.equal(*results)
    return plain_calls(compiled)


def test_sends_that_gloo_counts_on_some_ranks_only_do_not_stop_the_fusion(ranks):
    assert ranks(3).run(_send_to_one_peer, timeout=100) == [0] * 3


def _pause(group_timeout_s, pause_s, options):
    group, x, w = new_group(), randn(6, 8), randn(8, 8)
    compiled = torch.compile(lambda: group.reduce(x @ w), backend="tpbackend", options={"codegen": "eager", **options})
    expected = compiled()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=group_timeout_s), group.group)
    time.sleep(pause_s * dist.get_rank())
    try:
        return torch.equal(compiled(), expected)
    except PeerError as error:
        return str(error)


def test_wait_for_a_peer_lasts_as_long_as_the_groups_own_unless_timeout_s_says_otherwise(ranks):
    assert ranks(2).run(_pause, 100, 1, {}) == [True, True]
    assert "rank 1 did not make the call within 0.2 s" in ranks(2).run(_pause, 0.2, 2, {})[0]
    assert "rank 1 did not make the call within 0.3 s" in ranks(2).run(_pause, 100, 2, {"timeout_s": 0.3})[0]


def _change_after_a_capture(program):
    """Rank 0 replays. A CPU has no graphs, so its ranks only lose their positions."""
    group, rank, x, w = new_group(commits=True), dist.get_rank(), randn(2, 4, 8), randn(8, 8)
    compiled = compile_program(program, kernels="triton")
    expected = [program(group, x, w, changed and rank == 1) for changed in (False, True)]
    step = lambda changed: compiled(group, x, w, changed)  # noqa: E731
    step(False)
    if device().type == "cpu":
        group.state.peers.page.captured = True
    elif rank == 0:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step(False)
        step = lambda _: (graph.replay(), captured)[1]  # noqa: E731
    dist.barrier()
    for changed in (False, True, True, False):
        assert_equal(step(changed and rank == 1), expected[changed])


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("program", [gather, all_reduce])
def test_rank_that_compiles_anew_joins_peers_that_replay(ranks, where, program):
    ranks(2, where).run(_change_after_a_capture, program, timeout=100)
