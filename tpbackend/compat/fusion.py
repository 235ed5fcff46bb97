"""Keep Inductor from fusing kernels where that would hold up a collective.

The norms and rotary embeddings of q and k read the same tables, so Inductor makes them one kernel. The exchange of q
could then start only after the matmul of k.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from unittest import mock

from torch import fx
from torch._inductor import ir
from torch._inductor.scheduler import Scheduler

from .patches import Patch

_URGENT = "tpbackend_starts_early"  # a key in a collective's meta


def start_early(starts: Iterable[fx.Node]) -> None:
    """If Inductor is compiling this graph, no fusion makes these collectives wait for a call that they do not need."""
    for start in starts:
        start.meta[_URGENT] = True
        _guarded_fusion.apply_for_this_graph()


def _turns(scheduler: Any) -> dict[str, tuple[int, int]]:
    """Two turns for each kernel: its own, and the latest among the calls that it needs.

    A kernel's turn is the number of the first of these collectives that needs it.
    """
    nodes = list(scheduler.name_to_node.values())
    calls = [node for node in nodes if isinstance(node.node, ir.ExternKernel)]
    starts = [node for node in calls if _URGENT in getattr(node.node.fx_node, "meta", ())]
    if not starts:
        return {}
    first = {name: turn for turn, start in reversed(list(enumerate(starts))) for name in start.ancestors}
    turns = {node.get_name(): first.get(node.get_name(), len(starts)) for node in nodes}
    heavy: defaultdict[int, list[str]] = defaultdict(list)
    for node in (*calls, *(node for node in nodes if node.is_template())):
        heavy[turns[node.get_name()]].append(node.get_name())

    def latest_call(node: Any) -> int:
        own, earlier = node.get_name(), range(turns[node.get_name()], 0, -1)
        return next((turn for turn in earlier for name in heavy[turn] if name == own or name in node.ancestors), 0)

    return {node.get_name(): (turns[node.get_name()], latest_call(node)) for node in nodes}


def _guard_fusion() -> Any:
    can_fuse = Scheduler.can_fuse

    def can_fuse_without_delay(scheduler: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        if not hasattr(scheduler, _URGENT):
            setattr(scheduler, _URGENT, _turns(scheduler))
        turns = getattr(scheduler, _URGENT)
        both = [turns[name] for node in (first, second) for name in node.get_operation_names() if name in turns]
        if both and max(call for _, call in both) > min(needed for needed, _ in both):
            return False
        return can_fuse(scheduler, first, second, *args, **kwargs)

    return mock.patch.object(Scheduler, "can_fuse", can_fuse_without_delay)


_guarded_fusion = Patch(_guard_fusion)
