"""Each proof reads a graph and changes nothing. It returns what a rewrite needs to know, or a `Refusal`."""

from .all_to_alls import Receivers, SentProduct, prove_all_to_all
from .bundles import Bundle, prove_bundle
from .chunks import Chunks, JoinedProducts, SplitRows, prove_joined_products, prove_split_rows
from .conversions import EXTREMES, Conversion, Per, prove_converted
from .epilogues import Extra, Varies
from .gathers import Consumers, Use, prove_consumers
from .hiding import hidden_gathers
from .merging import mergers, outermost_add
from .norms import Norm, prove_norm, refuse_norm
from .scale_gathers import ScaleGather, prove_scale_gather
from .scatters import Producers, prove_producers
from .sums import Partial
from .whole_products import prove_gathered_product, prove_reduced_experts, prove_reduced_product

# fmt: off
__all__ = [
    "EXTREMES", "Bundle", "Chunks", "Consumers", "Conversion", "Extra", "JoinedProducts", "Norm", "Partial", "Per",
    "Producers", "Receivers", "ScaleGather", "SentProduct", "SplitRows", "Use", "Varies", "hidden_gathers", "mergers",
    "outermost_add", "prove_all_to_all", "prove_bundle", "prove_consumers", "prove_converted", "prove_gathered_product",
    "prove_joined_products", "prove_norm", "prove_producers", "prove_reduced_experts", "prove_reduced_product",
    "prove_scale_gather", "prove_split_rows", "refuse_norm",
]
