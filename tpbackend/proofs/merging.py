"""Find reductions whose results are only added to one another, so that one reduction of the sum can replace them."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import fx

from ..compat.fx import CASTS, argument
from ..graph.aliases import mutates
from ..graph.chains import keeps_order, moves_elements, only_reader, operands
from ..graph.collectives import WAIT, Collective, Kind, collectives
from ..graph.index_map import is_contiguous, is_dense
from ..graph.refusals import mutation_between
from ..graph.sizes import shape_of, size_of
from ..graph.wire import passed_by, started_beside

aten = torch.ops.aten

_WIDE = (torch.bfloat16, torch.float32, torch.float64)


class Term(NamedTuple):
    collective: Collective
    path: list[fx.Node]  # from the collective to the operand of an add, each the only reader of the one before


def mergers(graph: fx.Graph) -> list[list[Term]]:
    """The terms of each sum. Only neighbours on the wire merge, so one operator can still run them apart, in order."""
    runs: dict[Any, list[list[Term]]] = defaultdict(list)
    for collective in collectives(graph, Kind.ALL_REDUCE, Kind.REDUCE_SCATTER):
        if found := as_term(collective):
            term, key = found
            alike = runs[key]
            if not alike or passed_by(alike[-1][0].collective, alike[-1][-1].collective.node, collective.node):
                alike.append([])
            alike[-1].append(term)
    sums = [(terms, total) for (total, *_), alike in runs.items() for terms in alike if len(terms) > 1]
    return [terms for terms, total in sums if not mutation_between(terms[0].collective.node, total)]


def as_term(collective: Collective) -> tuple[Term, tuple[Any, ...]] | None:
    """The reduction as a term of a sum, and a key that the terms which can merge share. It starts with that sum."""
    source, path = collective.inputs[0], [collective.node]
    if not _may_merge(collective):
        return None
    while (reader := only_reader(path[-1])) and _is_linear(reader) and operands(reader) == path[-1:]:
        path.append(reader)
    if not (reader and _adds_alike(reader)):
        return None
    call = (collective.kind, collective.group, collective.reduction, shape_of(source), source.meta["val"].dtype)
    return Term(collective, path), (outermost_add(reader), call, _effect(path))


def _may_merge(collective: Collective) -> bool:
    """Not in float16, where terms that cancel across the ranks easily overflow within one."""
    source = collective.inputs[0]
    if collective.reduction not in ("sum", "avg") or source.meta["val"].dtype not in _WIDE or not is_contiguous(source):
        return False
    # The ranks of a group that is written in Python could not agree on it.
    agrees = collective.group is not None and not collective.has_custom_group
    return agrees and not (mutates(collective.node) or collective.configured or started_beside(collective))


def _is_linear(node: fx.Node) -> bool:
    """Whether it moves one tensor's elements, or widens them within the same range."""
    tensor = node.meta.get("val")
    if not isinstance(tensor, torch.Tensor) or not (moves_elements(node) or node.target in CASTS):
        return False
    source = operands(node)[0].meta["val"]
    if not isinstance(source, torch.Tensor) or source.device != tensor.device:
        return False
    return source.dtype == tensor.dtype or (source.dtype, tensor.dtype) == (torch.bfloat16, torch.float32)


def _effect(path: list[fx.Node]) -> str:
    """Equal for paths that put each element in the same place."""
    steps = [node for node in path[1:] if node.target not in (WAIT, *CASTS) and not keeps_order(node)]
    settings = [(node.args[1:], node.kwargs) for node in steps]
    return repr([(node.target, shape_of(operands(node)[0])) for node in steps]) + repr(fx.map_arg(settings, size_of))


def _adds_alike(node: fx.Node) -> bool:
    """Whether it adds two different tensors of its own shape and dtype."""
    if node.target is not aten.add.Tensor or argument(node, "alpha") != 1 or len(node.all_input_nodes) != 2:
        return False
    tensors = [each.meta.get("val") for each in node.all_input_nodes]
    if not all(isinstance(tensor, torch.Tensor) and tensor.dtype == node.meta["val"].dtype for tensor in tensors):
        return False
    return is_dense(node) and all(shape_of(operand) == shape_of(node) for operand in node.all_input_nodes)


def outermost_add(add: fx.Node) -> fx.Node:
    """The end of a run of adds, of which only the last has other readers."""
    while (reader := only_reader(add)) and _adds_alike(reader):
        add = reader
    return add
