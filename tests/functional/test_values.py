"""The functions on real ranks, against one process that computes every rank's part in float64."""

import functools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.functional.support import ALWAYS, GATHER, REDUCE, SCATTER, fused_calls, own_group, seeded
from tests.support.groups import MODES, logged_warnings
from tests.support.programs import TOLERANCE, assert_equal
from tests.support.ranks import device
from tpbackend.functional import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter

WIDTH = 16
EVERYTHING = ("x", "gate", "up", "down", "up_bias", "down_bias")


@dataclass(frozen=True)
class Mlp:
    """A gather with two weights, and a reduction."""

    rows: tuple = (2, 3)
    dim: int = 1
    hidden: tuple = (8, 8, 8)  # by rank, as are the names of the operands that are trained
    trained: tuple = (EVERYTHING,) * 3
    dtype: torch.dtype = torch.float32
    transposed: bool = True
    regather: bool = False
    reduces: bool = False
    kernels: str = "auto"

    def operands(self, rank):
        hidden = self.hidden[rank]
        shapes = [(*self.rows, WIDTH), (WIDTH, hidden), (WIDTH, hidden), (hidden, WIDTH), (hidden,), (WIDTH,)]
        tensors = {}
        for seed, (name, shape) in enumerate(zip(EVERYTHING, shapes, strict=True)):
            tensor = seeded(seed + 10 * rank * (name != "down_bias"), *shape, dtype=self.dtype) / 2
            is_weight = name in ("gate", "up", "down")
            tensor = tensor.T.contiguous().T if is_weight and self.transposed else tensor
            tensors[name] = tensor.requires_grad_(name in self.trained[rank])
        return tensors

    def function(self, group):
        dim, regather, reduces, options = self.dim, self.regather, self.reduces, {**ALWAYS, "kernels": self.kernels}

        def mlp(x, gate, up, down, up_bias, down_bias):
            a, b = all_gather_matmul(
                x, [gate, up], group, dim, bias=[None, up_bias], regather=regather, options=options
            )
            hidden = a.tanh() * b.mul_(2)
            if reduces:
                return matmul_all_reduce(hidden, down, group, bias=down_bias, options=options).mul_(2)
            return matmul_reduce_scatter(hidden, down, group, dim, bias=down_bias, options=options).mul_(2)

        return mlp

    def expected(self):
        """This rank's result, the gradient that it is given, and those of its trained operands."""
        rank, size = dist.get_rank(), dist.get_world_size()
        every = [{k: v.detach().double().requires_grad_() for k, v in self.operands(r).items()} for r in range(size)]
        whole = torch.cat([each["x"] for each in every], self.dim)
        hidden = [(whole @ each["gate"]).tanh() * (whole @ each["up"] + each["up_bias"]) * 2 for each in every]
        total = (sum(h @ each["down"] for h, each in zip(hidden, every, strict=True)) + every[rank]["down_bias"]) * 2
        total.backward(grad := seeded(99, *total.shape, dtype=self.dtype).double())
        result, grad = (x if self.reduces else x.tensor_split(size, self.dim)[rank] for x in (total.detach(), grad))
        grads = {name: every[rank][name].grad for name in EVERYTHING if name in self.trained[rank]}
        return result, grad.to(self.dtype), grads

    @property
    def calls(self):
        return [GATHER, *([REDUCE] if self.reduces else [SCATTER, GATHER]), *[GATHER] * self.regather, SCATTER]


def check(case, collectives, function=None, calls=None, tolerance=None):
    function, (result, grad, grads) = function or case.function(collectives.group), case.expected()

    def step():
        operands = case.operands(dist.get_rank())
        (ours := function(*operands.values())).backward(grad.to(ours.dtype))
        return ours, {name: each.grad for name, each in operands.items() if each.requires_grad}

    (ours, our_grads), fused = fused_calls(collectives, step, plain=case.dtype == torch.float64)
    assert fused == (case.calls if calls is None else calls)
    tolerance = tolerance or 2 * TOLERANCE[case.dtype]
    assert_equal([each.double() for each in (ours, *our_grads.values())], [result, *grads.values()], tolerance)
    return ours


