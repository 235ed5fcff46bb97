"""PyTorch's async-TP operators run on ours: after `replace_async_tp()`, and in compiled graphs."""

import contextlib
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import tpbackend
from tests.support.fused_calls import fused_calls
from tests.support.groups import plain_calls
from tests.support.pages import blocks
from tests.support.programs import assert_equal, compile_program, gather, observed, randn, world
from tests.support.ranks import Ranks, device

theirs = torch.ops.symm_mem
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
HAS_SCALING_TYPES = "scaling_type_a" in str(theirs.fused_scaled_matmul_reduce_scatter.default._schema)
K, N = 32, 48


def _gather_and_consume(shards, consume, wholes, *_):
    for shard, whole in zip(shards, wholes, strict=True):
        whole.view(torch.uint8).copy_(gather(shard.new_empty(shard.shape).copy_(shard).view(torch.uint8)))
    for rank in range(ranks := dist.get_world_size()):
        consume([whole.chunk(ranks)[rank] for whole in wholes], rank)


def _gather_one_and_consume(shard, consume, whole, *_):
    _gather_and_consume([shard], lambda parts, rank: consume(*parts, rank), [whole])


def _produce_and_exchange(produce, output, group, out_chunk_dim=0):
    parts = output.chunk(dist.get_world_size(), out_chunk_dim)
    mine = output.new_empty(len(parts), *parts[0].shape)
    for rank, chunk in enumerate(mine):
        produce(rank, chunk)
    for part, sent in zip(parts, gather(mine[None]), strict=True):
        part.copy_(sent[dist.get_rank()])


@contextlib.contextmanager
def pytorchs_gpu_kernels():
    """On any device, with plain collectives in place of symmetric memory, and all else as PyTorch has it."""
    transports = {
        "_pipelined_multi_all_gather_and_consume": _gather_and_consume,
        "_pipelined_all_gather_and_consume_last_dim": _gather_one_and_consume,
        "_pipelined_produce_and_all2all": _produce_and_exchange,
        "_should_use_multimem_all_gather_matmul": lambda *_: False,
    }
    with mock.patch.multiple(symm_mem, **transports), mock.patch("torch.Event"), mock.patch("torch.cuda.Event"):
        yield lambda name, *args, **kwargs: getattr(symm_mem, f"_{name}")(*args, **kwargs)


def through_dispatcher(name, *args, **kwargs):
    return getattr(theirs, name)(*args, **kwargs)


def _scaling(left, right, by_row):
    return (left, int(by_row), 0, right, int(by_row), 0) if HAS_SCALING_TYPES else (left, right)


def _scale(*shape):
    return randn(*shape).abs() + 0.5


def _weight(columns):
    return randn(columns, K, dtype=FP8).T


# Each case is a function of `call` and of its tensors, and those tensors.
def gather_case(shape, dim, dtype=torch.float32, widths=(N, 16), **kwargs):
    depth = shape[-1] * (dist.get_world_size() if dim == len(shape) - 1 else 1)

    def program(call, x, *weights):
        return call("fused_all_gather_matmul", x, [w.T for w in weights], dim, world(), **kwargs)

    return program, [randn(*shape, dtype=dtype), *(randn(n, depth, dtype=dtype) for n in widths)]


def scatter_case(shape, dim, reduction="sum", dtype=torch.float32, restrided=False):
    def program(call, x, w):
        return call("fused_matmul_reduce_scatter", x, w, reduction, dim, world())

    x = randn(*shape, dtype=dtype)
    x = symm_mem.restride_A_for_fused_matmul_reduce_scatter(x, dim) if restrided else x
    return program, [x, randn(shape[-1], N, dtype=dtype)]


def scaled_gather_case(shape, dim, scales, dtypes=(BF16, BF16)):
    rows, by_row = [*shape[:-1], 1], scales != "tensor"
    rows[dim] *= dist.get_world_size() if scales == "replicated" else 1

    def program(call, x, w, v, scale, w_scale, v_scale, bias):
        rest = [[bias, None], *[[None, None]] * (not HAS_SCALING_TYPES), list(dtypes), [False, False]]
        scaling = _scaling(scale, [w_scale, v_scale], by_row)
        return call("fused_all_gather_scaled_matmul", x, [w, v], *scaling, dim, world(), *rest)

    scales = [_scale(*rows), _scale(1, N), _scale(1, 16)] if by_row else [_scale() for _ in range(3)]
    return program, [randn(*shape, dtype=FP8), _weight(N), _weight(16), *scales, randn(N, dtype=BF16)]


