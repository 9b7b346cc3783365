"""Linear and MultiLinear: a matrix-vector product for a few rows, and a tiled one for more."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import attrs

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.cards import Card
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div, round_up
from tokenplane_cuda.planning.arguments import (
    HALF_TYPES,
    ints,
    matrix,
    matrix_at,
    record,
    require_within_limits,
    rows,
    weights,
)
from tokenplane_cuda.planning.decoders import Decoder
from tokenplane_cuda.planning.reordering import Reordering, is_reordered, reordered_row_bytes
from tokenplane_cuda.planning.site import Site
from tokenplane_cuda.tensor_maps import TiledTensorMap

MATVEC_ROWS = 16
MATVEC_WARPS = 8
STAGES = {128: 3, 64: 4, 32: 8}
"""For each side of a tile. Each fits the 99 KiB of shared memory that every card gives a block."""
_PARTS = 3  # The projections that one launch takes.
_DEPTH = 64  # The inputs in a stage.
_PLAIN_THREADS = 256
_LIVE_BYTES = 128  # The start of the workspace, which holds the live rows of a reordered pass.


@attrs.frozen(kw_only=True)
class _Inputs:
    """The rows that one launch multiplies. Their results go to the outputs' rows from `first_row`."""

    address: int
    dtype: str
    count: int
    width: int
    pitch: int
    live: tp.Buffer | int | None
    first_row: int = 0

    @classmethod
    def of(cls, k: kernels.Linear) -> "_Inputs":
        require_within_limits(k.x)
        (count, width), storage = k.x.shape, k.x.handle
        return cls(
            address=storage.address, dtype=k.x.dtype, count=count, width=width, pitch=storage.layout.pitch, live=k.live
        )


def matvec_unit(dtype: str, decoder: Decoder, *, ragged: bool, function: str = "matvec") -> Unit:
    return Unit.of(f"{function}.cu", HALF=HALF_TYPES[dtype], **decoder.macros, RAGGED=int(ragged))


def matmul_unit(dtype: str, decoder: Decoder, tile: int, *, function: str = "matmul") -> Unit:
    return Unit.of(f"{function}.cu", HALF=HALF_TYPES[dtype], **decoder.macros, TILE=tile, STAGES=STAGES[tile])


def linear(k: kernels.Linear, site: Site) -> list[Call]:
    return multi_linear(kernels.MultiLinear(linears=(k,)), site)


def multi_linear(k: kernels.MultiLinear, site: Site) -> list[Call]:
    x = _Inputs.of(k.linears[0])
    calls, by_decoder = [], defaultdict(list)
    for part in k.linears:
        is_narrow = 1 in part.weight.shape and part.weight.spec.quantization is None
        if is_narrow and part.weight.dtype != x.dtype:
            calls.append(plain_product(part, part.bias, heads=1))
        elif is_reordered(part.weight):
            calls += _reordered(part, site)
        else:
            by_decoder[decoder_for(part.weight, x.dtype)].append(part)
    for decoder, parts in by_decoder.items():
        for start in range(0, len(parts), _PARTS):
            calls.append(_product(x, parts[start : start + _PARTS], decoder, site))
    return calls


def bytes_for_one_pass(parts: Sequence[kernels.Linear]) -> int:
    """The workspace in which all the rows fit at once."""
    return _LIVE_BYTES + max(part.x.shape[0] * reordered_row_bytes(part.weight) for part in parts)


