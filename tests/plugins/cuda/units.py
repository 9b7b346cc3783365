"""Every unit that the plugin can ask NVRTC for. Of the general formats, which are too many, it has the heaviest."""

from collections.abc import Iterable, Sequence
from itertools import product

from tokenplane import QuantFormat
from tokenplane_cuda.boxes import box_unit
from tokenplane_cuda.compiler import Unit, sources
from tokenplane_cuda.planning import sampling, thin, wgmma_product
from tokenplane_cuda.planning.attention_tilings import PACKED_TILINGS, TILINGS, WGMMA_TILINGS
from tokenplane_cuda.planning.decoders import Decoder
from tokenplane_cuda.planning.grouped import TILE_SIDES, with_stored_gates
from tokenplane_cuda.planning.recurrent import LENGTHS, TAPS, conv_unit, recurrence_unit
from tokenplane_cuda.planning.rowwise import general_lookup_unit
from tokenplane_cuda.planning.tiled import TILES, Tile

DTYPES = ("bfloat16", "float16")
HEAVIEST_FORMATS = (
    QuantFormat(bits=6, group_size=16, scale_dtype="float32", supergroup_size=64, offsets=True),
    QuantFormat(bits=8, group_size=16, scale_dtype="float32", zero_points=True),
    QuantFormat(bits=5, group_size=32, supergroup_size=256, offsets=True),
)
"""The two whose pieces take the most registers, and the largest of which the thin product still holds four."""


def weight_units(formats: Iterable[QuantFormat | None], dtypes: Sequence[str] = DTYPES) -> list[Unit]:
    """The units that read weights in these formats. None stands for 16-bit floats."""
    decoders = list(dict.fromkeys(map(Decoder.of, formats)))
    units = [general_lookup_unit(decoder) for decoder in decoders if decoder.is_general]
    for dtype, decoder, prefix in product(dtypes, decoders, ("", "grouped_")):
        for ragged in (False, True) if decoder.bits == 16 else (False,):
            units.append(thin.unit(dtype, decoder, ragged=ragged, function=f"{prefix}matvec"))
        tiles = [Tile(side, side) for side in TILE_SIDES] if prefix else TILES
        units += [tile.unit(dtype, decoder, function=f"{prefix}matmul") for tile in tiles]
    for dtype, decoder in product(dtypes, decoders):
        units += [tile.unit(dtype, decoder) for tile in wgmma_product.tiles_for(decoder)]
    return units


def every_unit(target: int) -> list[Unit]:
    """A source with no variants needs no mention here."""
    variants = _variants()
    varied = {unit.file for unit in variants}
    units = [Unit(name) for name in sources() if name.endswith(".cu") and name not in varied]
    return [unit for unit in units + variants if builds_for(unit, target)]


def builds_for(unit: Unit, target: int) -> bool:
    if unit.uses_wgmma:
        return target == 90
    return target >= 90 or unit.file != "box.cu"


def _variants() -> list[Unit]:
    units = weight_units([None, QuantFormat(bits=8, group_size=32), QuantFormat(bits=4, group_size=32)])
    units += weight_units(HEAVIEST_FORMATS)
    after_a_gate = weight_units([None, HEAVIEST_FORMATS[0]], ["bfloat16"])
    units += [with_stored_gates(unit) for unit in after_a_gate if unit.file.startswith("grouped")]
    units += [tiling.unit(dtype) for tiling, dtype in product((*TILINGS, *PACKED_TILINGS, *WGMMA_TILINGS), DTYPES)]
    units += [tiling.int8_unit(dtype) for tiling, dtype in product(TILINGS, DTYPES)]
    units += [*map(conv_unit, TAPS), *map(recurrence_unit, LENGTHS)]
    units += sampling.UNITS
    units += [box_unit(rank, im2col=False) for rank in range(1, 6)]
    units += [box_unit(rank, im2col=True) for rank in range(3, 6)]
    return units