def scaled_scatter_case(shape, dims, rows, by_row, reduction="sum"):
    def program(call, x, w, scale, w_scale, bias):
        how = (reduction, *dims, world(), [*(rows or x.shape[:-1]), N])
        scaling = _scaling(scale, w_scale, by_row)
        return call("fused_scaled_matmul_reduce_scatter", x, w, *scaling, *how, bias=bias, out_dtype=BF16)

    scales = [_scale(*shape[:-1], 1), _scale(1, N)] if by_row else [_scale(), _scale()]
    return program, [randn(*shape, dtype=FP8), _weight(N), *scales, randn(N, dtype=BF16)]


def plain_cases():
    return [
        gather_case((4, K), 0, BF16),
        gather_case((2, 4, K), 1, return_A=False),
        gather_case((2, 4, 5, K), 2, torch.float16, widths=(N,)),
        gather_case((2, 4, K), 2),
        gather_case((2, 4, K), 0, widths=(16,) * 5),
        scatter_case((6, K), 0, dtype=BF16),
        scatter_case((2, 6, K), 1, "avg"),
        scatter_case((2, 6, 5, K), 1, restrided=True),
        scatter_case((2, 5, K), 2),
    ]


def scaled_cases():
    cases = [scaled_gather_case((2, 4, K), 1, "tensor"), scaled_scatter_case((6, K), (0, 0), (), False)]
    cases.append(scaled_scatter_case((6, K), (1, 0), (1, 6), False, "avg"))
    if device().type == "cuda" or torch.__version__ >= "2.12":  # before that, CPUs have no scales by row
        cases += [scaled_gather_case((2, 4, K), 1, scales) for scales in ("sharded", "replicated")]
        cases += [scaled_gather_case((4, K), 0, "sharded"), scaled_scatter_case((2, 6, K), (1, 1), (), True)]
    return cases


def assert_same(actual, expected):
    assert [each is None for each in tree_leaves(actual)] == [each is None for each in tree_leaves(expected)]
    actual, expected = ([each for each in tree_leaves(tree) if each is not None] for tree in (actual, expected))
    for ours, other in zip(actual, expected, strict=True):
        assert_equal(ours, other, 1e-9 if ours.itemsize == 1 else None)
        sizes = zip(ours.shape, ours.stride(), other.stride(), strict=True)
        assert all(size == 1 or first == second for size, first, second in sizes), (ours.stride(), other.stride())


def reference(program, tensors):
    with pytorchs_gpu_kernels() as call:
        return program(call, *tensors)


def _replaced(cases, kernels):
    for program, tensors in cases():
        expected = reference(program, tensors)
        with tpbackend.replace_async_tp({"fuse": "always", "kernels": kernels}), fused_calls() as calls:
            assert_same(program(through_dispatcher, *tensors), expected)
        assert len(calls) == 1


WHERE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.versions
@pytest.mark.parametrize("cases", [plain_cases, scaled_cases])
@pytest.mark.parametrize("where", WHERE)
def test_results_and_strides_are_those_of_pytorchs_gpu_kernels(ranks, cases, where):
    ranks(3, where).run(_replaced, cases, "auto")


@pytest.mark.slow
@pytest.mark.parametrize("cases", [plain_cases, scaled_cases])
def test_on_the_triton_kernels(ranks, cases):
    ranks(2).run(_replaced, cases, "triton")


def _compiled(cases, every, options):
    for program, tensors in cases()[::every]:
        torch.compiler.reset()
        compiled = compile_program(lambda *each, f=program: f(through_dispatcher, *each), fuse="always", **options)
        with observed() as seen, fused_calls() as calls:
            assert_same(compiled(*tensors), reference(program, tensors))
        assert (set(seen.outcomes), len(calls), seen.matmuls) == ({"fused"}, 1, [])
        assert not [name for name in seen.operators if name.startswith("fused_")]


@pytest.mark.versions
@pytest.mark.parametrize("cases", [plain_cases, scaled_cases])
@pytest.mark.parametrize("where", WHERE)
def test_the_pass_fuses_them_with_no_call(ranks, cases, where):
    ranks(2, where).run(_compiled, cases, 1, {"codegen": "inductor" if where == "cuda" else "eager", "strict": True})


@pytest.mark.slow
@pytest.mark.parametrize("cases", [plain_cases, scaled_cases])
@pytest.mark.parametrize("options", [{"codegen": "inductor"}, {"dynamic": True}], ids=str)
def test_the_pass_under_inductor_and_with_symbolic_sizes(ranks, cases, options):
    ranks(2).run(_compiled, cases, 1, options)


