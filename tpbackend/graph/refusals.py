"""Why a collective is left alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from ..compat.fx import depends_on_data
from .aliases import mutates
from .collectives import Collective
from .editing import has_known_size
from .sizes import shape_of
from .wire import between, started_beside

# Fixes that several proofs give. One that starts with "none" says that there is nothing to gain.
FIX_SIZES = "pad it to a size that does not depend on data, or compile with dynamic=False"
FIX_EMPTY = "none: there is nothing to send"
FIX_TAKEN = "none: a matmul fuses only once"
FIX_WHOLE = "send the whole product and slice afterwards, or slice the matmul's operands"
FIX_ORDER = "keep the shards whole and in rank order up to the matmul, and rearrange on its other side"
FIX_PADDING = "pad the sharded dimension to a multiple of the ranks"


@dataclass(frozen=True)
class Refusal:
    reason: str
    fix: str = ""  # what the user could change so that the rewrite applies
    nodes: Sequence[fx.Node] = ()  # that these two name. The report shows the line of the first.


def refuse_communication(collective: Collective) -> Refusal | None:
    """What rules out any operator of ours in the collective's place."""
    if other := started_beside(collective):
        return Refusal(
            f"the program overlaps it with {other}, which may use another group, and a fused operator would block",
            f"to fuse it, wait for it before {other}",
            [other],
        )
    return None


def refuse_unsupported(collective: Collective) -> Refusal | None:
    """What rules out any fusion of a collective."""
    source = collective.inputs[0]
    tensor = source.meta["val"]
    if mutates(collective.node):
        return Refusal("it writes to a buffer of the caller's", "use the collective that returns a new tensor")
    if collective.configured:
        return Refusal(
            "it has a config for its backend, which the fused operator could not honour", "call it without a config"
        )
    if collective.group is None:
        return Refusal(
            "its process group is known only at run time",
            "keep the group in a global or an attribute, and do not pass it in",
        )
    if tensor.device.type not in ("cpu", "cuda"):
        return Refusal(
            f"it is on {tensor.device.type}; the kernels run on CUDA and CPU",
            "move it to CUDA or CPU; to plan without memory, use fake tensors",
        )
    if depends_on_data(tensor) or not has_known_size(source):
        return Refusal("its size does not follow from the sizes of the graph's inputs", FIX_SIZES)
    if 0 in shape_of(source):
        return Refusal("it is empty", FIX_EMPTY)
    return refuse_communication(collective)


def refuse_reduction(collective: Collective) -> Refusal | None:
    if collective.reduction in ("sum", "avg"):
        return None
    return Refusal(
        f"its reduction is {collective.reduction or 'not a plain one'}; only sum and avg are fused",
        "reduce with sum or avg, if the model allows",
    )


def mutation_between(first: fx.Node, last: fx.Node) -> fx.Node | None:
    """A node that writes to memory, across which no read may move."""
    return next(filter(mutates, between(first, last)), None)


def describe(node: fx.Node) -> str:
    return f"{node.name} ({getattr(node.target, '__name__', node.target)})" if node.op == "call_function" else node.name


def blame(node: fx.Node, what_it_does: str, fix: str) -> Refusal:
    return Refusal(f"{describe(node)} {what_it_does}", fix, [node])
