"""The built-in passes and their operators. They are an ordinary plugin, and use only public names."""

if __name__ != "tpbackend.passes":
    raise ImportError("import this folder as 'tpbackend.passes'")

from tpbackend import Pass, hookimpl, ops

from .all_gather_matmul import AllGatherChunks, AllGatherContraction, AllGatherMatmul, BypassBuffers, KeepHiddenGathers
from .all_to_all import AllToAll, ExpandDTensorAllToAlls
from .bundle_all_reduces import BundleAllReduces
from .collective_inplacing import CollectiveInplacing, CopySharedInputs
from .fill_empty_pads import FillEmptyPads
from .matmul_all_gather import MatmulAllGather
from .matmul_all_reduce import MatmulAllReduce
from .matmul_reduce_scatter import MatmulReduceScatter
from .merge_collectives import GuardMergedCollectives, MergeCollectives
from .overlap_scheduling import OverlapScheduling
from .replace_async_tp import ReplaceAsyncTP
from .wait_insertion import WaitInsertion


@hookimpl
def tpbackend_passes() -> list[Pass]:
    return [
        FillEmptyPads(),
        ReplaceAsyncTP(),
        ExpandDTensorAllToAlls(),
        WaitInsertion(),
        MergeCollectives(),
        BypassBuffers(),
        KeepHiddenGathers(),
        # A matmul fuses once, with the first of these that can take it. The best overlaps lead.
        AllGatherMatmul(),
        MatmulReduceScatter(),
        BundleAllReduces(),
        MatmulAllReduce(),
        AllGatherContraction(),
        MatmulAllGather(),
        AllGatherChunks(),
        AllToAll(),
        OverlapScheduling(),
        GuardMergedCollectives(),
        CollectiveInplacing(),
        CopySharedInputs(),
    ]


@hookimpl
def tpbackend_ops() -> list[type[ops.FusedOp]]:
    return [
        *(ops.AllGatherMatmul, ops.MatmulReduceScatter, ops.MatmulAllReduce, ops.MatmulAllReduceNorm),
        *(ops.MatmulAllGather, ops.MergedReduction, ops.DeferAllGather, ops.DeferredAllGather),
        *(ops.AllToAllMatmul, ops.MatmulAllToAll, ops.Route, ops.DispatchMatmul, ops.MatmulCombine),
        ops.MatmulAllReduceBundle,
    ]
