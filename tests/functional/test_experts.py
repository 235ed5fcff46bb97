"""Expert layers against one process that has all the experts."""

from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn.functional import gelu, silu
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support.groups import plain_calls
from tests.support.ranks import Ranks, device
from tpbackend import functional
from tpbackend.ops import experts
from tpbackend.runtime.faults import PeerError

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Case(NamedTuple):
    tokens: tuple[int, ...] = (9, 9, 9)  # of each rank
    local: int = 2
    top_k: int = 2
    router: str = "even"
    k: int = 16
    n: int = 8
    dtype: torch.dtype = torch.float32
    seed: int = 0


def drawn(case):
    """Every rank's tokens, choices, router's weights and the gradient of its result, then all the experts."""
    generator, count = torch.Generator().manual_seed(case.seed), case.local * len(case.tokens)

    def randn(*shape, factor=1.0):
        return (torch.randn(shape, generator=generator) * factor).to(device(), case.dtype)

    def choices(tokens):
        scores = torch.rand(tokens, count, generator=generator)
        if case.router == "skewed":
            scores /= torch.arange(1, count + 1) ** 2
        top = scores.topk(min(case.top_k, count)).indices.repeat(1, case.top_k)[:, : case.top_k]
        return (top * 0 + count - 1 if case.router == "one expert" else top).to(device())

    own = [(randn(t, case.k), choices(t), randn(t, case.top_k), randn(t, case.k)) for t in case.tokens]
    return (
        own,
        randn(count, 2 * case.n, case.k, factor=case.k**-0.5).mT,
        randn(count, case.n, case.k, factor=case.n**-0.5),
    )


def gated(hidden):
    gate, up = hidden.chunk(2, -1)
    return silu(gate) * up


def unsharded(x, choices, weights, gate_up, down, activation):
    y = torch.zeros_like(x)
    for expert in range(len(down)):
        tokens, nth = torch.where(choices == expert)
        y = y.index_add(0, tokens, activation(x[tokens] @ gate_up[expert]) @ down[expert] * weights[tokens, nth, None])
    return y


def whole_layer(x, choices, weights, gate_up, down, **how):
    return functional.swiglu_experts(x, choices, weights, gate_up, down, dist.group.WORLD, **how)


def two_weights(x, choices, weights, gate_up, down, **how):
    return whole_layer(x, choices, weights, gate_up.chunk(2, -1), down, **how)


def two_operators(x, choices, weights, gate_up, down, activation=gated, **how):
    hidden, routing = functional.dispatch_matmul(x, choices, weights, gate_up, dist.group.WORLD, **how)
    return functional.matmul_combine(activation(hidden), down, routing)


def assert_close(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= TOLERANCE[dtype] * expected.norm()


def check(case, layer=whole_layer, kernels="auto", **how):
    """Forward and backward. Returns the results."""
    (own, *stacks), rank = drawn(case), dist.get_rank()
    x, choices, weights, grad = (torch.cat(each) for each in zip(*own, strict=True))
    leaves = [each.double().requires_grad_() for each in (x, weights, *stacks)]
    y = unsharded(leaves[0], choices, *leaves[1:], gated)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, grad.double(), materialize_grads=True)]
    expected = [each.split(case.tokens if at < 3 else case.local)[rank] for at, each in enumerate(expected)]

    x, choices, weights, grad = own[rank]
    leaves = [each.detach().requires_grad_() for each in (x, weights, *(s.split(case.local)[rank] for s in stacks))]
    if len(set(case.tokens)) > 1:
        how["max_tokens"] = max(case.tokens)
    options = {"kernels": kernels, "timeout_s": 100}
    y = layer(leaves[0], choices, *leaves[1:], options=options, **how)
    actual = [y.detach(), *torch.autograd.grad(y, leaves, grad)]
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, case.dtype)
    if layer is not two_operators:  # where the matmul's epilogue may do the activation
        with torch.no_grad():
            assert_close(layer(x, choices, *leaves[1:], options=options, **how), expected[0], case.dtype)
    return actual


