"""Small collectives in one kernel, whose data carries its own flags.

Eight bytes of data travel as a *packet* of two 64-bit words, each with half the data and the call's tag. A sender
stores it straight into the receiver's slot, and the receiver polls until both words show the tag, then clears them. A
word is stored whole, so nothing needs a fence, and a shot crosses the link once.

A slot has two halves, which calls use in turn. A rank ends a call only after it has heard from every rank.
So when it writes to a half again, two calls later, all have ended the call that used it.

All ranks claim the same pieces in the same order, and a program sends before it waits. So on every rank the earliest
piece that is not done belongs to a running program, which needs nothing later.

Tensors here have one dimension and a lane for each thread at least. A thread that repeated another's store could do so
after the receiver had cleared the packet.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..device import ptx
from ..device.state import ABSENT, DIFFERENT_CALL, MAX_RANKS, RECORD, SIGNATURE_BITS, SLOTS, TICKETS
from ..device.sums import headroom, reduced

GATHER, SCATTER, ONE_SHOT, TWO_SHOT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
# All-to-alls between `[ranks, rows]` chunks and a matrix of `[rows, ranks]`: from the matrix, and into it.
DEAL, JOIN = tl.constexpr(4), tl.constexpr(5)

_PRESENT = tl.constexpr(1 << SIGNATURE_BITS.value)  # in every tag, above the signature
_WAITING = tl.constexpr(1)  # what a look at the packets finds, besides 0 for all there, or a fault and its rank

# A slot holds a run of this many packets from each rank in turn, for one half and then the other, and so on. One
# address and constant offsets then lead to all of a thread's packets.
RUN, RUN_BYTES = tl.constexpr(32), tl.constexpr(512)


class Slots(NamedTuple):
    state: tl.tensor
    addresses: tl.tuple  # the address of each rank's, from where this call's half starts
    tag: tl.tensor
    timeout_ns: tl.tensor


@triton.jit
def _look(slots: Slots, offsets: tl.tensor, mask: tl.tensor, rank: tl.constexpr) -> tl.tuple:
    """The two words of each peer's packets."""
    pairs, tag = (), tl.zeros(offsets.shape, tl.int64) + (slots.tag.to(tl.int64) << 32)
    for peer in tl.static_range(len(slots.addresses)):
        if peer == rank:
            pairs += ((tag, tag),)  # type: ignore[assignment]
        else:
            pairs += (ptx.load_pair(slots.addresses[rank] + offsets + peer * RUN_BYTES, mask, tag),)  # type: ignore[assignment]
    return pairs


