"""Teach Inductor the operators that our passes emit."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V

from .distributed import c10d
from .patches import Patch

# The key in a node's meta that marks an `all_gather_into_tensor_out` whose buffer is ours.
PLANNED = "tpbackend_planned"


class _ListForCpp(ir._CollectiveKernel):
    """Where `cpp_wrapper` calls through Python, torch 2.11 and 2.13 take a list of one tensor for a tensor.

    That path skips a None among the outputs. The path through the dispatcher does not, and needs no help.
    """

    def codegen(self, wrapper: Any) -> None:
        outputs = self.outputs
        dispatches = getattr(wrapper, "_compatible_with_cpp_boxed_dispatch", None)
        if not (dispatches and dispatches(self.op_overload)):
            self.outputs = [*outputs, None]
        try:
            super().codegen(wrapper)
        finally:
            self.outputs = outputs


def lower_as_collective(operator: Any) -> None:
    """Inductor keeps only its own kind of collective in order. Reordering ours against c10d's could deadlock."""

    def lower(*args: Any) -> Any:
        kind = _ListForCpp if V.graph.cpp_wrapper else ir._CollectiveKernel
        return [ir.TensorBox.create(part) for part in kind.create_out_of_place(operator, *args)]  # type: ignore[union-attr]

    lowering.add_layout_constraint(operator, lowering.constrain_to_fx_strides)
    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


class _PlannedGather(ir._CollectiveKernel):
    """To the scheduler an ordinary gather, but Inductor allocates its result and so can reuse a buffer for it."""

    def should_allocate(self) -> bool:
        return True

    def codegen(self, wrapper: Any) -> None:
        arguments = ", ".join([*self.codegen_args(), f"out={self.get_name()}"])
        wrapper.writeline(f"torch.ops._c10d_functional.all_gather_into_tensor_out.default({arguments})")


@contextlib.contextmanager
def _lower_planned_gathers() -> Iterator[None]:
    """Inductor's own lowering frees the input before the wait, so the next kernel overwrites what is being sent."""
    functional, into = c10d.all_gather_into_tensor.default, c10d.all_gather_into_tensor_out.default
    stock = lowering.lowerings[into]

    def lower(*args: Any, **kwargs: Any) -> Any:
        if not V.graph.current_node.meta.get(PLANNED):
            return stock(*args, **kwargs)
        del kwargs["out"]
        kind = ir._CollectiveKernel if V.graph.cpp_wrapper or config.fx_wrapper else _PlannedGather
        return ir.TensorBox.create(kind.create_out_of_place(functional, *args, **kwargs))  # type: ignore[arg-type]

    lowering.lowerings[into] = lower
    yield
    lowering.lowerings[into] = stock


planned_gathers = Patch(_lower_planned_gathers)
