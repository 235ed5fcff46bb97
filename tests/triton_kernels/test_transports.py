"""What crosses the link, and the order of tiles, in the interpreter."""

import itertools
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from tpbackend.triton_kernels.device import copies, interpreter, ptx, tiles
from tpbackend.triton_kernels.device.state import DONE, MAILBOX_BYTES, READY, RECEIVED, Call, new_state
from tpbackend.triton_kernels.fused import experts, gather, replicate, scatter
from tpbackend.triton_kernels.fused.matmul import Ragged
from tpbackend.triton_kernels.fused.product import Product
from tpbackend.triton_kernels.launch import INTERPRETER, Chip, tuning
from tpbackend.triton_kernels.launch.products import Epilogue
from tpbackend.triton_kernels.local import routing
from tpbackend.triton_kernels.transports import partials, shards

RANKS, RANK, SLOT_BYTES, COUNTERS = 3, 1, 1 << 16, 256
EPILOGUE = Epilogue(torch.float32)


@pytest.fixture
def rig():
    """A call of a rank that plays its peers, and each rank's memory. The slots hold ones."""
    memory = torch.zeros(RANKS, SLOT_BYTES + RANKS * MAILBOX_BYTES, dtype=torch.uint8)
    memory[:, :SLOT_BYTES].view(torch.float32).fill_(1)
    slots, record = [row.data_ptr() for row in memory], torch.zeros(16, dtype=torch.int64)
    inboxes = [slots[RANK] + SLOT_BYTES + peer * MAILBOX_BYTES for peer in range(RANKS)]
    state = new_state(slots, inboxes, inboxes, record.data_ptr(), COUNTERS)
    yield Call(state, memory[RANK, :SLOT_BYTES], slots, RANK, RANKS, True, True, 5, 10**9, 0), memory
    assert not record.any()


def _gather(call, weights=1):
    shard, weight = torch.ones(2, 13, 72), torch.ones(72, 8)
    gathered, products = gather.all_gather_matmul(call, shard, [weight] * weights, [EPILOGUE] * weights)
    return gathered.eq(1).all() and all(product.eq(72).all() for product in products)


def _scatter(call):
    problem, terms = scatter.Problem(2, RANKS, 13, 72, torch.float32, False), [(torch.ones(78, 4), torch.ones(4, 72))]
    return scatter.matmul_reduce_scatter(call, problem, Product(terms, EPILOGUE)).eq(4 + 2).all()


def _all_reduce(call):
    problem, terms = replicate.Problem(RANKS, 39, 72, torch.float32, "sum"), [(torch.ones(39, 4), torch.ones(4, 72))]
    with mock.patch.object(replicate, "takes_two_shots", return_value=True):
        total = replicate.matmul_replicate(call, problem, Product(terms, EPILOGUE))
    return total[RANK::RANKS].eq(4 + 2).all()


@pytest.mark.parametrize("operator", [_gather, lambda call: _gather(call, 0), _scatter, _all_reduce])
def test_each_byte_crosses_the_link_once_and_so_does_each_flag(rig, operator):
    call, memory = rig
    assert operator(call)
    assert 16 * call.state[RECEIVED.value] == 26 * 72 * 4 * (RANKS - 1)
    mailboxes = memory[:, SLOT_BYTES:].view(torch.int64).view(RANKS, RANKS, -1)
    assert torch.equal(mailboxes[:, RANK], mailboxes[RANK])
    assert mailboxes[:, RANK, [READY.value, DONE.value]].all()


