import functools
from collections.abc import Iterable

from torch import fx

import tpbackend.graph as tg
from tpbackend import Context, Stage, proofs

from ..chunks import joining_rows
from .buffers import bypass_buffers
from .cast_first import cast_first
from .consumers import fuse_consumers
from .defer import Written


class BypassBuffers:
    """Let matmuls read a gather's result itself, where the program stores it in a buffer and loads it back."""

    name = "all_gather_matmul.buffers"
    stage = Stage.FUSE
    switch = "all_gather_matmul"

    def apply(self, graph: fx.Graph, context: Context) -> None:
        for gather in tg.collectives(graph, tg.Kind.ALL_GATHER):
            bypass_buffers(gather)


class KeepHiddenGathers:
    """Leave the gathers unfused that the program starts whole layers before their matmuls."""

    name = "all_gather_matmul.hidden"
    stage = Stage.FUSE
    switch = "all_gather_matmul"

    def apply(self, graph: fx.Graph, context: Context) -> None:
        options = context.options
        if options.fuse == "auto" and all(map(options.is_on, ("wait_insertion", "overlap_scheduling"))):
            for gather, refusal in proofs.hidden_gathers(graph, options.overlap_memory_mib * 2**20).items():
                context.left(gather, refusal, on_purpose=True)


class AllGatherMatmul:
    """Start each matmul on the rows that have arrived, while the rest are in flight."""

    name = switch = "all_gather_matmul"
    stage = Stage.FUSE
    rows_only = True

    def gathers(self, graph: fx.Graph, context: Context) -> Iterable[tg.Collective]:
        return tg.collectives(graph, tg.Kind.ALL_GATHER)

    def apply(self, graph: fx.Graph, context: Context) -> None:
        prove = functools.partial(proofs.prove_consumers, rows_only=self.rows_only)

        def prove_either(gather: tg.Collective) -> proofs.Consumers | proofs.Conversion | tg.Refusal:
            proof = prove(gather)
            return proofs.prove_converted(gather) or proof if isinstance(proof, tg.Refusal) else proof

        carried: set[tg.Collective] = set()
        gathers = (gather for gather in self.gathers(graph, context) if gather not in carried)
        for gather, proof in context.fusable(gathers, prove_either):
            as_written = Written(gather.inputs[0])
            match cast_first(proof, prove) if isinstance(proof, proofs.Conversion) else (proof, as_written):
                case tg.Refusal() as refusal:
                    context.left(gather, refusal)
                case consumers, written:
                    too = "; the unconverted shards travel too, since others read them" * bool(gather.node.users)
                    how = "" if written is as_written else f"and each rank converts its shard first{too}"
                    if scales := proofs.prove_scale_gather(consumers, written.parts):
                        how = ", ".join(filter(None, [how, "and the rows carry their scales"]))
                        carried.add(scales.gather)
                        if written is as_written:
                            context.merged(scales.gather, gather)
                    context.fused(gather, how, consumers.matmuls)
                    fuse_consumers(context, consumers, written._replace(scales=scales))


class AllGatherContraction(AllGatherMatmul):
    """Do the same for the matmuls that have a gathered weight, or that contract over the gathered rows."""

    name = "all_gather_matmul.contractions"
    rows_only = False


class AllGatherChunks(AllGatherMatmul):
    """Do the same for matmuls that each take a chunk of the gathered rows, by making them one."""

    name = "all_gather_matmul.chunks"

    def gathers(self, graph: fx.Graph, context: Context) -> Iterable[tg.Collective]:
        return joining_rows(context, super().gathers(graph, context))
