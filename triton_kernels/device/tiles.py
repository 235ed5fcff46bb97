"""The order of tiles, which a matmul and its transport both follow."""

from typing import NamedTuple

import triton
import triton.language as tl


class Order(NamedTuple):
    """Blocks of rows take their *positions* from block `first` on, around the end.

    The first `own` come in a row. The rest are cut into `hands` stretches of `length / unit` blocks, which give one
    block each in turn, so that all ranks' rows progress at the same pace. Positions are swept over the columns in
    *bands*: the first of `lead` positions, and the others of `band`. In a sweep, `abreast` tiles count as one column.
    """

    blocks: tl.int32
    first: tl.int32
    own: tl.int32
    hands: tl.int32
    length: tl.int32
    unit: tl.int32
    lead: tl.int32
    band: tl.int32
    abreast: tl.int32


class Groups(NamedTuple):
    """Stretches of rows, each with a weight of its own. Each starts a new block, so its last one may be short."""

    rows: tl.int32  # of each, unless there is a table
    # Or an address of entries of four 32-bit words. The first holds how many blocks and how many rows there are. Each
    # other holds a block's group, its first row and its end.
    table: tl.int64 = 0


@triton.jit
def counted(groups: Groups, word: tl.constexpr, otherwise: tl.tensor) -> tl.tensor:
    """The blocks (word 0) or the rows (word 1), where only the device knows how many there are."""
    count = otherwise
    if groups.table != 0:
        count = tl.load(groups.table.to(tl.pointer_type(tl.int32)) + word)
    return count


@triton.jit
def rows_of(groups: Groups, block: tl.tensor, height: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's group, its first row and its end."""
    if groups.table != 0:
        entry = groups.table.to(tl.pointer_type(tl.int32)) + 4 * (block + 1)
        group, first, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    else:
        each = tl.cdiv(groups.rows, height)
        group = block // each
        first = group * groups.rows + block % each * height
        stop = tl.minimum(first + height, (group + 1) * groups.rows)
    return group, first, stop


def in_sequence(blocks: int, first: int, band: int, abreast: int = 1) -> Order:
    return Order(blocks, first, blocks, 1, 0, 1, min(band, blocks), band, abreast)


@triton.jit
def block_at(order: Order, position: tl.tensor) -> tl.tensor:
    if position >= order.own:
        rounds, dealt = order.length // order.unit, position - order.own
        hand, within = dealt % order.hands, dealt // order.hands
        if within >= rounds:  # the last round, in which only the longer stretches have a block left
            hand, within = (dealt - rounds * order.hands) * order.unit // (order.length % order.unit), rounds
        position = order.own + tl.cdiv(hand * order.length, order.unit) + within
    return (order.first + position) % order.blocks


@triton.jit
def swept(
    index: tl.tensor, rows: tl.tensor, columns: tl.tensor, lead: tl.tensor, band: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The `index`-th cell of a grid that is swept in bands of rows, so that a wave of tiles shares operands in L2."""
    first = tl.maximum((index + (band - lead) * columns) // (band * columns) * band + lead - band, 0)
    height = tl.minimum(rows - first, tl.where(first == 0, lead, band))
    within = index - first * columns
    return first + within % height, within // height


@triton.jit
def number_of(order: Order, block: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The index for which `swept`, and then `block_at`, give this cell."""
    position = (block + order.blocks - order.first) % order.blocks
    if position >= order.own:
        rounds, hand = order.length // order.unit, (position - order.own) * order.unit // order.length
        start = tl.cdiv(hand * order.length, order.unit)
        within = position - order.own - start
        position = order.own + within * order.hands + tl.where(within < rounds, hand, start - hand * rounds)
    first = tl.maximum((position + order.band - order.lead) // order.band * order.band + order.lead - order.band, 0)
    height = tl.minimum(order.blocks - first, tl.where(first == 0, order.lead, order.band))
    return first * columns + column * height + position - first
