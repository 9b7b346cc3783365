"""Linear and MultiLinear: a matrix-vector product for a few rows, and a tiled one for more."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.planning.arguments import HALF_TYPES, ints, matrix, record, rows, weights
from tokenplane_cuda.planning.site import Site
from tokenplane_cuda.tensor_maps import TiledTensorMap

MATVEC_ROWS = 16
STAGES = {128: 3, 64: 4, 32: 8}
"""For each side of a tile. Each fits the 99 KiB of shared memory that every card gives a block."""
_PARTS = 3  # The projections that one launch takes.
_DEPTH = 64  # The inputs in a stage.


def matvec_unit(dtype: str, bits: int, *, ragged: bool) -> Unit:
    return Unit.of("matvec.cu", HALF=HALF_TYPES[dtype], WEIGHT_BITS=bits, RAGGED=int(ragged))


def matmul_unit(dtype: str, bits: int, tile: int) -> Unit:
    return Unit.of("matmul.cu", HALF=HALF_TYPES[dtype], WEIGHT_BITS=bits, TILE=tile, STAGES=STAGES[tile])


def linear(k: kernels.Linear, site: Site) -> list[Call]:
    return multi_linear(kernels.MultiLinear(linears=(k,)), site)


def multi_linear(k: kernels.MultiLinear, site: Site) -> list[Call]:
    x, by_bits = k.linears[0].x, defaultdict(list)
    for part in k.linears:
        format = part.weight.spec.quantization
        if x.dtype not in HALF_TYPES or not (format or part.weight.dtype == x.dtype):
            raise tp.UnsupportedError(f"the tensor cores need {x} and {part.weight} in one 16-bit dtype")
        by_bits[format.bits if format else 16].append(part)
    plan = _matvec if x.shape[0] <= MATVEC_ROWS else _matmul
    return [
        plan(parts[start : start + _PARTS], bits, site)
        for bits, parts in by_bits.items()
        for start in range(0, len(parts), _PARTS)
    ]


def _matvec(parts: Sequence[kernels.Linear], bits: int, site: Site) -> Call:
    x, (blocks, arguments) = parts[0].x, _arguments(parts, 8)
    batches = -(-parts[0].weight.handle.layout.row_bytes // (256 if bits == 16 else 128))
    # A warp has two batches in flight. If blocks are too few to fill the card, more warps take one each.
    warps = batches if blocks < 2 * site.card.multiprocessors else -(-batches // 2)
    return Call(
        unit=matvec_unit(x.dtype, bits, ragged=x.shape[1] % 8 > 0),
        function="matvec",
        grid=(blocks,),
        threads=32 * min(8, warps),
        arguments=arguments,
    )


def _matmul(parts: Sequence[kernels.Linear], bits: int, site: Site) -> Call:
    x = parts[0].x
    count, inputs = x.shape
    for tile in STAGES:  # The largest that nearly fills the card, and is not half padding.
        tiles_across, arguments = _arguments(parts, tile)
        blocks = -(-count // tile) * tiles_across
        if 2 * count > tile and 8 * blocks >= 7 * site.card.multiprocessors:
            break
    maps = [_tile_map(x, x.dtype, inputs, _DEPTH, tile)] if site.card.has_tma else []
    for part in parts if site.card.has_tma else ():  # Weights of any format are copied as bytes.
        maps.append(_tile_map(part.weight, "uint8", part.weight.handle.layout.row_bytes, _DEPTH * bits // 8, tile))
    return Call(
        unit=matmul_unit(x.dtype, bits, tile),
        function="matmul",
        grid=(blocks,),
        threads=256 if tile == 128 else 128,
        shared_bytes=STAGES[tile] * tile * _DEPTH * (16 + bits) // 8 + 1024,
        arguments=(b"".join(maps).ljust(128 * (1 + _PARTS), b"\0"), *arguments),
    )


def _arguments(parts: Sequence[kernels.Linear], tile: int) -> tuple[int, tuple[bytes, ...]]:
    """The tiles of outputs, and the arguments that both kernels take."""
    x, unused = parts[0].x, _PARTS - len(parts)
    *first_tiles, tiles = accumulate((-(-part.out.shape[1] // tile) for part in parts), initial=0)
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
