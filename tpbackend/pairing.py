"""Guard the fused operators against peers whose graphs differ, as they do when a result is read on some ranks only."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from .compat.distributed import resolve_group, why_custom
from .compat.fx import argument
from .graph.aliases import mutates, views_of
from .graph.collectives import WAIT, Collective, Kind, as_collective, collectives
from .graph.editing import emit
from .graph.merging import stands_for
from .graph.sizes import count_of, normal, product, size_of
from .ops import (
    ALL_GATHER_MATMUL,
    CONFIRM_MERGED,
    MATMUL_ALL_GATHER,
    MATMUL_ALL_REDUCE,
    MATMUL_ALL_REDUCE_NORM,
    MATMUL_REDUCE_SCATTER,
    UNREAD_ALL_GATHER,
)
from .options import Options
from .report import Decision
from .runtime import diagnosis, loopback

aten = torch.ops.aten

_KINDS = {
    ALL_GATHER_MATMUL: Kind.ALL_GATHER,
    MATMUL_ALL_GATHER: Kind.ALL_GATHER,
    MATMUL_REDUCE_SCATTER: Kind.REDUCE_SCATTER,
    MATMUL_ALL_REDUCE: Kind.ALL_REDUCE,
    MATMUL_ALL_REDUCE_NORM: Kind.ALL_REDUCE,
}


def guard(graph: fx.Graph, options: Options) -> None:
    mark_unread_gathers(graph)
    name_sites(graph)
    count_twins(graph, options)


def _is_unread_gather(collective: Collective) -> bool:
    views = set(views_of(collective.node)) if collective.kind is Kind.ALL_GATHER else set()
    return bool(views) and not mutates(collective.node) and all(views.issuperset(view.users) for view in views)


def mark_unread_gathers(graph: fx.Graph) -> None:
    """A peer that reads the result may have fused the gather, and must be told to run the plain one."""
    for gather in filter(_is_unread_gather, collectives(graph)):
        if gather.group is not None and gather.node.prev.target is not UNREAD_ALL_GATHER:
            emit(gather.node, UNREAD_ALL_GATHER, gather.inputs[0], gather.ranks, gather.group)


def name_sites(graph: fx.Graph) -> None:
    """Name each fused gather that has not converted its shard, and so can pair with a plain one."""
    fused = graph.find_nodes(op="call_function", target=ALL_GATHER_MATMUL)
    digest = zlib.crc32(" ".join(node.name for node in graph.nodes).encode()) if fused else 0
    for node in fused:
        if not argument(node, "recipe"):
            node.update_kwarg("site", f"{digest:08x} {node.name}")


def _looks(node: fx.Node) -> tuple[Any, ...]:
    """What a peer can tell of a collective, fused or not: its kind, its group and the elements of its result."""
    if collective := as_collective(node):
        return collective.kind, collective.group, count_of(node)
    if node.target is ALL_GATHER_MATMUL:
        return Kind.ALL_GATHER, node.args[-1], normal(count_of(node.all_input_nodes[0]) * node.args[-2])
    return _KINDS[node.target], node.args[-1], product([size_of(size) for size in node.meta["val"][0].shape])


def _confirm_merged(reduction: Collective, twins: int, options: Options) -> None:
    at = reduction.node
    # The reduction's own input would gain a reader, and could no longer be overwritten.
    nothing = emit(at, aten.empty.memory_format, [1], device=at.meta["val"].device)
    what = (reduction.kind.name.lower(), reduction.reduction, stands_for(reduction), twins)
    emit(at, CONFIRM_MERGED, nothing, *what, options.kernels, options.timeout_s, reduction.group)


def count_twins(graph: fx.Graph, options: Options) -> None:
    """If one rank fuses or merges the first of two like collectives and another the second, they must not pair up."""
    in_flight: Counter[Hashable] = Counter()
    unwaited: dict[fx.Node, Hashable] = {}
    for node in graph.nodes:
        if (
            (collective := as_collective(node))
            and collective.kind in _KINDS.values()
            and not _is_unread_gather(collective)
        ):
            unwaited[node] = _looks(node)
            if stands_for(collective) > 1 and node.prev.target is not CONFIRM_MERGED:
                _confirm_merged(collective, in_flight[unwaited[node]], options)
            in_flight[unwaited[node]] += 1
        elif node.target is WAIT and node.args[0] in unwaited:
            in_flight[unwaited.pop(node.all_input_nodes[0])] -= 1
        elif node.target in _KINDS and unwaited and (twins := in_flight[_looks(node)]):
            node.update_kwarg("twins", twins)


def post_decisions(options: Options, decisions: Sequence[Decision]) -> None:
    """Let a peer whose fused call times out say why. This waits for nobody, and changes nothing that is compiled."""
    fusable = {kind.name.lower() for kind in _KINDS.values()}
    settings = {name: getattr(options, name) for name in ("passes", "fuse", "kernels")}
    settings["profile"] = options.profile and f"rates {zlib.crc32(options.profile.encode()):08x}"
    for name in {decision.group for decision in decisions if dist.is_initialized()}:
        with contextlib.suppress(RuntimeError, ValueError):  # the group may be gone
            if name is None or why_custom(group := resolve_group(name)) or loopback.serves(group):
                continue
            left = [
                each for each in decisions if each.group == name and each.outcome != "fused" and each.kind in fusable
            ]
            diagnosis.post_compiled(group, settings, [f"{each.phase} {each.kind} ({each.reason})" for each in left])
