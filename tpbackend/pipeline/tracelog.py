"""What `TORCH_LOGS=+tpbackend` and tlparse show of the passes."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterator

from torch import fx

from ..compat import inductor

log = logging.getLogger("tpbackend.pipeline")


def show_graph(graph: fx.Graph, name: str) -> None:
    """For tlparse. Unless `TORCH_TRACE` is set, the graph is not printed."""
    inductor.trace_artifact(f"tpbackend_{name}", lambda: graph.python_code("self", verbose=True).src)


def _calls(graph: fx.Graph) -> dict[fx.Node, tuple[object, ...]]:
    return {node: (node.target, node.args, node.kwargs) for node in graph.nodes}


def _changes(before: dict[fx.Node, tuple[object, ...]], after: dict[fx.Node, tuple[object, ...]]) -> str:
    def operators(calls: dict[fx.Node, tuple[object, ...]]) -> Counter[str]:
        return Counter(
            getattr(target, "__name__", str(target)).removesuffix(".default") for target, *_ in calls.values()
        )

    if list(before.items()) == list(after.items()):
        return "no change"
    old, new = operators(before), operators(after)
    parts = [
        f"{sign}{count} {name}" for sign, names in (("+", new - old), ("-", old - new)) for name, count in names.items()
    ]
    return f"{len(before)} nodes became {len(after)} ({', '.join(parts) or 'the same operators, moved or rewired'})"


@contextlib.contextmanager
def shown_pass(graph: fx.Graph, name: str, phase: str) -> Iterator[None]:
    if not (log.isEnabledFor(logging.DEBUG) or inductor.is_tracing()):
        yield
        return
    before, start = _calls(graph), time.perf_counter()
    yield
    milliseconds, after = (time.perf_counter() - start) * 1000, _calls(graph)
    log.debug("%s took %.1f ms on the %s graph: %s", name, milliseconds, phase, _changes(before, after))
    if list(before.items()) != list(after.items()):
        show_graph(graph, f"{phase}_after_{name}")