def _fused(cases, layer, kernels, **how):
    """Returns how many plain collectives the calls make, once the ranks have agreed."""
    check(Case(cases[0].tokens, dtype=cases[0].dtype), layer, kernels, **how)
    return plain_calls(lambda: [check(case, layer, kernels, **how) for case in cases])


EXTREMES = [
    Case((20, 20, 20), router="one expert"),
    Case((0, 7, 1), 3, 3, "skewed"),
    Case((0, 0, 0)),
    Case((1, 1, 1), 1, 1),
]


@pytest.mark.parametrize("layer", [whole_layer, two_weights, two_operators])
def test_no_token_is_dropped_whatever_the_routing(ranks, layer):
    assert ranks(3).run(_fused, [Case(), *EXTREMES], layer, "aten") == [0] * 3


@pytest.mark.versions
def test_kernels_give_the_layer_and_its_gradients(ranks):
    cases = [Case((30, 11), 2, 3, "skewed", 72, 24, torch.bfloat16)]
    assert ranks(2).run(_fused, cases, whole_layer, "triton") == [0] * 2


@pytest.mark.slow
@pytest.mark.parametrize("layer", [two_weights, two_operators])
def test_kernels_drop_no_token_whatever_the_routing(ranks, layer):
    assert ranks(3).run(_fused, EXTREMES, layer, "triton") == [0] * 3


ROUTINGS = st.builds(
    Case,
    tokens=st.tuples(*[st.integers(0, 24)] * 3),
    local=st.integers(1, 5),
    top_k=st.integers(1, 5),
    router=st.sampled_from(["even", "skewed", "one expert"]),
    k=st.sampled_from([8, 40]),
    n=st.sampled_from([3, 8]),
    dtype=st.just(torch.float32),
    seed=st.integers(0, 1000),
)


