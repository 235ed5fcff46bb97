"""The routing kernels, in the interpreter, against the same steps in plain PyTorch."""

import pytest
import torch

from tpbackend.triton_kernels.local import routing


@pytest.mark.parametrize(
    ("ranks", "experts", "top_k", "tokens"), [(2, 6, 1, (600, 257)), (3, 129, 3, (0, 14, 370))], ids=str
)
def test_kernels_give_the_tables_of_plain_pytorch(ranks, experts, top_k, tokens):
    counts, generator = [top_k * count for count in tokens], torch.Generator().manual_seed(0)
    sizes = routing.Sizes(ranks, experts, max(counts), top_k)
    routers = [(torch.randint(experts, (count,), generator=generator), torch.rand(count)) for count in counts]
    tables = []
    for stream in (0, None):
        lists = torch.stack([routing.list_choices(*router, sizes, stream) for router in routers])
        sources, row_weights, places, blocks, first_rows, summary = routing.make_tables(
            lists, 1, counts[1], sizes, stream
        )
        (block_count, rows), entries = blocks[:2], blocks.view(-1, 4)[1:, :3]
        tables.append([sources[:rows], row_weights[:rows], places, entries[:block_count], first_rows[:rows], summary])
    for by_kernel, plainly in zip(*tables, strict=True):
        assert torch.equal(by_kernel, plainly)
    assert rows == sum((choices // (experts // ranks) == 1).sum() for choices, _ in routers)
    token_of_row = (sources[:rows] // top_k).tolist()
    assert first_rows[:rows].tolist() == [token_of_row.index(token) for token in token_of_row]
