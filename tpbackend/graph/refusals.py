"""Why a collective is left alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from ..compat.fx import depends_on_data
from .aliases import mutates
from .collectives import Collective
from .sizes import has_known_size, shape_of
from .wire import between, started_beside

# Fixes that several proofs give. One that starts with "none" says that there is nothing to gain.
FIX_SIZES = "if data decides a size, pad to a fixed one; otherwise compile with dynamic=False"
FIX_TAKEN = "none: a matmul fuses only once"
FIX_PADDING = "pad the sharded dimension to a multiple of the ranks"


@dataclass(frozen=True)
class Refusal:
    reason: str
    fix: str = ""  # what the user could change so that the rewrite applies
    nodes: Sequence[fx.Node] = ()  # that the reason and the fix name. The report shows the source line of the first.


EMPTY = Refusal("it is empty", "none: there is nothing to send")


def refuse_unsupported(collective: Collective) -> Refusal | None:
    """What rules out any fusion of a collective."""
    source = collective.inputs[0]
    tensor = source.meta["val"]
    if mutates(collective.node):
        return Refusal("it writes to a buffer of the caller's", "use the collective that returns a new tensor")
    if collective.configured:
        fix = "call it without a config"
        return Refusal("it has a config for its backend, which the fused operator could not honour", fix)
    if collective.group is None:
        fix = "keep the group in a global or an attribute, and do not pass it in"
        return Refusal("its process group is known only at run time", fix)
    if tensor.device.type not in ("cpu", "cuda"):
        fix = "move it to CUDA or CPU; to plan without memory, use fake tensors"
        return Refusal(f"it is on {tensor.device.type}; the kernels run on CUDA and CPU", fix)
    if depends_on_data(tensor) or not has_known_size(source):
        return Refusal("its size does not follow from the sizes of the graph's inputs", FIX_SIZES)
    if 0 in shape_of(source):
        return EMPTY
    if other := started_beside(collective):
        reason = f"the program overlaps it with {other}, which may use another group, and a fused operator would block"
        return Refusal(reason, f"to fuse it, wait for it before {other}", [other])
    return None


def mutation_between(first: fx.Node, last: fx.Node) -> fx.Node | None:
    """A node that writes to memory, across which no read may move."""
    return next(filter(mutates, between(first, last)), None)


def describe(node: fx.Node) -> str:
    return f"{node.name} ({getattr(node.target, '__name__', node.target)})" if node.op == "call_function" else node.name


def blame(node: fx.Node, what_it_does: str, fix: str) -> Refusal:
    return Refusal(f"{describe(node)} {what_it_does}", fix, [node])
