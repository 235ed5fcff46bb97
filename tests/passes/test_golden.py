"""What each built-in pass makes of a small graph. `golden/` has the graphs before and after, to read.

After a change that is meant, `UPDATE_GOLDEN=1 make test ARGS=tests/passes/test_golden.py` writes them again.
"""

import dataclasses
import inspect
import os
from pathlib import Path

import pytest
import torch
import torch.distributed.tensor  # registers the fake kernel of DTensor's all-to-all
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.programs import gather, reduce, scatter, start_gather, wait, world
from tpbackend import Stage, ops, passes, proofs
from tpbackend.graph import Kind, collectives
from tpbackend.pipeline.records import Record
from tpbackend.pipeline.runner import Pipeline
from tpbackend.testing.collectives import all_to_all

FOLDER = Path(__file__).parent / "golden"
aten = torch.ops.aten


def fill_empty_pads(x, w):
    return x + F.pad(aten.full.default([0, 6], 0.0), (0, 0, 0, 6))


def replace_async_tp(x, w):
    _, (hidden,) = torch.ops.symm_mem.fused_all_gather_matmul(x, [w], 0, world())
    return torch.ops.symm_mem.fused_matmul_reduce_scatter(hidden, w, "sum", 0, world())


def wait_insertion(x, w):
    whole, other = gather(x), w.sin()
    return whole * other.sum()


def merge_collectives(x, w):
    return reduce(x.sin()) + reduce(w.cos())


def through_a_buffer(x, w):
    buffer = aten.slice_scatter(x.repeat(4, 1), gather(x), 0, 0, 18)
    return buffer[:18] @ w, buffer


def prefetched_weight(x, w):
    weight = start_gather(w[:2])
    for _ in range(4):
        x = x @ w
    return x @ wait(weight)


def all_gather_matmul(x, w):
    whole = gather(x)
    return whole @ w, whole @ w.T


def matmul_reduce_scatter(x, w):
    return scatter(x @ w + w @ x)


def matmul_all_reduce(x, w):
    return reduce(torch.addmm(w[0], x, w))


def weight_gradient(x, w):
    return gather(x[:2]).T @ w


def logits(x, w):
    return gather(x @ w, 1)


def two_adapters(x, w):
    first = reduce(x @ w[:, :2]) @ w[:2] + reduce(x @ w)
    return first + reduce(x @ w[:, 2:4]) @ w[2:4] + reduce(x @ w.T)


def in_chunks(x, w):
    return [chunk @ w for chunk in gather(x).split(10)]


def between_sharded_dimensions(x, w):
    return torch.ops._dtensor.shard_dim_alltoall(x, 0, 1, world())


def there_and_back(x, w):
    return all_to_all(all_to_all(x @ w, 1, 0).sin(), 0, 1) @ w


def overlap_scheduling(x, w):
    product = w @ w
    return reduce(x.sin()) + product


def collective_inplacing(x, w):
    return reduce(x.sin()), gather(w)


def shared_input(x, w):
    y = x.sin()
    return reduce(torch.cat([y, w])), y


# By the name of the pass: its program, and the passes that run before the graph is first shown.
CASES = {
    "fill_empty_pads": (fill_empty_pads, []),
    "replace_async_tp": (replace_async_tp, []),
    "all_to_all.dtensor": (between_sharded_dimensions, []),
    "wait_insertion": (wait_insertion, []),
    "merge_collectives": (merge_collectives, []),
    "all_gather_matmul.buffers": (through_a_buffer, []),
    "all_gather_matmul.hidden": (prefetched_weight, []),
    "all_gather_matmul": (all_gather_matmul, []),
    "matmul_reduce_scatter": (matmul_reduce_scatter, []),
    "merge_collectives.bundles": (two_adapters, []),
    "matmul_all_reduce": (matmul_all_reduce, []),
    "all_gather_matmul.contractions": (weight_gradient, []),
    "all_gather_matmul.products": (logits, []),
    "all_gather_matmul.chunks": (in_chunks, []),
    "all_to_all": (there_and_back, []),
    "overlap_scheduling": (overlap_scheduling, []),
    "merge_collectives.guard": (merge_collectives, ["merge_collectives"]),
    "collective_inplacing": (collective_inplacing, []),
    "copy_shared_inputs": (shared_input, []),
}