def in_eager(cases, commits=False):
    with own_group(commits) as collectives, logged_warnings() as warnings:
        for case in cases:
            check(case, collectives)
    assert not warnings


SHAPES = [
    Mlp(),
    Mlp(rows=(4,), dim=0, transposed=False, dtype=torch.bfloat16),
    Mlp(dim=0, regather=True, dtype=torch.float16),
    Mlp(rows=(2, 1, 3), dim=-3, regather=True, transposed=False),
    Mlp(rows=(2, 2, 3), dim=2, reduces=True),
    Mlp(rows=(64, 16), dtype=torch.bfloat16),
]
UNLIKE = {"hidden": (5, 1, 0), "trained": (("x",), ("up_bias", "down_bias"), ("gate", "up", "down"))}
DIFFERING = [Mlp(**UNLIKE), Mlp(**UNLIKE, regather=True), Mlp(**UNLIKE, reduces=True)]


@MODES
def test_forward_and_backward_are_fused_and_right(ranks, where, commits):
    ranks(3, where).run(in_eager, SHAPES, commits)


@MODES
def test_ranks_may_differ_in_their_widths_and_in_what_they_train(ranks, where, commits):
    ranks(3, where).run(in_eager, DIFFERING, commits)


@pytest.mark.slow
def test_kernels_take_what_the_functions_give_them(ranks):
    kernels = {"kernels": "triton", "dtype": torch.float16}
    ranks(3).run(in_eager, [Mlp(**kernels), Mlp(**kernels, hidden=(5, 1, 0), regather=True)])


def _in_float64():
    with own_group() as collectives:
        check(Mlp(dtype=torch.float64), collectives, calls=[])


def test_float64_runs_the_plain_collectives_at_full_precision(ranks):
    ranks(3).run(_in_float64)


def _with_no_rows():
    with own_group() as collectives:
        check(Mlp(rows=(2, 0)), collectives, calls=[])
        check(Mlp(rows=(0, 2), reduces=True, regather=True), collectives, calls=[])


def test_no_rows_give_no_rows_and_gradients_of_zero(ranks):
    ranks(3).run(_with_no_rows)


def _with_an_unused_result():
    rank = dist.get_rank()
    with own_group() as collectives:

        def step():
            x, *weights = (seeded(seed, 4, 4).requires_grad_() for seed in range(3))
            all_gather_matmul(x, weights, collectives.name, options=ALWAYS)[rank % 2].sum().backward()
            return x.grad, [each.grad is None for each in weights]

        (grad, untouched), fused = fused_calls(collectives, step)
    assert (fused, untouched) == ([GATHER, SCATTER], [rank == 1, rank != 1])
    assert_equal(grad, (2 * seeded(1, 4, 4) + seeded(2, 4, 4)).sum(1).expand(4, 4))


def test_ranks_may_differentiate_different_results(ranks):
    ranks(3).run(_with_an_unused_result)


def _with_a_plain_peer():
    with own_group() as collectives, logged_warnings() as warnings:
        x, weight = seeded(dist.get_rank(), 2, 3, 4), seeded(9, 4, 4)
        for _ in range(2):
            if dist.get_rank():
                result = all_gather_matmul(x, weight, collectives.group, 1, options=ALWAYS)
            else:
                result = collectives.gather(x, 1) @ weight
            assert_equal(result, torch.cat([seeded(rank, 2, 3, 4) for rank in range(3)], 1) @ weight)
    return len(warnings)


def test_peer_may_run_the_plain_collective(ranks):
    assert ranks(3).run(_with_a_plain_peer) == [0, 1, 1]