@pytest.mark.parametrize(
    ("primitive", "stand_in", "operator"),
    [
        (ptx.await_counts, lambda *_: tl.full((), 32, tl.int32), _gather),
        (copies.complete_stores, lambda *_: None, _gather),
        (copies.complete_stores, lambda *_: None, _scatter),
        (ptx.await_either, lambda *_: (tl.full((), 1, tl.int32), tl.full((), 0, tl.int32)), _scatter),
    ],
    ids=["rows", "copies", "tiles", "progress"],
)
def test_interpreter_gives_wrong_numbers_without_a_wait(rig, primitive, stand_in, operator):
    empty = torch.Tensor.new_empty
    with (
        mock.patch.dict(interpreter._STAND_INS, {primitive.fn: stand_in}),
        mock.patch.object(torch.Tensor, "new_empty", lambda *given, **how: empty(*given, **how).zero_()),
    ):
        interpreter._interpreted.cache_clear()
        try:
            assert not operator(rig[0])
        finally:
            interpreter._interpreted.cache_clear()


def test_token_crosses_the_link_once_for_all_the_experts_of_a_rank(rig):
    (call, memory), count, width = rig, 40, 64
    tokens = torch.arange(RANKS * count * width, dtype=torch.float32).view(RANKS, count, width)
    memory[:, : tokens[0].nbytes] = tokens.flatten(1).view(torch.uint8)
    sizes, choices = routing.Sizes(RANKS, 2 * RANKS, 2 * count, 2), torch.tensor([2 * RANK, 2 * RANK + 1]).repeat(count)
    lists = routing.list_choices(choices, choices.float(), sizes, None).repeat(RANKS, 1)
    tables, rows = routing.make_tables(lists, RANK, 2 * count, sizes, None), 2 * RANKS * count
    layer, ragged = (
        experts.Layer(RANKS, count, 2, rows, width, torch.float32),
        Ragged(tables.summary[:2], tables.blocks, rows),
    )
    matrix, _ = experts.dispatch_matmul(
        call, layer, tokens[RANK], tables.sources, tables.first_rows, ragged, [], [], 0, False
    )
    assert torch.equal(matrix, tokens.flatten(0, 1)[tables.sources // 2])
    assert 16 * call.state[RECEIVED.value] == (RANKS - 1) * tokens[0].nbytes


@pytest.mark.parametrize(("rows", "waves"), [(64, 1), (192, 1.5), (256, 2), (264, 2), (320, 2), (321, 3)])
def test_last_block_with_an_empty_half_takes_half_as_long(rows, waves):
    chip = Chip(90, 16, 227 << 10)
    assert tuning.schedule(chip, tuning.candidates(chip, 2)[0], rows, (3072,)).waves == waves


@triton.jit
def _list_tiles(out: tl.tensor, order: tiles.Order, columns: tl.int32) -> None:
    for index in range(order.blocks * columns):
        position, column = tiles.swept(index, order.blocks, columns, order.lead, order.band)
        block = tiles.block_at(order, position)
        is_found = tiles.number_of(order, block, column, columns) == index
        tl.store(out + index, tl.where(is_found, block * columns + column, -1))


def _blocks(order, columns=2):
    """In the order of their first tiles."""
    out = torch.empty(order.blocks * columns, dtype=torch.int32)
    interpreter.run(_list_tiles, 1, (out, order, columns))
    assert sorted(out.tolist()) == list(range(len(out)))
    return list(dict.fromkeys((out // columns).tolist()))


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product((1, 2), (5, 32, 75, 96))))
def test_every_tile_comes_once_and_all_ranks_rows_progress_together(rig, outer, inner):
    segments, block = outer * RANKS, tuning.block_rows(INTERPRETER)
    sizes = partials.Partials("scatter", RANKS, segments * inner, inner, 8, torch.float32, False)
    scattered = _blocks(partials.in_bulk(INTERPRETER, RANK, sizes, 2, torch.empty(1, 8)).params.order)
    gathered = _blocks(
        shards.in_bulk(INTERPRETER, rig[0], shards.Shards(outer, RANKS, inner, 16), 0, 0, 2).params.order
    )
    if inner >= block:
        assert [each * block // inner for each in scattered[:segments]] == list(range(segments))
    if inner % block == 0:
        owners = [each * block // inner for each in gathered[: inner // block + segments - 1]]
        assert owners == [RANK] * (inner // block) + [(RANK + step) % segments for step in range(1, segments)]
