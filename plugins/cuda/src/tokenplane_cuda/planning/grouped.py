"""The grouped product, in which each row meets several matrices of a stack. Experts and HeadLinear are made of it."""

import attrs

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.cards import Card
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning import linear, thin
from tokenplane_cuda.planning.arguments import (
    LONGEST_AXIS,
    activation_code,
    ints,
    matrix,
    matrix_at,
    real,
    record,
    rows,
    weights,
)
from tokenplane_cuda.planning.reordering import is_reordered
from tokenplane_cuda.planning.site import Site
from tokenplane_cuda.planning.tiled import Tile

TILE_SIDES = (128, 64, 32)
_SMALLEST_LIMIT = 1e-37  # One that rounded to 0 would mean no clamp.


@attrs.frozen(kw_only=True)
class Tiles:
    """How the pairs of a row and a matrix are shared among thread blocks."""

    rows: int
    """The most pairs in a tile."""
    count: int
    """The most tiles."""
    source: bytes
    """The fields `tiles`, `pairs` and `rows` of grouped.cuh."""


@attrs.frozen(kw_only=True)
class GroupedProduct:
    """A stack of matrices, and what is done to its sums."""

    dtype: str
    """Of the inputs."""
    matrices: int
    weight: tp.Buffer
    bias: tp.Buffer | None = None
    gate: tp.Buffer | None = None
    gate_bias: tp.Buffer | None = None
    function: str | None = None
    clamp: kernels.ClampedGate | None = None
    has_stored_gates: bool = False
    """Whether an earlier launch has left the gate's sums in the output."""

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def outputs(self) -> int:
        return self.weight.shape[0] // self.matrices

    @property
    def stacks(self) -> int:
        return 1 if self.gate is None else 2

    def launches(self) -> list["GroupedProduct"]:
        """Itself, or else the gate and then the rest, if the two cannot share a decoder and their inputs."""
        if self.gate is None:
            return [self]
        share_a_decoder = linear.decoder_for(self.gate, self.dtype) == linear.decoder_for(self.weight, self.dtype)
        if share_a_decoder and not (is_reordered(self.gate) or is_reordered(self.weight)):
            return [self]
        gate = GroupedProduct(dtype=self.dtype, matrices=self.matrices, weight=self.gate, bias=self.gate_bias)
        return [gate, attrs.evolve(self, gate=None, gate_bias=None, has_stored_gates=True)]

    def blocks_for_tile(self, tile_rows: int) -> int:
        outputs_each = 8 if tile_rows == thin.MOST_ROWS else tile_rows // self.stacks
        return ceil_div(self.outputs, outputs_each)

    def call(self, tiles: Tiles, card: Card, *, x: bytes, out: bytes, pairs_per_input: int = 1) -> Call:
        """The launch of one of `launches`. `x` and `out` are packed matrices, and `out` has a row for each pair."""
        decoder, own_stack = linear.decoder_for(self.weight, self.dtype), weights(self.weight) + matrix(self.bias)
        fields = record(
            own_stack,
            bytes(len(own_stack)) if self.gate is None else weights(self.gate) + matrix(self.gate_bias),
            x,
            out,
            tiles.source,
            ints(self.matrices, tiles.count, pairs_per_input, self.inputs, self.outputs),
            activation_code(self.function),
            real(max(self.clamp.limit, _SMALLEST_LIMIT)) + real(self.clamp.alpha) if self.clamp else bytes(8),
        )
        blocks = tiles.count * self.blocks_for_tile(tiles.rows)
        if tiles.rows == thin.MOST_ROWS:
            function, shared_bytes = "grouped_matvec", 0
            unit = thin.unit(self.dtype, decoder, ragged=self.inputs % 8 > 0, function=function)
            warps = min(thin.warps(self.inputs, decoder, blocks, card), thin.MOST_WARPS // self.stacks)
            threads = 32 * warps * self.stacks
        else:
            function, tile = "grouped_matmul", Tile(tiles.rows, tiles.rows)
            unit = tile.unit(self.dtype, decoder, function=function)
            threads, shared_bytes = tile.threads, tile.shared_bytes(decoder)
        return Call(
            unit=with_stored_gates(unit) if self.has_stored_gates else unit,
            function=function,
            grid=(blocks,),
            threads=threads,
            shared_bytes=shared_bytes,
            arguments=(fields,),
        )

    def largest_tile(self, rows_each: int, card: Card) -> int:
        """For matrices of `rows_each` pairs: the largest tile that nearly fills the card, and is not half padding."""
        for tile in TILE_SIDES:
            blocks = self.matrices * ceil_div(rows_each, tile) * self.blocks_for_tile(tile)
            if 2 * rows_each > tile and 8 * blocks >= 7 * card.multiprocessors:
                break
        return tile


def with_stored_gates(unit: Unit) -> Unit:
    """The variant of a grouped product that reads the gate's sums from its output."""
    return Unit(unit.file, (*unit.macros, ("STORED_GATES", 1)))


def head_linear(k: kernels.HeadLinear, site: Site) -> list[Call]:
    """With no padding between heads, `x` and `out` are matrices with a row for each head of each row."""
    count, product = k.x.shape[0], GroupedProduct(dtype=k.x.dtype, matrices=k.heads, weight=k.weight)
    if product.inputs % 8 or product.outputs % 8 or k.x.dtype != k.weight.dtype:
        return [linear.plain_product(k, None, heads=k.heads)]
    if max(count * k.heads, k.x.shape[1]) > LONGEST_AXIS:
        raise tp.UnsupportedError(f"HeadLinear takes up to {LONGEST_AXIS:,} heads or columns, and {k.x} has more")
    tile = thin.MOST_ROWS if count <= thin.MOST_ROWS else product.largest_tile(count, site.card)
    tiles = Tiles(rows=tile, count=k.heads * ceil_div(count, tile), source=bytes(16) + rows(count, k.live))
    x = matrix_at(k.x.handle.address, product.inputs, k.x.dtype)
    out = matrix_at(k.out.handle.address, product.outputs, k.out.dtype)
    return [product.call(tiles, site.card, x=x, out=out)]
