"""The tiled product on Hopper's wgmma: when it is used, the height of its tiles, and the trial of each variant."""

from typing import NamedTuple

import attrs
import numpy as np

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.cards import Card
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div, is_general, round_up
from tokenplane_cuda.planning import tiled
from tokenplane_cuda.planning.arguments import HALF_TYPES, ints
from tokenplane_cuda.planning.decoders import Decoder
from tokenplane_cuda.planning.products import DEPTH, MOST_PARTS, TILED_RUN, Inputs, Product
from tokenplane_cuda.planning.site import Site
from tokenplane_cuda.self_check import Trial, TrialBuffers

_LEAST_ROWS = 65  # Fewer are bound by reading the weights, which the mma.sync product shares among more blocks.
_TILE_OUTPUTS = 128
_THREADS = 3 * 128
_SLABS_BYTES = 8 * 16 * 72 * 4  # For each consumer warp, 16 padded rows of sums.
_BARRIERS_BYTES = 256
_MOST_TILES = 2**31 - 1


class Tile(NamedTuple):
    rows: int
    stages: int

    @property
    def shared_bytes(self) -> int:
        """The start is moved to a multiple of 1024."""
        return self.stages * 2 * DEPTH * (self.rows + _TILE_OUTPUTS) + _SLABS_BYTES + 1024

    def unit(self, dtype: str, decoder: Decoder) -> Unit:
        return Unit.of("wgmma_matmul.cu", HALF=HALF_TYPES[dtype], **decoder.macros, TILE=self.rows, STAGES=self.stages)


TILES = (Tile(rows=128, stages=5), Tile(rows=64, stages=7))
"""Each has as many stages as fit Hopper's 227 KiB."""


def tiles_for(decoder: Decoder) -> tuple[Tile, ...]:
    """Decoding a stage takes about as long as the taller tile's products, so the shorter would gain nothing there."""
    return TILES if decoder.bits == 16 else TILES[:1]


def plan(product: Product, site: Site) -> Call | None:
    """None if the mma.sync product should take it."""
    if site.wgmma is None or (tile := _choose_tile(product, site.card)) is None:
        return None
    unit = tile.unit(product.x.dtype, product.decoder)
    if not site.wgmma.passes(unit, lambda buffers: _trial(buffers, product, tile, site)):
        return None
    return _call(product, tile, site.card.multiprocessors)


def _choose_tile(product: Product, card: Card) -> Tile | None:
    """The taller tile if it keeps over half of the card busy, and else the shorter one if that does.

    With fewer tiles, the mma.sync product does better, since it also splits their inputs among blocks.
    """
    if product.x.count < _LEAST_ROWS:
        return None
    for tile in tiles_for(product.decoder):
        tiles = ceil_div(product.x.count, tile.rows) * product.plain_tiles(_TILE_OUTPUTS)
        if card.multiprocessors < 2 * tiles <= _MOST_TILES and tile.shared_bytes + _BARRIERS_BYTES <= card.shared_bytes:
            return tile
    return None


def _call(product: Product, tile: Tile, most_blocks: int) -> Call:
    tiles_across, (projections, _, width, rows) = product.arguments(
        run=TILED_RUN, pairs=_TILE_OUTPUTS // (2 * TILED_RUN)
    )
    maps = [product.x_map(tile.rows), *(product.weight_maps() if product.decoder.bits == 16 else [])]
    return Call(
        unit=tile.unit(product.x.dtype, product.decoder),
        function="wgmma_matmul",
        grid=(min(most_blocks, ceil_div(product.x.count, tile.rows) * tiles_across),),
        threads=_THREADS,
        shared_bytes=tile.shared_bytes,
        arguments=(b"".join(maps).ljust(128 * (1 + MOST_PARTS), b"\0"), projections, width, rows, ints(tiles_across)),
    )


def _trial(buffers: TrialBuffers, like: Product, tile: Tile, site: Site) -> Trial:
    """Six tiles, ragged at both edges, in two blocks. A tile takes more steps than the ring has stages."""
    dtype, format = like.x.dtype, like.parts[0].weight.spec.quantization
    count, outputs, width = tile.rows + 40, 2 * _TILE_OUTPUTS + 72, 9 * DEPTH
    if format is None:
        weight = buffers.normal(tp.BufferSpec(shape=(outputs, width), dtype=dtype, purpose=tp.Purpose.WEIGHT))
    else:
        weight = _random_weight(buffers, format, outputs, width)
    x = buffers.normal(tp.BufferSpec(shape=(count, weight.shape[1]), dtype=dtype))
    out = buffers.empty(tp.BufferSpec(shape=(count, outputs), dtype=dtype))
    product = Product(x=Inputs.of(x, None), parts=(kernels.Linear(x=x, weight=weight, out=out),), decoder=like.decoder)
    return Trial(wgmma=[_call(product, tile, 2)], reference=[tiled.plan(product, site)], out=out)


def _random_weight(buffers: TrialBuffers, like: tp.QuantFormat, outputs: int, least_width: int) -> tp.Buffer:
    """A weight for the same decoder. Its groups are small, since a real one may be as long as a row."""
    group_size = like.group_size
    if is_general(like):  # Its decoder depends only on whether 32 divides that size, and no simple format has these.
        group_size = 96 if group_size % 32 == 0 else 48
    supergroup_size = like.supergroup_size and 2 * group_size
    format = attrs.evolve(like, group_size=group_size, supergroup_size=supergroup_size, column_orders=0)
    shape, random = (outputs, round_up(least_width, format.block_size)), buffers.random
    arrays = {}
    for name, (array_shape, dtype) in format.layout(shape).items():
        if name == "values":
            drawn = random.integers(format.value_range.start, format.value_range.stop, array_shape)
            arrays[name] = (drawn & ~1 if format.float8 else drawn).astype(dtype)  # An even float8 is never a NaN.
        elif dtype == np.int8:
            arrays[name] = random.integers(1, 4, array_shape).astype(dtype)
        else:
            arrays[name] = random.uniform(2**-8, 2**-7, array_shape).astype(dtype)
    spec = tp.BufferSpec(shape=shape, quantization=format, purpose=tp.Purpose.WEIGHT)
    return buffers.filled(spec, tp.QuantizedArray(format=format, **arrays))
