"""Recognise the expert layers of Hugging Face and torchtitan, which a call replaces where no pass can fuse."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from .rows import Row

_PACKAGES, _FILES = {"transformers", "torchtitan"}, {"expert_parallel.py", "token_dispatcher.py"}
_REASON = "the expert layer reads the numbers of its tokens on the host, so no pass can fuse its all-to-alls"
_FIX = "call tpbackend.parallel.replace_experts(model) before compiling"


def _is_exchange(row: Row) -> bool:
    """The line must be the all-to-all itself. Any other is a caller of code that is not the framework's."""
    path = PurePath(row.file)
    is_theirs = path.name in _FILES and not _PACKAGES.isdisjoint(path.parts) and "all_to_all" in row.code
    return is_theirs and row.kind == "all_to_all" and row.outcome != "fused"


def with_advice_on_experts(rows: Sequence[Row]) -> list[Row]:
    """On the layers' all-to-alls, and on the collectives that their graph breaks cut off."""
    places = {f" at {PurePath(row.file).name}:" for row in rows if _is_exchange(row)}

    def advised(row: Row) -> Row:
        if _is_exchange(row):
            return replace(row, reason=_REASON, fix=_FIX)
        return replace(row, fix=_FIX) if any(place in row.graph_break for place in places) else row

    return list(map(advised, rows))