def _under_autocast(backend):
    case, kind = Mlp(), device().type
    with own_group() as collectives:
        plain = case.function(collectives.group)
        function = torch.compile(plain, backend=backend, fullgraph=True) if backend else plain
        result = check(case, collectives, torch.autocast(kind, torch.bfloat16)(function), tolerance=3e-2)
        assert result.dtype == torch.bfloat16
        with torch.autocast(kind, torch.bfloat16):  # around the backward alone, which must keep float32
            check(case, collectives, torch.autocast(kind, enabled=False)(plain))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_autocast_casts_the_forward_and_adds_nothing_to_the_backward(ranks, backend):
    ranks(3).run(_under_autocast, backend)


def _saving_gathers(context, operator, *args, **kwargs):
    saves = operator.name() == "tpbackend::all_gather_matmul"
    return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE


def _checkpointed(backend):
    selective = functools.partial(create_selective_checkpoint_contexts, _saving_gathers)
    with own_group() as collectives:
        mlp = Mlp().function(collectives.group)

        def wrapped(**how):
            function = functools.partial(checkpoint, mlp, **how)
            return torch.compile(lambda *x: function(*x), backend=backend, fullgraph=True) if backend else function

        # A compiler drops the last call from the repeat, since no gradient needs its result.
        repeated = [GATHER, SCATTER][: 1 if backend else 2]
        check(Mlp(), collectives, wrapped(use_reentrant=False), [GATHER, SCATTER, *repeated, GATHER, SCATTER])
        if not backend:
            check(Mlp(**UNLIKE), collectives, wrapped(use_reentrant=False), [GATHER, SCATTER] * 3)
            check(Mlp(), collectives, wrapped(use_reentrant=True), [GATHER, SCATTER] * 3)

        def block(x, gate, up, down, up_bias, down_bias):  # selective checkpointing forbids changes in place
            a, b = all_gather_matmul(x, [gate, up], collectives.name, 1, bias=[None, up_bias], options=ALWAYS)
            return (
                matmul_reduce_scatter(a.tanh() * b * 2, down, collectives.name, 1, bias=down_bias, options=ALWAYS) * 2
            )

        mlp, calls = block, [GATHER, SCATTER, *repeated[1:], GATHER, SCATTER]
        check(Mlp(), collectives, wrapped(use_reentrant=False, context_fn=selective), calls)


@pytest.mark.versions
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_checkpointing_repeats_the_calls_that_it_does_not_save(ranks, backend):
    ranks(3).run(_checkpointed, backend)


def _saving_a_biased_sum(function):
    operators = torch.ops.tpbackend
    saved = [operators.matmul_reduce_scatter.default, operators.matmul_all_reduce.default]
    how = {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, saved)}
    leaves = [seeded(dist.get_rank(), *shape).requires_grad_() for shape in ((6, 4), (4, 5), (5,))]
    with own_group() as collectives:

        def block(x, weight, bias):
            return function(x, weight, collectives.group, bias=bias).sin().sum()

        losses = checkpoint(block, *leaves, **how), block(*leaves)
        assert_equal(*(torch.autograd.grad(loss, leaves) for loss in losses))


@pytest.mark.parametrize("function", [matmul_reduce_scatter, matmul_all_reduce])
def test_sum_that_a_checkpoint_saves_gets_its_bias_once(ranks, function):
    ranks(3).run(_saving_a_biased_sum, function)


def _compiled(backend, cases, dynamic=False):
    with own_group() as collectives:
        function = torch.compile(cases[0].function(collectives.group), backend=backend, fullgraph=True, dynamic=dynamic)
        for number, case in enumerate(cases):
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                check(case, collectives, function)


SLOW = pytest.mark.slow
VERSIONS = pytest.mark.versions
BACKENDS = [
    "eager",
    pytest.param("aot_eager", marks=VERSIONS),
    pytest.param("inductor", marks=SLOW),
    pytest.param("tpbackend", marks=SLOW),
]


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_graph_serves_all_lengths_under_any_backend(ranks, backend):
    ranks(2).run(_compiled, backend, [Mlp(rows=(2, 3)), Mlp(rows=(5, 7))], True)