def plain_product(k: kernels.Linear | kernels.HeadLinear, bias: tp.Buffer | None, *, heads: int) -> Call:
    """The product on ordinary cores, which take any dtypes and any alignment."""
    (count, width), inputs = k.out.shape, k.weight.shape[1]
    lanes = 32 if inputs >= 32 else 1
    threads = min(_PLAIN_THREADS, round_up(width * lanes, 32))
    fields = record(*map(matrix, (k.x, k.weight, bias, k.out)), ints(inputs, width // heads, width))
    return Call(
        unit=Unit("plain_product.cu"),
        function="multiply_by_warp" if lanes == 32 else "multiply_by_thread",
        grid=(count, ceil_div(width * lanes, threads)),
        threads=threads,
        arguments=(fields, rows(count, k.live)),
    )


def decoder_for(weight: tp.Buffer, input_dtype: str) -> Decoder:
    """Raises `UnsupportedError` if the tensor cores cannot multiply the two."""
    format = weight.spec.quantization
    if input_dtype not in HALF_TYPES or not (format or weight.dtype == input_dtype):
        raise tp.UnsupportedError(f"the tensor cores need {weight} and its {input_dtype} input in one 16-bit dtype")
    return Decoder.of(format)


def matvec_warps(width: int, decoder: Decoder, blocks: int, card: Card) -> int:
    """A warp has two batches in flight. If blocks are too few to fill the card, more warps take one each."""
    batches = ceil_div(width, decoder.batch_columns)
    return min(MATVEC_WARPS, batches if blocks < 2 * card.multiprocessors else ceil_div(batches, 2))


def matmul_threads(tile: int) -> int:
    return 256 if tile == 128 else 128


def stages_bytes(decoder: Decoder, tile: int) -> int:
    if decoder.is_general:  # The stages hold only inputs, and two tiles of decoded weights follow them.
        return (STAGES[tile] + 2) * tile * _DEPTH * 2
    return STAGES[tile] * tile * _DEPTH * (16 + decoder.bits) // 8


def suits(tile: int, count: int, blocks: int, card: Card) -> bool:
    """Whether a tile is not half padding for `count` rows, and its `blocks` nearly fill the card."""
    return 2 * count > tile and 8 * blocks >= 7 * card.multiprocessors


def _reordered(k: kernels.Linear, site: Site) -> list[Call]:
    """Each pass copies as many rows as fit the workspace into the weight's order, and then multiplies them."""
    count, decoder = k.x.shape[0], decoder_for(k.weight, k.x.dtype)
    live_address, address = site.parts_address, site.parts_address + _LIVE_BYTES
    calls = []
    for first_row, pass_rows in site.passes(count, reordered_row_bytes(k.weight), _LIVE_BYTES, "a reordered Linear"):
        reordering = Reordering(
            step_rows=rows(count, k.live),
            first_row=first_row,
            count=pass_rows,
            out_address=address,
            live_address=live_address,
        )
        inputs = attrs.evolve(_Inputs.of(k), address=address, count=pass_rows, live=live_address, first_row=first_row)
        calls += [reordering.call(k.weight, matrix(k.x, first_row)), _product(inputs, [k], decoder, site)]
    return calls


def _product(x: _Inputs, parts: Sequence[kernels.Linear], decoder: Decoder, site: Site) -> Call:
    plan = _matvec if x.count <= MATVEC_ROWS else _matmul
    return plan(x, parts, decoder, site.card)


def _matvec(x: _Inputs, parts: Sequence[kernels.Linear], decoder: Decoder, card: Card) -> Call:
    blocks, arguments = _arguments(x, parts, 8)
    return Call(
        unit=matvec_unit(x.dtype, decoder, ragged=x.width % 8 > 0),
        function="matvec",
        grid=(blocks,),
        threads=32 * matvec_warps(x.width, decoder, blocks, card),
        arguments=arguments,
    )


def _matmul(x: _Inputs, parts: Sequence[kernels.Linear], decoder: Decoder, card: Card) -> Call:
    for tile in STAGES:  # From the largest down.
        tiles_across, arguments = _arguments(x, parts, tile)
        blocks = ceil_div(x.count, tile) * tiles_across
        if suits(tile, x.count, blocks, card):
            break
    maps = []
    if card.has_tma:
        maps.append(_tile_map(x.address, x.dtype, (x.width, x.count), 2 * x.pitch, (_DEPTH, tile)))
    if card.has_tma and not decoder.is_general:
        maps += [_weight_map(part.weight, decoder.bits, tile) for part in parts]
    return Call(
        unit=matmul_unit(x.dtype, decoder, tile),
        function="matmul",
        grid=(blocks,),
        threads=matmul_threads(tile),
        shared_bytes=stages_bytes(decoder, tile) + 1024,
        arguments=(b"".join(maps).ljust(128 * (1 + _PARTS), b"\0"), *arguments),
    )


def _arguments(x: _Inputs, parts: Sequence[kernels.Linear], tile: int) -> tuple[int, tuple[bytes, ...]]:
    """The tiles of outputs, and the arguments that both kernels take."""
    unused = _PARTS - len(parts)
    *first_tiles, tiles = accumulate((ceil_div(part.out.shape[1], tile) for part in parts), initial=0)
    packed = [weights(part.weight) + matrix(part.bias) + matrix(part.out, x.first_row) for part in parts]
    projections = record(*packed, bytes(len(packed[0]) * unused), ints(*first_tiles, *[tiles] * unused))
    return tiles, (projections, matrix_at(x.address, x.pitch, x.dtype), ints(x.width), rows(x.count, x.live))


def _weight_map(weight: tp.Buffer, bits: int, tile: int) -> bytes:
    """Weights of any width are copied as bytes."""
    row_bytes = weight.handle.layout.row_bytes
    return _tile_map(
        weight.handle.address, "uint8", (row_bytes, weight.shape[0]), row_bytes, (_DEPTH * bits // 8, tile)
    )


def _tile_map(address: int, dtype: str, shape: tuple[int, int], row_bytes: int, box: tuple[int, int]) -> bytes:
    size = 1 if dtype == "uint8" else 2
    return TiledTensorMap(
        address=address,
        dtype=dtype,
        shape=shape,
        strides=(size, row_bytes),
        box=box,
        swizzle=f"{box[0] * size}b",
        l2_promotion="256b",
    ).encode()
