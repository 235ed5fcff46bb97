"""Keep a fused gather in step with a peer that does not read the result.

That peer's graph has no matmul to fuse, so it runs the plain collective, and posts which one of the group's that is.
The first time that a rank reaches a fused gather of a graph, it waits to see what each peer does there. If any runs the
plain collective, so does this rank at that place from then on.
"""

from collections.abc import Callable, Collection

import torch.distributed as dist

from ..compat.distributed import collectives_started
from .agreement import Agreement
from .board import board_of, polls

_REMEMBERED = 64  # a GPU's host may start several gathers before a slow peer looks
_PEEK_AFTER_S = 0.005


def post_plain_gather(group: dist.ProcessGroup, shard_bytes: int, fused_calls: int) -> None:
    """Call this just before starting the collective, with the number of the group's fused calls so far."""
    board, gather = board_of(group), (collectives_started(group), shard_bytes, fused_calls)
    board.plain_gathers = [*board.plain_gathers[1 - _REMEMBERED :], gather]
    board.post("plain gathers", board.plain_gathers)


def post_arrival(group: dist.ProcessGroup, number: int) -> None:
    """Say that this rank wants to make the group's `number`-th fused call, before its workspace can."""
    board_of(group).post("arrived", [number, collectives_started(group)])


def peers_fuse(agreement: Agreement, number: int, shard_bytes: int, announced: Callable[[], Collection[int]]) -> bool:
    """Whether every peer makes this call. One that has been here before has just `announced` it in a workspace."""
    board, started = board_of(agreement.group), collectives_started(agreement.group)
    # An arrival at a gather that then ran plainly is not one at this call.
    last_plain = board.plain_gathers[-1][0] if board.plain_gathers else -1

    def arrived(peer: int) -> bool:
        return any(
            count >= number and (before > last_plain or before < 0) for count, before in board.read("arrived", peer)
        )

    def runs_it_plainly(peer: int) -> bool:
        """A peer whose host has run ahead, past this fused call, is at another gather."""
        gathers = [gather for note in board.read("plain gathers", peer) for gather in note]
        return any(place == [started, shard_bytes] and fused_calls < number for *place, fused_calls in gathers)

    with agreement.in_step():
        post_arrival(agreement.group, number)
        missing = board.peers
        for waited in polls(agreement.timeout_s):
            here = announced() if waited > _PEEK_AFTER_S else ()
            asked, missing = missing, [peer for peer in missing if not (peer in here or arrived(peer))]
            # A peer that has not waited for its plain gather may have announced its next call. So this comes second.
            if started >= 0 and any(map(runs_it_plainly, asked)):
                return False
            if not missing:
                return True
        raise agreement.absence(missing, "make the call")