@pytest.mark.versions
@pytest.mark.parametrize("case", DIFFERING, ids=["saving", "regathering", "all-reducing"])
def test_compiled_ranks_that_differ_make_each_call_once(ranks, case):
    ranks(3).run(_compiled, "aot_eager", [case])


@SLOW
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_keeps_the_calls_whose_results_a_rank_does_not_need(ranks, where):
    ranks(3, where).run(_compiled, "inductor", [Mlp(**UNLIKE, regather=True)])


def _in_float8(by_row, backend):
    rank, size = dist.get_rank(), dist.get_world_size()
    xs = [seeded(r, 2, 6, 32, dtype=torch.float8_e4m3fn) for r in range(size)]
    weights = [seeded(10 + r, 16, 32, dtype=torch.float8_e4m3fn).T for r in range(size)]
    rows = [seeded(20 + r, 2, 6, 1) if by_row else seeded(20) for r in range(size)]
    columns = [seeded(30 + r, *[16] * by_row) for r in range(size)]
    bias = seeded(40, 16, dtype=torch.bfloat16)
    lefts = [x.float() * scale for x, scale in zip(xs, rows, strict=True)]
    rights = [weight.float() * scale for weight, scale in zip(weights, columns, strict=True)]
    total = sum(map(torch.matmul, lefts, rights)) + bias
    expected = [torch.cat(lefts, 1) @ rights[rank] + bias, total.chunk(size, 1)[rank], total]
    with own_group() as collectives:

        def program(x, weight, x_scale, weight_scale):
            rest = {"bias": bias, "x_scale": x_scale, "weight_scale": weight_scale, "options": ALWAYS}
            scattered = matmul_reduce_scatter(x, weight, collectives.name, 1, **rest)
            gathered = all_gather_matmul(x, weight, collectives.name, 1, **rest)
            return gathered, scattered, matmul_all_reduce(x, weight, collectives.name, **rest)

        program = torch.compile(program, backend=backend, fullgraph=True, dynamic=True) if backend else program
        step = functools.partial(program, xs[rank], weights[rank], rows[rank], columns[rank])
        results, fused = fused_calls(collectives, step)
    assert fused == [SCATTER, GATHER, REDUCE]
    assert_equal(results, [each.bfloat16() for each in expected])


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("by_row", "backend"), [(False, None), (True, None), (True, "aot_eager")])
def test_float8_is_scaled_by_tensor_or_by_row_and_column(ranks, where, by_row, backend):
    ranks(3, where).run(_in_float8, by_row, backend)


def _captured():
    case = Mlp(rows=(4, 64), dtype=torch.bfloat16)
    (result, grad, grads), operands = case.expected(), case.operands(dist.get_rank())
    with own_group() as collectives, torch.cuda.stream(stream := torch.cuda.Stream()):
        mlp, graph, outputs = case.function(collectives.group), torch.cuda.CUDAGraph(), []
        torch.cuda.synchronize()

        def step():
            ours = mlp(*operands.values())
            return [ours.detach(), *torch.autograd.grad(ours, list(operands.values()), grad)]

        def capture():
            if not outputs:  # the first call warms up
                return outputs.extend(step())
            with torch.cuda.graph(graph, stream=stream):
                outputs[:] = step()

        assert fused_calls(collectives, capture)[1] == case.calls
        for _ in range(3):
            for each in outputs:
                each.zero_()
            graph.replay()
            assert_equal([each.double() for each in outputs], [result, *grads.values()], 3e-2)
        graph.reset()


@pytest.mark.gpu
def test_forward_and_backward_replay_in_a_cuda_graph(ranks):
    ranks(2, "cuda").run(_captured)
