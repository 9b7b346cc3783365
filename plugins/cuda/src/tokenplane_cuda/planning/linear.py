"""Linear and MultiLinear: a matrix-vector product for a few rows, and a tiled one for more."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.cards import Card
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div, round_up
from tokenplane_cuda.planning.arguments import HALF_TYPES, ints, matrix, record, rows, weights
from tokenplane_cuda.planning.site import Site
from tokenplane_cuda.tensor_maps import TiledTensorMap

MATVEC_ROWS = 16
MATVEC_WARPS = 8
STAGES = {128: 3, 64: 4, 32: 8}
"""For each side of a tile. Each fits the 99 KiB of shared memory that every card gives a block."""
_PARTS = 3  # The projections that one launch takes.
_DEPTH = 64  # The inputs in a stage.
_PLAIN_THREADS = 256


def matvec_unit(dtype: str, bits: int, *, ragged: bool, function: str = "matvec") -> Unit:
    return Unit.of(f"{function}.cu", HALF=HALF_TYPES[dtype], WEIGHT_BITS=bits, RAGGED=int(ragged))


def matmul_unit(dtype: str, bits: int, tile: int, *, function: str = "matmul") -> Unit:
    return Unit.of(f"{function}.cu", HALF=HALF_TYPES[dtype], WEIGHT_BITS=bits, TILE=tile, STAGES=STAGES[tile])


def linear(k: kernels.Linear, site: Site) -> list[Call]:
    return multi_linear(kernels.MultiLinear(linears=(k,)), site)


def multi_linear(k: kernels.MultiLinear, site: Site) -> list[Call]:
    x, by_bits, plain = k.linears[0].x, defaultdict(list), []
    for part in k.linears:
        is_narrow = 1 in part.weight.shape and part.weight.spec.quantization is None
        if is_narrow and part.weight.dtype != x.dtype:
            plain.append(plain_product(part, part.bias, heads=1))
        else:
            by_bits[weight_bits(part.weight, x.dtype)].append(part)
    plan = _matvec if x.shape[0] <= MATVEC_ROWS else _matmul
    return plain + [
        plan(parts[start : start + _PARTS], bits, site)
        for bits, parts in by_bits.items()
        for start in range(0, len(parts), _PARTS)
    ]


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


def weight_bits(weight: tp.Buffer, input_dtype: str) -> int:
    """Raises `UnsupportedError` if the tensor cores cannot multiply the two."""
    format = weight.spec.quantization
    if input_dtype not in HALF_TYPES or not (format or weight.dtype == input_dtype):
        raise tp.UnsupportedError(f"the tensor cores need {weight} and its {input_dtype} input in one 16-bit dtype")
    return format.bits if format else 16


def matvec_warps(weight: tp.Buffer, bits: int, blocks: int, card: Card) -> int:
    """A warp has two batches in flight. If blocks are too few to fill the card, more warps take one each."""
    batches = ceil_div(weight.handle.layout.row_bytes, 256 if bits == 16 else 128)
    return min(MATVEC_WARPS, batches if blocks < 2 * card.multiprocessors else ceil_div(batches, 2))


def matmul_threads(tile: int) -> int:
    return 256 if tile == 128 else 128


def stages_bytes(bits: int, tile: int) -> int:
    return STAGES[tile] * tile * _DEPTH * (16 + bits) // 8


def suits(tile: int, count: int, blocks: int, card: Card) -> bool:
    """Whether a tile is not half padding for `count` rows, and its `blocks` nearly fill the card."""
    return 2 * count > tile and 8 * blocks >= 7 * card.multiprocessors


def _matvec(parts: Sequence[kernels.Linear], bits: int, site: Site) -> Call:
    x, (blocks, arguments) = parts[0].x, _arguments(parts, 8)
    return Call(
        unit=matvec_unit(x.dtype, bits, ragged=x.shape[1] % 8 > 0),
        function="matvec",
        grid=(blocks,),
        threads=32 * matvec_warps(parts[0].weight, bits, blocks, site.card),
        arguments=arguments,
    )


def _matmul(parts: Sequence[kernels.Linear], bits: int, site: Site) -> Call:
    x = parts[0].x
    count, inputs = x.shape
    for tile in STAGES:  # From the largest down.
        tiles_across, arguments = _arguments(parts, tile)
        blocks = ceil_div(count, tile) * tiles_across
        if suits(tile, count, blocks, site.card):
            break
    maps = [_tile_map(x, x.dtype, inputs, _DEPTH, tile)] if site.card.has_tma else []
    for part in parts if site.card.has_tma else ():  # Weights of any format are copied as bytes.
        maps.append(_tile_map(part.weight, "uint8", part.weight.handle.layout.row_bytes, _DEPTH * bits // 8, tile))
    return Call(
        unit=matmul_unit(x.dtype, bits, tile),
        function="matmul",
        grid=(blocks,),
        threads=matmul_threads(tile),
        shared_bytes=stages_bytes(bits, tile) + 1024,
        arguments=(b"".join(maps).ljust(128 * (1 + _PARTS), b"\0"), *arguments),
    )


def _arguments(parts: Sequence[kernels.Linear], tile: int) -> tuple[int, tuple[bytes, ...]]:
    """The tiles of outputs, and the arguments that both kernels take."""
    x, unused = parts[0].x, _PARTS - len(parts)
    *first_tiles, tiles = accumulate((ceil_div(part.out.shape[1], tile) for part in parts), initial=0)
    packed = [weights(part.weight) + matrix(part.bias) + matrix(part.out) for part in parts]
    projections = record(*packed, bytes(len(packed[0]) * unused), ints(*first_tiles, *[tiles] * unused))
    return tiles, (projections, matrix(x), ints(x.shape[1]), rows(x.shape[0], parts[0].live))


def _tile_map(buffer: tp.Buffer, dtype: str, width: int, box_width: int, tile: int) -> bytes:
    size = 1 if dtype == "uint8" else 2
    return TiledTensorMap(
        address=buffer.handle.address,
        dtype=dtype,
        shape=(width, buffer.shape[0]),
        strides=(size, buffer.handle.layout.row_bytes),
        box=(box_width, tile),
        swizzle=f"{box_width * size}b",
        l2_promotion="256b",
    ).encode()