def mlp(call, x, w, v):
    _, (hidden,) = call("fused_all_gather_matmul", x, [w], 1, world())
    _, (hidden,) = call("fused_all_gather_matmul", hidden, [v.repeat(dist.get_world_size(), 1)], 2, world())
    return call("fused_matmul_reduce_scatter", hidden.relu(), w, "sum", 1, world())


def _one_rank_in_eager():
    def program(*tensors):
        return mlp(through_dispatcher, *tensors)

    run = program if dist.get_rank() else compile_program(program, dynamic=True, fuse="always")
    with tpbackend.replace_async_tp({"fuse": "always", "timeout_s": 59}):
        for length in (4, 4, 6):
            tensors = [randn(2, length, K), randn(K, K), randn(K, K)]
            assert_same(run(*tensors), reference(mlp, tensors))


def test_a_rank_in_eager_pairs_with_a_compiled_one(ranks):
    ranks(2).run(_one_rank_in_eager)


def _scales_with_one_rank_in_eager():
    program, tensors = scaled_gather_case((2, 4, K), 1, "sharded")
    expected, eager = reference(program, tensors), lambda *given: program(through_dispatcher, *given)
    run = eager if dist.get_rank() else compile_program(eager, fuse="always")
    with tpbackend.replace_async_tp({"fuse": "always", "timeout_s": 58}):
        assert_same(run(*tensors), expected)
        return plain_calls(lambda: assert_same(run(*tensors), expected))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this torch has no float8 matmul with row scales on CPU")
def test_their_rows_carry_the_scales_alike(ranks):
    assert ranks(2).run(_scales_with_one_rank_in_eager) == [0, 0]


def _in_other_settings():
    tensors = [randn(2, 4, K), randn(K, K), randn(K, K)]
    expected = reference(mlp, tensors)
    with tpbackend.replace_async_tp({"fuse": "always"}), fused_calls() as calls:
        for setting in (torch.autocast("cpu"), torch.inference_mode()):
            with setting:
                assert_same(mlp(through_dispatcher, *tensors), expected)
        compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True)
        assert_same(compiled(through_dispatcher, *tensors), expected)
        for program, empty in (gather_case((0, K), 0), scatter_case((0, K), 0)):
            assert tree_leaves(program(through_dispatcher, *empty))[-1].shape[0] == 0
    assert len(calls) == 9
    for program, empty in (gather_case((0, K), 0), scatter_case((0, K), 0)):
        assert tree_leaves(compile_program(program, fuse="always")(through_dispatcher, *empty))[-1].shape[0] == 0


def test_under_autocast_and_another_backend_and_with_no_rows(ranks):
    ranks(2).run(_in_other_settings)


def _replayed():
    tensors, graph = (
        [randn(2, 256, K, dtype=BF16), randn(K, K, dtype=BF16), randn(K, K, dtype=BF16)],
        torch.cuda.CUDAGraph(),
    )
    with tpbackend.replace_async_tp({"fuse": "always"}):
        mlp(through_dispatcher, *tensors)
        with fused_calls() as calls, torch.cuda.graph(graph):
            result = mlp(through_dispatcher, *tensors)
    assert len(calls) == 3
    for _ in range(3):
        tensors[0].normal_()
        graph.replay()
        assert_same(result, reference(mlp, tensors))


@pytest.mark.gpu
def test_they_replay_in_a_cuda_graph():
    with Ranks(2, "cuda") as pool:
        pool.run(_replayed)


def _not_covered():
    cases = {
        "not all bf16, fp16 or fp32": gather_case((4, K), 0, torch.float64),
        "reduce_op is not": scatter_case((6, K), 0, "max"),
        "negative": scatter_case((2, 6, K), -2),
        "do not deal out the same rows": scaled_scatter_case((12, K), (1, 0), (2, 6), False),
    }
    for reason, (program, tensors) in cases.items():
        expected = program(lambda name, *args, **rest: getattr(symm_mem, f"_{name}_fallback")(*args, **rest), *tensors)
        torch.compiler.reset()
        with tpbackend.replace_async_tp({"fuse": "always"}), fused_calls() as calls:
            for run in (program, compile_program(program)):
                with pytest.warns(UserWarning, match=f"leaves a call of symm_mem.* to PyTorch: .*{reason}"):
                    assert_same(run(through_dispatcher, *tensors), expected)
        assert not calls


def test_what_is_not_covered_goes_to_pytorch_with_the_reason(ranks):
    ranks(2).run(_not_covered)


