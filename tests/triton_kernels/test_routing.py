"""The routing kernels, in the interpreter, against the same steps in plain PyTorch."""

import pytest
import torch

from tpbackend.triton_kernels.local import routing


@pytest.mark.parametrize(("ranks", "experts", "counts"), [(2, 6, (600, 257)), (3, 129, (0, 40, 1100))], ids=str)
def test_kernels_give_the_tables_of_plain_pytorch(ranks, experts, counts):
    sizes, generator = routing.Sizes(ranks, experts, max(counts)), torch.Generator().manual_seed(0)
    routers = [(torch.randint(experts, (count,), generator=generator), torch.rand(count)) for count in counts]
    tables = []
    for stream in (0, None):
        lists = torch.stack([routing.list_choices(*router, sizes, stream) for router in routers])
        sources, row_weights, places, blocks, summary = routing.make_tables(lists, 1, counts[1], sizes, stream)
        (block_count, rows), entries = blocks[:2], blocks.view(-1, 4)[1:, :3]
        tables.append([sources[:rows], row_weights[:rows], places, entries[:block_count], summary])
    for by_kernel, plainly in zip(*tables, strict=True):
        assert torch.equal(by_kernel, plainly)
    assert rows == sum((choices // (experts // ranks) == 1).sum() for choices, _ in routers)