@pytest.mark.parametrize(("kernels", "examples"), [("aten", 25), pytest.param("triton", 4, marks=pytest.mark.slow)])
def test_random_routings(ranks, kernels, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(ROUTINGS, st.sampled_from([whole_layer, two_operators]), st.sampled_from([None, "exact"]))
    def holds(case, layer, capacity):
        ranks(3).run(_with_capacity, case, layer, kernels, capacity)

    holds()


def _with_capacity(case, layer, kernels, capacity):
    check(case, layer, kernels, capacity=capacity)


def _plainly(largest_group):
    with (
        mock.patch.object(experts, "LARGEST_GATHER", largest_group),
        mock.patch.object(experts._Routed, "stays_plain", return_value=True),
    ):
        return plain_calls(lambda: [check(case) for case in (Case(k=5), *EXTREMES)])


@pytest.mark.parametrize("largest_group", [8, 1], ids=["by gathers", "by all-to-all"])
def test_plain_collectives_give_the_same_layer(ranks, largest_group):
    assert min(ranks(3).run(_plainly, largest_group)) >= 4 * 5


def _repeats(case, kernels):
    first, *later = [check(case, whole_layer, kernels) for _ in range(3)]
    return all(torch.equal(*pair) for each in later for pair in zip(first, each, strict=True))


def test_same_inputs_give_the_same_bits_from_the_first_call(ranks):
    assert ranks(3).run(_repeats, Case(dtype=torch.bfloat16), "auto") == [True] * 3


def _with_a_parameter_in_between():
    (own, gate_up, down), rank = drawn(Case()), dist.get_rank()
    gain = torch.ones(16, requires_grad=True)

    def activation(hidden):
        return gelu(hidden * gain + gain)[:, :8]

    x, choices, weights, _ = (torch.cat(each) for each in zip(*own, strict=True))
    (expected,) = torch.autograd.grad(unsharded(x, choices, weights, gate_up, down, activation).sum(), gain)
    with mock.patch.object(torch.Tensor, "new_empty", lambda like, *size, **how: _poisoned(like, *size, **how)):
        y = two_operators(*own[rank][:3], gate_up.split(2)[rank], down.split(2)[rank], activation)
        (actual,) = torch.autograd.grad(y.sum(), gain)
    dist.all_reduce(actual)
    assert_close(actual, expected.double(), torch.float32)


def _poisoned(like, *size, dtype=None):
    size = size[0] if len(size) == 1 and not isinstance(size[0], int) else size
    return like.new_full(size, torch.nan if (dtype or like.dtype).is_floating_point else 100, dtype=dtype)


def test_rows_that_are_not_in_use_add_nothing_to_a_gradient(ranks):
    ranks(3).run(_with_a_parameter_in_between)


def _looking_for_nans():
    with mock.patch.object(torch.Tensor, "new_empty", _poisoned), torch.autograd.set_detect_anomaly(True):
        check(Case(), max_tokens=12)


def test_anomaly_detection_finds_nothing_in_rows_that_are_not_in_use(ranks):
    ranks(3).run(_looking_for_nans)


def _changing_the_routers_weights(x, choices, weights, gate_up, down, **how):
    hidden, routing = functional.dispatch_matmul(x, choices, sent := weights * 1, gate_up, dist.group.WORLD, **how)
    sent *= 2.5
    return functional.matmul_combine(gated(hidden), down, routing)


def test_change_of_the_routers_weights_after_the_dispatch_has_no_effect(ranks):
    assert ranks(3).run(_fused, [Case()], _changing_the_routers_weights, "auto") == [0] * 3


def _training_one_operand_each():
    expected, (own, *stacks), rank = check(Case())[1:], drawn(Case()), dist.get_rank()
    x, choices, weights, grad = own[rank]
    operands = [x, weights, *(each.split(2)[rank] for each in stacks)]
    trained = operands[rank + 1].requires_grad_()
    y = whole_layer(x, choices, *operands[1:], options={"timeout_s": 20})
    assert_close(torch.autograd.grad(y, trained, grad)[0], expected[rank + 1].double(), torch.float32)


def test_ranks_may_differ_in_what_they_train(ranks):
    ranks(3).run(_training_one_operand_each)


def _compiled(backend, layer):
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    return _fused([Case((9, 9)), Case((5, 5), router="skewed"), Case((7, 7))], compiled, "auto")


@pytest.mark.parametrize(
    ("backend", "layer"),
    [
        pytest.param("aot_eager", two_operators, marks=pytest.mark.versions),
        pytest.param("tpbackend", whole_layer, marks=pytest.mark.slow),
        pytest.param("inductor", two_operators, marks=pytest.mark.slow),
    ],
)
def test_layer_compiles_to_one_graph_with_changing_token_counts(ranks, backend, layer):
    assert ranks(2).run(_compiled, backend, layer) == [0, 0]


def _checkpointed(names):
    saved = [getattr(torch.ops.tpbackend, name).default for name in names]
    policy = {"context_fn": partial(create_selective_checkpoint_contexts, saved)} if saved else {}
    return _fused([Case()], partial(checkpoint, two_operators, use_reentrant=False, **policy), "auto")


@pytest.mark.parametrize("saved", [(), ("route", "dispatch_matmul", "matmul_combine")], ids=["whole", "selectively"])
def test_layer_can_be_checkpointed(ranks, saved):
    assert ranks(3).run(_checkpointed, saved) == [0] * 3


def _refusals():
    (own, gate_up, down), rank = drawn(Case()), dist.get_rank()
    (x, choices, weights, _), stacks = own[rank], (gate_up[:2], down[:2])
    with pytest.raises(RuntimeError, match="more rows than the capacity of 20"):
        whole_layer(x, choices * 0, weights, *stacks, capacity=20)
    for wrong in (-1, 6):
        with pytest.raises(RuntimeError, match="not the number of an expert"):
            whole_layer(x, choices.masked_fill(choices == 1, wrong) if rank == 1 else choices, weights, *stacks)
    check(Case(), capacity=30)  # the group goes on
    few = slice(9 - rank)
    with pytest.raises(PeerError) as caught:
        functional.swiglu_experts(x[few], choices[few], weights[few], *stacks, dist.new_group())
    assert "max_tokens" in caught.value.__notes__[0]


def test_all_ranks_refuse_a_routing_that_does_not_fit(ranks):
    ranks(3).run(_refusals, timeout=100)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"choices": torch.zeros(9, 2)}, TypeError, "choices must be torch.int64"),
        ({"choices": torch.zeros(8, 2).long()}, ValueError, r"choices is \[8, 2\]"),
        ({"weights": torch.zeros(9, 3)}, ValueError, r"router_weights is \[9, 3\]"),
        ({"gate_up": torch.zeros(16, 16)}, ValueError, r"gate_up is \[16, 16\], and must be \[experts, 16, n\]"),
        ({"gate_up": torch.zeros(2, 16, 15)}, ValueError, "even number of columns"),
        ({"down": torch.zeros(2, 16, 8)}, ValueError, r"down is .* pass down.mT"),
        ({"down": torch.zeros(3, 8, 16)}, ValueError, "down has 3 experts"),
        ({"max_tokens": 8}, ValueError, "max_tokens is 8, and must be at least 9"),
        ({"max_tokens": 1 << 28}, ValueError, "too many to route"),
        ({"capacity": 1.5}, TypeError, "capacity must be an integer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_argument_is_named(fake_group, change, error, text):
    (own, *_), gate_up, down = drawn(Case())
    arguments = dict(zip(("x", "choices", "weights"), own, strict=False), gate_up=gate_up[:2], down=down[:2])
    with pytest.raises(error, match=text):
        whole_layer(**arguments | change)


LARGE = [
    Case((700, 700, 700), 16, 8, "even", 1024, 384, torch.bfloat16),
    Case((1000, 0, 333), 5, 6, "skewed", 2056, 520, torch.bfloat16),
    Case((300, 300, 300), 4, 2, "one expert", 512, 256, torch.bfloat16),
    Case((1, 1, 1), 32, 8, "even", 4096, 128, torch.bfloat16),
]


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [whole_layer, two_weights, two_operators])
def test_gpus_run_large_and_ragged_layers(ranks, layer):
    assert ranks(3, "cuda").run(_fused, LARGE * 2, layer, "auto") == [0] * 3


