"""Prove that the ranks reach each other's memory. Some machines grant peer access, and then drop what crosses."""

import torch

from .peers import Rendezvous
from .workspace import Memory

_WORDS = 256


def check_links(rendezvous: Rendezvous, memory: Memory) -> None:
    """Each rank writes to every rank and reads from every rank, by a kernel and by the copy engine.

    The hosts keep the steps in order, so no GPU waits for another. It raises `UnavailableError` on all ranks or none.
    """
    rank, ranks, device = rendezvous.peers.rank, rendezvous.peers.size, memory.buffers[0].device
    count = ranks * 2 * _WORDS
    parts = [buffer[: 4 * count].view(torch.int32).view(ranks, 2, _WORDS) for buffer in memory.buffers]
    expected = torch.arange(1, ranks * count + 1, dtype=torch.int32).view(ranks, ranks, 2, _WORDS)
    words = expected.to(device)
    for owner, part in enumerate(parts):
        torch.add(words[owner, rank, 0], 0, out=part[rank, 0])
        part[rank, 1].copy_(words[owner, rank, 1])
    words.cpu()  # which waits for the writes
    rendezvous.exchange(None)
    senders = [peer for peer in range(ranks) if not torch.equal(parts[rank][peer].cpu(), expected[rank, peer])]
    rendezvous.require(f"does not receive what rank {senders[0]} writes to it" if senders else None)
    read = [torch.stack([part + 0, part.clone()]).cpu() for part in parts]
    owners = [peer for peer in range(ranks) if not (read[peer] == expected[peer]).all()]
    rendezvous.require(f"reads wrong values from rank {owners[0]}" if owners else None)