@triton.jit
def _tags(pair: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    return (pair[0] >> 32).to(tl.int32), (pair[1] >> 32).to(tl.int32)


@triton.jit
def _await(slots: Slots, offsets: tl.tensor, mask: tl.tensor, rank: tl.constexpr) -> tl.tuple:
    """`_look` until all packets are there, or trap."""
    pairs, strange = _look(slots, offsets, mask, rank), tl.zeros(offsets.shape, tl.int32)
    for peer in tl.static_range(len(slots.addresses)):
        low, high = _tags(pairs[peer])
        strange |= (low ^ slots.tag) | (high ^ slots.tag)
    if tl.max(strange) != 0:
        # Threads read the clock at different times, so each reports its own, and all leave the loop together.
        start, trouble = ptx.pause(offsets), tl.full((), _WAITING, tl.int32)
        lost = _words(tl.load(slots.state + RECORD)) + MAX_RANKS + tl.zeros(offsets.shape, tl.int32)
        while trouble == _WAITING:
            waited, troubles = ptx.pause(offsets) - start, tl.zeros(offsets.shape, tl.int32)
            pairs = _look(slots, offsets, mask, rank)
            for peer in tl.static_range(len(slots.addresses)):
                low, high = _tags(pairs[peer])
                # The host's words cross PCIe, so only a wait of over a millisecond reads them.
                hopeless = (tl.load(lost + peer, waited > 1000000, 0, volatile=True) != 0) | (waited > slots.timeout_ns)
                missing = tl.where(hopeless, ABSENT * MAX_RANKS + peer, _WAITING)
                found = tl.where((low == 0) | (high == 0), missing, DIFFERENT_CALL * MAX_RANKS + peer)
                troubles = tl.maximum(troubles, tl.where((low == slots.tag) & (high == slots.tag), 0, found))
            trouble = tl.max(troubles)
        lanes = tl.arange(0, MAX_RANKS)
        failed = lanes == tl.where(trouble != 0, trouble % MAX_RANKS, -1)
        ptx.trap_where(failed, slots.state + RECORD, lanes, (slots.tag - _PRESENT) * 256 + trouble // MAX_RANKS, rank)
    return pairs


@triton.jit
def _swap(
    slots: Slots, index: tl.tensor, mask: tl.tensor, words: tl.tuple, rank: tl.constexpr, mirrored: tl.constexpr
) -> tl.tuple:
    """Send `words[r]` to each rank `r` as its packets `index`, and return what each has sent."""
    ranks: tl.constexpr = len(words)
    offsets = (index // RUN).to(tl.int64) * (2 * ranks * RUN_BYTES) + index % RUN * 16
    tag = slots.tag.to(tl.int64) << 32
    for distance in tl.static_range(1, ranks):
        sent = words[(rank + distance) % ranks]
        low, high = tag | (sent & 0xFFFFFFFF), tag | (sent >> 32 & 0xFFFFFFFF)
        ptx.store_pair(slots.addresses[(rank + distance) % ranks] + offsets + rank * RUN_BYTES, mask, low, high)
        if mirrored:
            ptx.store_pair(slots.addresses[rank] + offsets + (rank + distance) % ranks * RUN_BYTES, mask, low, high)
    pairs, received, nothing = _await(slots, offsets, mask, rank), (), tl.zeros(offsets.shape, tl.int64)
    for peer in tl.static_range(ranks):
        if peer == rank:
            received += (words[rank],)  # type: ignore[assignment]
        else:
            received += ((pairs[peer][0] & 0xFFFFFFFF) | (pairs[peer][1] << 32),)  # type: ignore[assignment]
            ptx.store_pair(slots.addresses[rank] + offsets + peer * RUN_BYTES, mask, nothing, nothing)
    return received


@triton.jit
def _words(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def _element(words: tl.tensor, which: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    bits: tl.constexpr = dtype.primitive_bitwidth
    return (words >> bits * which).to(tl.uint16 if bits == 16 else tl.uint32).to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def _placed(element: tl.tensor, which: tl.constexpr) -> tl.tensor:
    bits: tl.constexpr = element.dtype.primitive_bitwidth
    return element.to(tl.uint16 if bits == 16 else tl.uint32, bitcast=True).to(tl.int64) << bits * which


@triton.jit
def _summed(terms: tl.tuple, divisor: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """In fp32 and in order."""
    words = tl.zeros(terms[0].shape, tl.int64)
    for which in tl.static_range(64 // dtype.primitive_bitwidth):
        total = headroom(divisor) * _element(terms[0], which, dtype)
        for term in tl.static_range(1, len(terms)):
            total += headroom(divisor) * _element(terms[term], which, dtype)
        words |= _placed(ptx.round_to(reduced(total, divisor), dtype), which)
    return words


@triton.jit
def _load_parts(
    address: tl.tensor, columns: tl.tensor, mask: tl.tensor, words: tl.tensor, span: tl.tensor, parts: tl.constexpr
) -> tl.tuple:
    """`parts` stretches of a row, `span` words apart, with zeros past its end."""
    loaded = ()
    for part in tl.static_range(parts):
        across = columns + part * span
        loaded += (tl.load(_words(address) + across, mask & (across < words), 0),)  # type: ignore[assignment]
    return loaded


@triton.jit
def _store_parts(
    address: tl.tensor, columns: tl.tensor, mask: tl.tensor, words: tl.tensor, span: tl.tensor, parts: tl.tuple
) -> None:
    for part in tl.static_range(len(parts)):
        across = columns + part * span
        tl.store(_words(address) + across, parts[part], mask & (across < words))


@triton.jit
def _load_weights(
    address: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    words: tl.tensor,
    span: tl.tensor,
    parts: tl.constexpr,
    ratio: tl.constexpr,
) -> tl.tuple:
    """As `_load_parts`, of a row that has `ratio` words for each word of the others."""
    loaded = ()
    for part in tl.static_range(parts):
        across = columns + part * span
        for word in tl.static_range(ratio):
            loaded += (tl.load(_words(address) + across * ratio + word, mask & (across < words), 0),)  # type: ignore[assignment]
    return loaded


@triton.jit
def _add_and_normalize(
    row: tl.tuple,
    residual: tl.tuple,
    weight: tl.tuple,
    words: tl.tensor,
    epsilon: float,
    weight_offset: float,
    dtype: tl.constexpr,
    weight_dtype: tl.constexpr,
    adds: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """The parts of `row`, plus `residual` if it `adds`, and of their RMSNorm. Lanes past the end must hold zeros."""
    count: tl.constexpr = 64 // dtype.primitive_bitwidth
    per_word: tl.constexpr = 64 // weight_dtype.primitive_bitwidth
    hidden, normed, squares = (), (), tl.zeros(row[0].shape, tl.float32)
    for part in tl.static_range(len(row)):
        if adds:
            hidden += (_summed((row[part], residual[part]), tl.full((), 1, tl.int32), dtype),)  # type: ignore[assignment]
        else:
            hidden += (row[part],)  # type: ignore[assignment]
        for which in tl.static_range(count):
            element = _element(hidden[part], which, dtype)
            squares += element * element
    scale = tl.rsqrt(tl.sum(squares) / (words * count).to(tl.float32) + epsilon)
    for part in tl.static_range(len(row)):
        packed = tl.zeros(row[0].shape, tl.int64)
        for which in tl.static_range(count):
            factor = _element(weight[(part * count + which) // per_word], which % per_word, weight_dtype)
            element = _element(hidden[part], which, dtype) * scale * (factor + weight_offset)
            packed |= _placed(ptx.round_to(element, dtype), which)
        normed += (packed,)  # type: ignore[assignment]
    return hidden, normed


@triton.jit
def exchange_packets(
    state: tl.tensor,
    source: tl.int64,
    out: tl.int64,
    residual: tl.int64,
    weight: tl.int64,
    normed: tl.int64,
    epsilon: float,
    weight_offset: float,
    signature: tl.int32,
    timeout_ns: tl.int64,
    words: tl.int32,
    span: tl.int32,
    chunks: tl.int32,
    divisor: tl.int32,
    rank: tl.constexpr,
    mirrored: tl.constexpr,
    way: tl.constexpr,
    ranks: tl.constexpr,
    block: tl.constexpr,
    dtype: tl.constexpr,
    normalizes: tl.constexpr,
    weight_dtype: tl.constexpr,
    adds: tl.constexpr,
    hopper: tl.constexpr,
) -> None:
    """Matrices are addresses of rows of `words` 64-bit words, each cut into `chunks` pieces, one for each program.

    A gather's `out` and a scatter's `source` have `ranks` rows for each row of the other. A piece is `span` words long.
    In two shots it has such a part for each rank, which sums that part for all. A norm needs a row to be one piece.
    There is a `dtype` only if something is summed.
    """
    addresses = ()
    for peer in tl.static_range(ranks):
        addresses += (tl.load(state + SLOTS + peer),)  # type: ignore[assignment]
    # Each program adds one, and the first as much more as makes the call add 2**32. So the counter's high half counts
    # calls, and its low half the programs that came before, less all of them if the first is among those.
    rest = (1 << 32) - tl.num_programs(0).to(tl.int64)
    ticket = tl.atomic_add(state + TICKETS, tl.where(tl.program_id(0) == 0, rest, 0) + 1, sem="relaxed")
    piece = ticket.to(tl.int32) + tl.where(ticket.to(tl.int32) < 0, tl.num_programs(0), 0)
    halves = [address + (ticket >> 32 & 1) * (ranks * RUN_BYTES) for address in addresses]  # type: ignore[var-annotated]
    slots = Slots(state, halves, signature + _PRESENT, timeout_ns)
    ptx.await_previous_kernel(hopper)
    ptx.start_next_kernel(hopper)

    parts: tl.constexpr = ranks if way == TWO_SHOT else 1
    row, lanes = piece // chunks, tl.arange(0, block)
    columns, mask, start = piece % chunks * parts * span + lanes, lanes < span, row.to(tl.int64) * words * 8
    chunk_bytes = (tl.num_programs(0) // chunks).to(tl.int64) * words * 8
    if way == SCATTER or way >= DEAL:
        sent = ()
        for peer in tl.static_range(ranks):
            offset = peer * chunk_bytes + start if way == JOIN else start * ranks + peer * words * 8
            sent += _load_parts(source + offset, columns, mask, words, span, 1)
    else:
        sent = _load_parts(source + start, columns, mask, words, span, parts)
    if normalizes:
        ratio: tl.constexpr = weight_dtype.primitive_bitwidth // dtype.primitive_bitwidth
        residuals = _load_parts(residual + start, columns, mask, words, span, parts if adds else 0)
        weights = _load_weights(weight, columns, mask, words, span, parts, ratio)

    if way == TWO_SHOT:
        total = _summed(_swap(slots, 2 * piece * span + lanes, mask, sent, rank, mirrored), divisor, dtype)
        result = _swap(slots, (2 * piece + 1) * span + lanes, mask, (total,) * ranks, rank, mirrored)
    else:
        if len(sent) == 1:
            sent = sent * ranks
        received = _swap(slots, row * words + columns, mask & (columns < words), sent, rank, mirrored)
        result = received if dtype is None else (_summed(received, divisor, dtype),)

    if dtype is None:
        for peer in tl.static_range(ranks):
            offset = peer * chunk_bytes + start if way == DEAL else start * ranks + peer * words * 8
            _store_parts(out + offset, columns, mask, words, span, (result[peer],))
    else:
        if normalizes:
            result, scaled = _add_and_normalize(
                result, residuals, weights, words, epsilon, weight_offset, dtype, weight_dtype, adds
            )
            _store_parts(normed + start, columns, mask, words, span, scaled)
        _store_parts(out + start, columns, mask, words, span, result)


@triton.jit
def add_and_normalize(
    source: tl.int64,
    out: tl.int64,
    residual: tl.int64,
    weight: tl.int64,
    normed: tl.int64,
    epsilon: float,
    weight_offset: float,
    words: tl.int32,
    block: tl.constexpr,
    dtype: tl.constexpr,
    weight_dtype: tl.constexpr,
    adds: tl.constexpr,
) -> None:
    """The same norm alone, after an all-reduce that took another path. `out` is `source`, unless it `adds`."""
    columns, start = tl.arange(0, block), tl.program_id(0).to(tl.int64) * words * 8
    mask = columns < words
    row = _load_parts(source + start, columns, mask, words, words, 1)
    ratio: tl.constexpr = weight_dtype.primitive_bitwidth // dtype.primitive_bitwidth
    residuals = _load_parts(residual + start, columns, mask, words, words, 1 if adds else 0)
    weights = _load_weights(weight, columns, mask, words, words, 1, ratio)
    hidden, scaled = _add_and_normalize(
        row, residuals, weights, words, epsilon, weight_offset, dtype, weight_dtype, adds
    )
    if adds:
        _store_parts(out + start, columns, mask, words, words, hidden)
    _store_parts(normed + start, columns, mask, words, words, scaled)