@pytest.mark.gpu
def test_gpus_run_other_dtypes_and_repeat_their_bits(ranks):
    assert ranks(3, "cuda").run(_fused, [Case(), *EXTREMES, Case(dtype=torch.float16)], whole_layer, "auto") == [0] * 3
    assert ranks(3, "cuda").run(_repeats, LARGE[0], "auto") == [True] * 3


def _replayed(kernels):
    """A capture fails on any host synchronisation."""
    case, rank, graph = LARGE[0], dist.get_rank(), torch.cuda.CUDAGraph()
    own, *stacks = drawn(case)
    compiled = torch.compile(whole_layer, backend="tpbackend", fullgraph=True, dynamic=False)

    def step(layer):
        x, choices, weights, grad = own[rank]
        leaves = [each.detach().requires_grad_() for each in (x, weights, *(s.split(case.local)[rank] for s in stacks))]
        y = layer(leaves[0], choices, *leaves[1:], options={"kernels": kernels})
        return y.detach(), *torch.autograd.grad(y, leaves, grad)

    step(compiled)
    with torch.cuda.graph(graph):
        results = step(compiled)
    for router in ("skewed", "one expert", "even"):
        for static, new in zip(own[rank], drawn(case._replace(router=router))[0][rank], strict=True):
            static.copy_(new)
        graph.replay()
        for actual, expected in zip(results, step(whole_layer), strict=True):
            assert torch.equal(actual, expected)
    del graph


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "aten"])
def test_compiled_layer_replays_in_a_cuda_graph_with_new_routings(kernels):
    with Ranks(3, "cuda") as pool:
        pool.run(_replayed, kernels)
