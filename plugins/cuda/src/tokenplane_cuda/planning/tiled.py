"""The tiled product on `mma.sync`: the shape of its tiles, and among how many blocks each tile's inputs are split."""

from collections.abc import Iterator
from typing import NamedTuple

from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning.arguments import HALF_TYPES
from tokenplane_cuda.planning.decoders import Decoder
from tokenplane_cuda.planning.products import DEPTH, MOST_PARTS, TILED_RUN, Product
from tokenplane_cuda.planning.site import COUNTERS, Site

_PIPELINE_BYTES = 76 << 10  # Two such blocks fit a multiprocessor of an A100.
_LEAST_STAGES = 3  # The largest tile then takes 96 KiB, and every card gives a block 99.
_MOST_STAGES = 8
_MOST_SPLITS = 16
_LEAST_STEPS = 4  # Of a split.
_FIXED_COST = 48 << 10  # The bytes that a block could load in the time that it takes to start, or to count itself done.


class Tile(NamedTuple):
    rows: int
    outputs: int

    @property
    def threads(self) -> int:
        return 256 if self.outputs == 128 else 128

    @property
    def sums_bytes(self) -> int:
        return 4 * self.rows * self.outputs

    def stages(self, decoder: Decoder) -> int:
        """As many as fit. A general format's stages hold only inputs, which come from L2, so it needs few."""
        fitting = (_PIPELINE_BYTES - self._decoded_bytes(decoder)) // self._stage_bytes(decoder)
        return max(_LEAST_STAGES, min(fitting, 4 if decoder.is_general else _MOST_STAGES))

    def shared_bytes(self, decoder: Decoder) -> int:
        """The sums later take the place of the pipeline, in padded rows. The start is moved to a multiple of 1024."""
        pipeline = self.stages(decoder) * self._stage_bytes(decoder) + self._decoded_bytes(decoder)
        return max(pipeline, 4 * self.rows * (self.outputs + 8)) + 1024

    def unit(self, dtype: str, decoder: Decoder, *, function: str = "matmul") -> Unit:
        shape = {"TILE": self.rows, "TILE_OUTPUTS": self.outputs, "STAGES": self.stages(decoder)}
        return Unit.of(f"{function}.cu", HALF=HALF_TYPES[dtype], **decoder.macros, **shape)

    def _stage_bytes(self, decoder: Decoder) -> int:
        weight_bits = 0 if decoder.is_general else decoder.bits
        return DEPTH * (16 * self.rows + weight_bits * self.outputs) // 8

    def _decoded_bytes(self, decoder: Decoder) -> int:
        """A general format is decoded into two tiles of 16-bit weights, which take turns."""
        return 2 * self.outputs * DEPTH * 2 if decoder.is_general else 0


TILES = tuple(Tile(rows, outputs) for rows in (32, 64, 128) for outputs in (64, 128))


def plan(product: Product, site: Site) -> Call:
    x, decoder = product.x, product.decoder
    tile, splits = min(_choices(product, site), key=lambda choice: _cost(product, site, *choice))
    tiles_across, arguments = product.arguments(run=TILED_RUN, pairs=tile.outputs // (2 * TILED_RUN))
    maps = []
    if site.card.has_tma:
        maps = [product.x_map(tile.rows), *([] if decoder.is_general else product.weight_maps())]
    return Call(
        unit=tile.unit(x.dtype, decoder),
        function="matmul",
        grid=(ceil_div(x.count, tile.rows) * tiles_across, splits),
        threads=tile.threads,
        shared_bytes=tile.shared_bytes(decoder),
        arguments=(b"".join(maps).ljust(128 * (1 + MOST_PARTS), b"\0"), *arguments, site.workspace),
    )


def _choices(product: Product, site: Site) -> Iterator[tuple[Tile, int]]:
    """Each tile and number of splits that may be used. Up to 128 rows lie in one tile, so a weight is read once."""
    count, steps = product.x.count, ceil_div(product.x.width, DEPTH)
    heights = next(((rows,) for rows in (32, 64, 128) if count <= rows), (64, 128))
    for tile in TILES:
        if tile.rows not in heights:
            continue
        yield tile, 1
        tiles = ceil_div(count, tile.rows) * product.plain_tiles(tile.outputs)
        most = min(_MOST_SPLITS, steps // _LEAST_STEPS, site.part_bytes // (tiles * tile.sums_bytes))
        for splits in range(2, most + 1 if tiles <= COUNTERS else 0):
            if (splits - 1) * ceil_div(steps, splits) < steps:  # The last split has a step.
                yield tile, splits


def _cost(product: Product, site: Site, tile: Tile, splits: int) -> int:
    """An estimate of the time: the bytes that the busiest multiprocessor moves."""
    x = product.x
    blocks = ceil_div(x.count, tile.rows) * product.plain_tiles(tile.outputs) * splits
    steps = ceil_div(ceil_div(x.width, DEPTH), splits)
    # A quantised weight counts as 16 bits too, for the time that decoding it takes.
    of_block = steps * DEPTH * 2 * (tile.rows + tile.outputs) + _FIXED_COST
    turns = ceil_div(blocks, site.card.multiprocessors)
    if splits == 1:
        return turns * of_block
    return turns * (of_block + tile.sums_bytes) + _FIXED_COST + splits * tile.sums_bytes
