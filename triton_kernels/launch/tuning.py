"""Choose tiles and transports by rule.

Kernels that wait cannot be autotuned: each rank would rerun them a different number of times.
"""

import functools
import math
from typing import NamedTuple

from . import Chip, ceil_div

Widths = tuple[int, ...]  # the columns of each weight


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    time: float  # of one tile, relative to the largest for its operands

    @property
    def panels(self) -> int:
        return self.n // self.m

    def columns(self, widths: Widths) -> int:
        """How many tiles lie side by side. Each weight starts a new panel."""
        return ceil_div(sum(ceil_div(width, self.m) for width in widths), self.panels)


# The stages take 192 KiB. `python -m benchmarks.tiles` measures the times, and how well `choose_tile` then chooses.
_TILES = (Tile(128, 256, 64, 4, 1.0), Tile(128, 128, 64, 6, 0.56))
_INTERPRETED = (Tile(32, 64, 16, 3, 1.0), Tile(32, 32, 16, 2, 0.6))

# Adding up a shared tile takes as long as this many steps of its matmul.
_JOIN_STEPS, _STEPS_PER_SHARE = 6, 2

_FEW_ROUNDS = 12  # in each of which every moving warp fills its buffer once

LARGE_MESSAGE = 256 << 10  # bytes from one rank to another
# A workspace stays allocated all through a step, so a larger product goes through it in slices. Each costs a call's
# latency, and leaves the link idle during its first wave of tiles.
SLICE_BYTES = 256 << 20

LEAST_BLOCK_ROWS = _INTERPRETED[0].m  # on any chip
BAND_ROWS = 2048  # in one sweep over the columns, which a wave then covers as a square

# While a link carries one 16-bit element, a GPU multiplies about this many by it: an H100 with NVLink. With PCIe it
# does twice as many as the second number, which is a bound for any chip.
_PRODUCTS_ON_NVLINK, _PRODUCTS_ON_PCIE = 2000, 6800


@functools.cache
def candidates(chip: Chip, itemsize: int, promoted: bool = False) -> tuple[Tile, ...]:
    """A promoted float8 sum needs a second accumulator, for which only the smaller tile leaves registers."""
    tiles = _INTERPRETED if chip.capability == 0 else _TILES
    if itemsize == 1:
        tiles = (tiles[0]._replace(k=2 * tiles[0].k), tiles[1]._replace(k=2 * tiles[1].k))
    return tiles[1:] if promoted else tiles


def block_rows(chip: Chip) -> int:
    """The height of every tile, and the width of a panel. Flags and counters are for blocks of rows this high."""
    return candidates(chip, 2)[0].m


def buffer(chip: Chip) -> tuple[int, int]:
    """The rows of a moving warp's buffer, and the bytes in each. Two such buffers fit beside the matmul's stages."""
    return block_rows(chip) // 4 if chip.capability else 16, 4 * block_rows(chip)