def _line(node):
    if node.op == "output":
        return f"return {node.args[0]}"
    if op := ops.operator_of(node):
        operands = {each.name: (getattr(op, each.name), each.default) for each in dataclasses.fields(op)[1:]}
        given = [f"{name}={value!r}" for name, (value, default) in operands.items() if value not in (default, [])]
        return f"{node} = tpbackend.{op.name}({', '.join(given)})"
    given = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
    return f"{node} = {node.target.__name__.partition('.')[0]}({', '.join(given)})"


def _shown(graph):
    return "".join(f"{_line(node)}\n" for node in graph.nodes if node.op != "placeholder")


def _traced(program):
    graph = make_fx(program, tracing_mode="fake")(torch.ones(6, 6), torch.ones(6, 6)).graph
    graph.eliminate_dead_code()
    return graph


def _apply(name, graph, record):
    pipeline, _ = Pipeline.configure(
        {"codegen": "inductor" if name == "copy_shared_inputs" else "eager", "verify": True}
    )
    installed = [each for each in pipeline.installed if each.rewrite.name == name]
    dataclasses.replace(pipeline, installed=installed).rewrite(graph, record, list(Stage))


def test_every_pass_has_a_case():
    assert list(CASES) == [each.name for each in passes.tpbackend_passes()]


@pytest.mark.usefixtures("fake_group")
@pytest.mark.parametrize("name", CASES)
def test_graph_before_and_after(name):
    program, earlier = CASES[name]
    graph = _traced(program)
    record = Record(graph, "inference")
    for each in earlier:
        _apply(each, graph, record)
    before = _shown(graph)
    _apply(name, graph, record)
    decisions = "".join(f"{each.name}: {each.reason}\n" for each in record.entries.values() if each.notes)
    assert _shown(graph) != before or decisions
    sections = {"On 3 ranks, with 6 x 6 inputs": inspect.getsource(program), "Before": before, "After": _shown(graph)}
    text = "\n".join(f"# {title}\n{body}" for title, body in {**sections, "Decisions": decisions}.items() if body)
    if os.environ.get("UPDATE_GOLDEN"):
        (FOLDER / f"{name}.txt").write_text(text)
    assert text == (FOLDER / f"{name}.txt").read_text()


def cast_gather(x, w):
    return gather(x).bfloat16() @ w.bfloat16()


def normed(x, w):
    hidden = reduce(x @ w) + x
    return hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6) * w[0]


@pytest.mark.usefixtures("fake_group")
def test_proofs_change_nothing():
    by_kind = {
        Kind.ALL_GATHER: [proofs.prove_consumers, proofs.prove_converted, proofs.prove_gathered_product],
        Kind.REDUCE_SCATTER: [proofs.prove_producers],
        Kind.ALL_REDUCE: [proofs.prove_reduced_product, proofs.prove_bundle, proofs.prove_joined_products],
        Kind.ALL_TO_ALL: [proofs.prove_all_to_all],
    }
    by_kind[Kind.ALL_GATHER].append(proofs.prove_split_rows)
    found = []
    for program in (cast_gather, normed, *(program for program, _ in CASES.values())):
        graph = _traced(program)
        before = [(node, node.target, node.args, node.kwargs, set(node.meta)) for node in graph.nodes]
        proven = [prove(each) for each in collectives(graph) for prove in by_kind[each.kind]]
        proven += [proofs.prove_norm(each) for each in proven if isinstance(each, proofs.Partial)]
        found += [*proven, *proofs.mergers(graph), *proofs.hidden_gathers(graph, 1 << 20)]
        assert [(node, node.target, node.args, node.kwargs, set(node.meta)) for node in graph.nodes] == before
    kinds = {proofs.Consumers, proofs.Conversion, proofs.Producers, proofs.Partial, proofs.Norm}
    kinds |= {proofs.Bundle, proofs.SplitRows}
    assert kinds <= set(map(type, found))
