"""Make one matmul of those that multiply chunks of its rows, so that the collective beside them can fuse with it.

A program computes in chunks to save memory. So this spends no more than the option `overlap_memory_mib` allows.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, proofs

aten = torch.ops.aten
Proof = TypeVar("Proof", proofs.Producers, proofs.Partial)


def joining_rows(context: Context, gathers: Iterable[tg.Collective]) -> Iterator[tg.Collective]:
    """The gathers whose chunks it has joined. The caller is to fuse them."""
    for gather, first in context.fusable(gathers, proofs.prove_split_rows):
        split: object = first
        spent = 0
        if refusal := _beyond_budget(context, first.extra_bytes):
            context.left(gather, refusal, on_purpose=True)
            continue
        while isinstance(split, proofs.SplitRows) and not _beyond_budget(context, spent := spent + split.extra_bytes):
            _join_rows(split)
            split = proofs.prove_split_rows(gather)  # by another weight
        yield gather


def joining_products(
    context: Context, prove: Callable[[tg.Collective], Proof | tg.Refusal]
) -> Callable[[tg.Collective], Proof | tg.Refusal | None]:
    """`prove`, which also joins chunks where that leads to a proof. Otherwise the graph stays as it was."""

    def prove_joined(collective: tg.Collective) -> Proof | tg.Refusal | None:
        as_written = prove(collective)
        if not isinstance(as_written, tg.Refusal) or context.obstacle(collective):
            return as_written
        if (joined := proofs.prove_joined_products(collective)) is None:
            return as_written
        old, start = joined.node, joined.node.prev
        old.replace_all_uses_with(new := _joined_product(joined))
        proof, too_large = prove(collective), _beyond_budget(context, joined.extra_bytes)
        if not (isinstance(proof, tg.Refusal) or too_large):
            _erase_with_sources([old], min(chunks.first.node for chunks in joined.terms).prev)
            return proof
        new.replace_all_uses_with(old)
        _erase_with_sources([new], start)
        if too_large and not isinstance(proof, tg.Refusal):
            context.left(collective, too_large, on_purpose=True)
            return None
        # The nodes that a refusal names may be gone again.
        return proof if isinstance(proof, tg.Refusal) and not proof.nodes else as_written

    return prove_joined


def _beyond_budget(context: Context, extra_bytes: int) -> tg.Refusal | None:
    if (extra := extra_bytes / 2**20) <= context.options.overlap_memory_mib:
        return None
    reason = f"its matmul is computed in chunks, and as one it would keep {extra:,.4g} MiB more alive"
    return tg.Refusal(reason, "raise overlap_memory_mib to that, or give each chunk a collective of its own")


def _erase_with_sources(nodes: Iterable[fx.Node], start: fx.Node) -> None:
    """Erase these unused nodes, and those after `start` that only they need, with any unused views of those."""

    def sources(node: fx.Node) -> list[fx.Node]:
        near = [*node.all_input_nodes, *(user for user in node.users if not user.users and tg.viewed(user) is node)]
        return [each for each in near if each > start and tg.may_move(each) and each.target != tg.WAIT]

    tg.erase_unused({each for node in nodes for each in tg.reachable(node, sources)})


def _multiply(at: fx.Node, rows: fx.Node, chunks: proofs.Chunks) -> fx.Node:
    (_, k, n), first = chunks.first.shape, chunks.first
    left, right = tg.reshape(at, rows, (chunks.rows, k)), first.right_matrix(at)
    bias = [tg.reshape(at, first.addend, [n])] if first.addend else []
    # It takes its source line, which the report shows, from the first chunk.
    at.prepend(product := tg.emit(first.node, aten.addmm.default if bias else aten.mm.default, *bias, left, right))
    return product


def _serve_from(at: fx.Node, whole: fx.Node, width: tg.Size, chunks: proofs.Chunks, nodes: list[fx.Node]) -> None:
    """Give the readers of each node its chunk of `whole`, in memory of its own."""
    ends = chunks.bounds
    whole = tg.reshape(at, whole, (chunks.outer, ends[-1], width))
    for node, bounds in zip(nodes, itertools.pairwise(ends), strict=True):
        part = tg.emit(node, aten.slice.Tensor, whole, 1, *(tg.emit_size(node, end) for end in bounds))
        node.replace_all_uses_with(tg.laid_out_like(node, tg.reshape(node, part, tg.shape_of(node)), node, copy=True))


def _join_rows(split: proofs.SplitRows) -> None:
    chunks, rows = split.chunks, split.whole
    (_, k, n), at = chunks.first.shape, chunks.first.node
    matmuls, casts = [matmul.node for matmul in chunks.matmuls], [each[-1] for each in split.casts if each]
    if casts:  # Backward reads them too. If they stayed, the uncast shards would have to travel as well.
        for cast in split.casts[0]:
            rows = tg.cast(min(casts), rows, cast.meta["val"].dtype)
        _serve_from(min(casts), rows, k, chunks, casts)
    _serve_from(at, _multiply(at, rows, chunks), n, chunks, matmuls)
    _erase_with_sources([*matmuls, *casts], split.whole)


def _joined_product(joined: proofs.JoinedProducts) -> fx.Node:
    at, products = joined.node, []
    for chunks in joined.terms:
        shapes = [(chunks.outer, length, chunks.first.shape[1]) for length in chunks.lengths]
        lefts = [tg.reshape(at, matmul.left, shape) for matmul, shape in zip(chunks.matmuls, shapes, strict=True)]
        products.append(_multiply(at, tg.emit(at, aten.cat.default, lefts, 1), chunks))
    if products[1:]:  # the program may widen them before it adds them
        products = [tg.cast(at, product, torch.float32) for product in products]
    total = functools.reduce(functools.partial(tg.emit, at, aten.add.Tensor), products)
    return tg.laid_out_like(at, tg.reshape(at, tg.cast(at, total, at.meta["val"].dtype), tg.shape_of(at)), at)