def _on_the_cuda_key(program, tensors):
    """The gathered tensor from the CUDA kernel. PyTorch's gives an empty one."""

    def call(name, *args, **kwargs):
        return getattr(theirs, name).default._op_dk(torch.DispatchKey.CUDA, *args, **kwargs)

    with mock.patch.object(symm_mem, "_fused_all_gather_matmul_impl", return_value=(torch.empty(0), [])):
        return program(call, *tensors)[0]


@pytest.mark.versions
@pytest.mark.usefixtures("fake_group")
def test_handles_undo_in_any_order_and_give_pytorch_its_kernels_back():
    case = program, tensors = gather_case((4, K), 0)
    for order in itertools.permutations(range(2)):
        with warnings.catch_warnings(action="error"):
            handles = [tpbackend.replace_async_tp(), tpbackend.replace_async_tp({"fuse": "always"})]
        for index in order:
            assert _on_the_cuda_key(*case).shape == (12, K)
            handles[index].remove()
            handles[index].remove()
        assert not _on_the_cuda_key(*case).numel()
        with pytest.raises(NotImplementedError, match="CPU"):
            program(through_dispatcher, *tensors)


def test_calls_that_only_pytorchs_gpu_kernels_take_reach_them(fake_group):
    with tpbackend.replace_async_tp():
        with pytest.warns(UserWarning, match="differ in out_dtype"):
            assert not _on_the_cuda_key(*scaled_gather_case((4, K), 0, "tensor", (BF16, torch.float16))).numel()
        fake_group(size=16)
        with pytest.warns(UserWarning, match="more than 8 ranks"):
            assert not _on_the_cuda_key(*gather_case((4, K), 0)).numel()


@pytest.mark.usefixtures("fake_group")
def test_bad_arguments_and_options_are_named():
    with pytest.raises(ValueError, match="'codegen' is for the compiler"):
        tpbackend.replace_async_tp({"codegen": "eager"})
    with pytest.raises(ValueError, match="did you mean 'always'"):
        tpbackend.replace_async_tp({"fuse": "allways"})
    with tpbackend.replace_async_tp():
        with pytest.raises(ValueError, match="gather_dim is -2"):
            theirs.fused_all_gather_matmul(randn(2, 4, K), [randn(K, N)], -2, world())
        with pytest.warns(UserWarning, match="sizes do not match"), pytest.raises(RuntimeError, match="shapes"):
            theirs.fused_matmul_reduce_scatter(randn(6, K), randn(K + 1, N), "sum", 0, world())


@pytest.mark.usefixtures("fake_group")
def test_strict_handle_says_that_no_call_came():
    program, tensors = scatter_case((6, K), 0)
    with pytest.warns(UserWarning, match="has seen no collective"), tpbackend.replace_async_tp({"strict": True}):
        pass
    with warnings.catch_warnings(action="error"), tpbackend.replace_async_tp({"strict": True}):
        program(through_dispatcher, *tensors)


@pytest.mark.usefixtures("fake_group")
def test_optimize_replaces_them_unless_the_pass_is_off():
    tensors = [randn(2, 4, K), randn(K, K), randn(K, K)]
    module = make_fx(lambda *each: mlp(through_dispatcher, *each), tracing_mode="fake")(*tensors)
    for on in (True, False):
        code = tpbackend.optimize(module, {"passes": {"replace_async_tp": on}}).code
        assert (code.count("ops.tpbackend."), code.count("ops.symm_mem.")) == ((3, 0) if on else (0, 3))


@pytest.mark.usefixtures("fake_group")
def test_the_pass_leaves_sizes_that_depend_on_data_to_the_replacement():
    def program(x, w):
        return theirs.fused_all_gather_matmul(x[x[:, 0] > 0], [w], 0, world())[1][0]

    tensors = randn(4, K).abs(), randn(K, N)
    with tpbackend.replace_async_tp() as handle, pytest.warns(UserWarning, match="data decides its sizes"):
        assert compile_program(program)(*tensors).shape == (12, N)
    assert handle.calls == 1


def _the_page():
    names = {"x": randn(4, K), "w": randn(K, N), "group": dist.group.WORLD}
    with mock.patch.dict("os.environ", TPBACKEND_FUSE="always", TPBACKEND_CODEGEN="eager"), fused_calls() as calls:
        names["group"] = dist.new_group()  # whose first call reads the variables
        for block in blocks("async-tp.md"):
            exec(block.text, names)
            assert_equal(names.pop("y"), gather(names["x"]) @ names["w"])
    dist.destroy_process_group(names["group"])
    return len(calls)


def test_code_of_the_page_runs(ranks):
    assert ranks(2).run(_the_page) == [3, 3]
