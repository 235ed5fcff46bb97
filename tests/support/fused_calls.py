"""See that a gather or a scatter has really run fused, and not only been called."""

import contextlib
from unittest import mock

from tpbackend import ops


@contextlib.contextmanager
def fused_calls():
    """Yields a list that gets the operator's name each time that it runs over a workspace."""
    calls = []

    def counting(kind):
        def count(op, transfer, fused=kind.fused):
            calls.append(op.name)
            return fused(op, transfer)

        return mock.patch.object(kind, "fused", count)

    with counting(ops.AllGatherMatmul), counting(ops.MatmulReduceScatter):
        yield calls
