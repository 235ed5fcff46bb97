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


def _calls(graph: fx.Graph) -> list[tuple[object, ...]]:
    return [(node.target, node, node.args, node.kwargs) for node in graph.nodes]


def _changes(before: list[tuple[object, ...]], after: list[tuple[object, ...]]) -> str:
    def operators(calls: list[tuple[object, ...]]) -> Counter[str]:
        return Counter(getattr(target, "__name__", str(target)).removesuffix(".default") for target, *_ in calls)

    old, new = operators(before), operators(after)
    parts = [f"+{count} {name}" for name, count in (new - old).items()]
    parts += [f"-{count} {name}" for name, count in (old - new).items()]
    return f"{len(before)} nodes became {len(after)} ({', '.join(parts) or 'the same operators, moved or rewired'})"


@contextlib.contextmanager
def shown_pass(graph: fx.Graph, name: str, phase: str) -> Iterator[None]:
    if not (log.isEnabledFor(logging.DEBUG) or inductor.is_tracing()):
        yield
        return
    before, start = _calls(graph), time.perf_counter()
    yield
    milliseconds, after = (time.perf_counter() - start) * 1000, _calls(graph)
    changes = "no change" if before == after else _changes(before, after)
    log.debug("%s took %.1f ms on the %s graph: %s", name, milliseconds, phase, changes)
    if before != after:
        show_graph(graph, f"{phase}_after_{name}")