def shard_buffer(chip: Chip) -> tuple[int, int]:
    """A gather's buffer has fewer and longer rows."""
    rows, width = buffer(chip)
    return (rows // 4, 3 * width) if chip.hopper else (rows, width)


def piece_width(chip: Chip, rows: int, pitch: int) -> int:
    """The bytes of each gathered row that travel together, in whole cache lines.

    A short piece takes as long as a full one, so all are about equally wide. A gather that is over in a few rounds
    leaves a quarter of each buffer empty, so that the first tile's rows queue behind fewer bytes.
    """
    (lanes, width), line = shard_buffer(chip), block_rows(chip)
    if rows * pitch < _FEW_ROUNDS * 2 * chip.multiprocessors * lanes * width:
        width = width * 3 // 4
    return ceil_div(pitch, ceil_div(pitch, width) * line) * line


def row_buffer(chip: Chip) -> tuple[int, int]:
    """An all-to-all's has as long rows, and the full size, since its warps take longer to locate a piece."""
    rows, width = buffer(chip)
    return (rows // 2, 2 * width) if chip.hopper else (rows, width)


def _count(tile: Tile, rows: int, widths: Widths) -> int:
    return ceil_div(rows, tile.m) * tile.columns(widths)


class Schedule(NamedTuple):
    whole: int  # tiles that one program computes alone
    shares: int  # programs for each of the others
    programs: int
    waves: float  # how long it takes


@functools.lru_cache(maxsize=4096)
def schedule(chip: Chip, tile: Tile, rows: int, widths: Widths, depth: int = 0) -> Schedule:
    """A last wave that would leave most SMs idle is spread over them, if the tiles have a `depth` worth dividing.

    If the last of several blocks has no rows in its second half, its tiles are *short*, and take about half as long.
    A lone block gains less, since it waits for weights that no other has brought into the cache.
    """
    count, steps, sms = _count(tile, rows, widths), ceil_div(depth, tile.k), chip.multiprocessors
    short, rest = tile.columns(widths) * (rows > tile.m and 0 < rows % tile.m <= tile.m // 2), count % sms

    def waves(tiles: int) -> float:
        tall = min(tiles, count - short)
        return max(ceil_div(tall, sms), ceil_div(tiles + tall, sms) / 2)

    options = [Schedule(count, 1, min(sms, count), waves(count))]
    if rest and steps:
        for shares in range(2, min(sms // rest, steps) + 1):
            last = (0.5 if rest <= short else 1) / shares + (_JOIN_STEPS + _STEPS_PER_SHARE * shares) / steps
            programs = sms if count > rest else rest * shares
            options.append(Schedule(count - rest, shares, programs, waves(count - rest) + last))
    return min(options, key=lambda option: option.waves)


@functools.lru_cache(maxsize=4096)
def choose_tile(
    chip: Chip, itemsize: int, rows: int, widths: Widths, promoted: bool = False, depth: int = 0, transfer: float = 0.0
) -> Tile:
    """The tile that ends the call first. Only tiles of a `depth` may be divided among programs.

    If the product is to be sent, that takes `transfer` times as long as computing it. The link is then idle during the
    first wave, and the tensor cores are while the last one travels.
    """

    def time(tile: Tile) -> float:
        waves = schedule(chip, tile, rows, widths, depth).waves
        sending = transfer * rows * sum(widths) / (2 * tile.m * tile.m * chip.multiprocessors)
        return max(tile.time + sending, waves * tile.time + sending / max(waves, 1))

    return min(candidates(chip, itemsize, promoted), key=time)


def transfer_share(received: float, itemsize: int, depth: int) -> float:
    """How many times as long as its matmul NVLink takes to bring `received` bytes for each element of a product."""
    return _PRODUCTS_ON_NVLINK * received / itemsize / max(depth, 1)


def gather_band(chip: Chip, tile: Tile, inner: int, widths: Widths) -> int:
    """How many blocks of gathered rows a matmul takes in one sweep over the columns.

    A narrow one awaits the link, so a band is one wave, which ends as its last bytes arrive. A wide one reads its
    weights less often in a taller band, which has time to arrive while this rank's own rows are multiplied.
    """
    wave = max(chip.multiprocessors // tile.columns(widths), 1)
    return wave if sum(widths) < 2 * _PRODUCTS_ON_NVLINK else max(wave, min(inner, BAND_ROWS // 2) // tile.m)


def columns_abreast(tile: Tile, n: int) -> int:
    """How many columns of tiles a sweep over all rows takes.

    Each sweep reads the left operand again. But the link is idle during the first, and the SMs after the last.
    """
    columns = ceil_div(n, tile.n)
    return next(count for count in (4, 2, 1) if count == 1 or (columns % count == 0 and columns >= 8 * count))


def multiplies_in_chunks(chip: Chip, tile: Tile, inner: int, n: int, depth: int) -> bool:
    """Whether a pushed scatter runs cuBLAS on one message at a time, rather than our matmul on all.

    The link is idle until the first wave ends. When that wave is long and spans several messages, cuBLAS has the first
    one ready much sooner.
    """
    return depth >= 4096 and 2 * _count(tile, inner, (n,)) <= chip.multiprocessors


def engine_bytes(chip: Chip, fast_link: bool) -> float:
    """The smallest message that the copy engine should move, rather than bulk copies from the SMs.

    Bulk copies have the least latency. But the engine gets more through PCIe, and older chips than Hopper lack them.
    """
    return math.inf if fast_link and chip.hopper else LARGE_MESSAGE


def _lead(fast_link: bool, itemsize: int, products: int) -> float:
    """How many times as fast as the link a matmul surely is, if each element that travels is in this many products."""
    return 0 if fast_link or itemsize > 2 else _PRODUCTS_ON_PCIE / max(products, 1)


def awaits_the_link(fast_link: bool, by_engine: bool, itemsize: int, width: int) -> bool:
    """Whether a gather's matmul keeps up in any tile, and so should take the one that ends the last message soonest."""
    if fast_link:
        return width < 0.75 * _PRODUCTS_ON_NVLINK
    return by_engine and _lead(False, itemsize, width) > 1.5


def signalled(fast_link: bool, itemsize: int, products: int, messages: int) -> list[int]:
    """After how many messages, counted from a scatter's first or back from a gather's last, a flag is due.

    The copy engine idles at each flag. Where the matmul outruns the link, one flag serves as many messages as the
    matmul gets through while the link carries those nearer the end.
    """
    lead, counts = _lead(fast_link, itemsize, products), [0]
    while (count := max(counts[-1], int(counts[-1] * lead)) + 1) < messages:
        counts.append(count)
    return counts
