"""Every unit that the plugin can ask NVRTC for."""

from itertools import product

from tokenplane_cuda.boxes import box_unit
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.planning.attention import TILINGS
from tokenplane_cuda.planning.linear import STAGES, matmul_unit, matvec_unit
from tokenplane_cuda.planning.recurrent import LENGTHS, TAPS, conv_unit, recurrence_unit

DTYPES, BITS = ("bfloat16", "float16"), (16, 8, 4)
WITH_NO_VARIANTS = (
    "lookup", "elementwise", "norm", "rope", "kv_move", "lora", "selection", "peaks", "routing", "plain_product",
)  # fmt: skip


def every_unit(target: int) -> list[Unit]:
    units = [Unit(f"{name}.cu") for name in WITH_NO_VARIANTS]
    for matvec, matmul in (("matvec", "matmul"), ("grouped_matvec", "grouped_matmul")):
        units += [matvec_unit(*choice, ragged=False, function=matvec) for choice in product(DTYPES, BITS)]
        units += [matvec_unit(dtype, 16, ragged=True, function=matvec) for dtype in DTYPES]
        units += [matmul_unit(*choice, function=matmul) for choice in product(DTYPES, BITS, STAGES)]
    units += [tiling.unit(dtype) for tiling, dtype in product(TILINGS, DTYPES)]
    units += [*map(conv_unit, TAPS), *map(recurrence_unit, LENGTHS)]
    if target >= 90:
        units += [box_unit(rank, im2col=False) for rank in range(1, 6)]
        units += [box_unit(rank, im2col=True) for rank in range(3, 6)]
    return units
