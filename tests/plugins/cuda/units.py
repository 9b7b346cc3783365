"""Every unit that the plugin can ask NVRTC for."""

from itertools import product

from tokenplane_cuda.boxes import box_unit
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.planning.attention import TILE_KEYS, attention_unit
from tokenplane_cuda.planning.linear import STAGES, matmul_unit, matvec_unit
from tokenplane_cuda.planning.recurrent import LENGTHS, TAPS, conv_unit, recurrence_unit

DTYPES, BITS = ("bfloat16", "float16"), (16, 8, 4)


def every_unit(target: int) -> list[Unit]:
    units = [
        Unit(f"{name}.cu")
        for name in ("lookup", "elementwise", "norm", "rope", "kv_move", "lora", "selection", "peaks")
    ]
    units += [matvec_unit(dtype, bits, ragged=False) for dtype, bits in product(DTYPES, BITS)]
    units += [matvec_unit(dtype, 16, ragged=True) for dtype in DTYPES]
    units += [matmul_unit(*choice) for choice in product(DTYPES, BITS, STAGES)]
    units += [attention_unit(*choice) for choice in product(("decode", "prefill"), DTYPES, TILE_KEYS)]
    units += [*map(conv_unit, TAPS), *map(recurrence_unit, LENGTHS)]
    if target >= 90:
        units += [box_unit(rank, im2col=False) for rank in range(1, 6)]
        units += [box_unit(rank, im2col=True) for rank in range(3, 6)]
    return units
