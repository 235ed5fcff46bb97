"""After a call has failed, find out from the group's board how the peers differ from this rank."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from .board import Board, board_of, polls

_PATIENCE_S = 2.0  # for a peer that is failing at the same moment
_MOST_LEFT = 200


def post_compiled(group: dist.ProcessGroup, options: Mapping[str, Any], left: Sequence[str]) -> None:
    """Say how this rank compiled more of the group's collectives. Only a peer's error message depends on it."""
    with contextlib.suppress(RuntimeError):
        board = board_of(group)
        board.left = list(dict.fromkeys([*board.left, *left]))[-_MOST_LEFT:]
        board.post("compiled", {"options": options, "left": board.left})


def _compiled_differently(board: Board, peer: int) -> Iterator[str]:
    for ours in board.read("compiled", board.rank):
        notes = board.read("compiled", peer)
        if not notes:
            yield "has not compiled any collective of this group with tpbackend"
        for theirs in notes:
            for name, value in theirs["options"].items():
                if value != ours["options"].get(name):
                    yield f"has {name}={value!r} where this rank has {ours['options'].get(name)!r}"
            yield from [f"left unfused: {each}" for each in theirs["left"] if each not in ours["left"]][:1]


def _called_differently(board: Board, peer: int, call: str) -> list[str]:
    notes = board.read(f"{board.tokens[peer]}/failed", peer) if peer in board.tokens else []
    return [f"is in {theirs}" for theirs in notes if theirs != call]


def differences(board: Board | None, call: str, peers: Sequence[int], *, failing: Sequence[int] = ()) -> str:
    """Text to append to an error about these peers. Those that are `failing` too will soon say in which call."""
    found: list[str] = []
    if board is not None:
        with contextlib.suppress(RuntimeError):  # the store may have died with a peer
            board.post(f"{board.token}/failed", call)
            for _ in polls(_PATIENCE_S):
                if all(_called_differently(board, peer, call) for peer in failing):
                    break
            for peer in peers:
                facts = [*_called_differently(board, peer, call), *_compiled_differently(board, peer)]
                found += [f"\n  rank {peer} {fact}" for fact in facts]
    return "".join(found)
