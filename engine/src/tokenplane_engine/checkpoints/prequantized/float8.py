"""FP8 checkpoints: a matrix of float8 e4m3fn, with a scale for all of it, for each row or for each block."""

import math
from collections.abc import Collection

import attrs
import numpy as np

from tokenplane import QuantFormat, QuantizedArray
from tokenplane_engine.checkpoints.prequantized.parts import Parts, only_fit, quantized_weight
from tokenplane_engine.checkpoints.prequantized.scales import SCALE_CODES, Grid, read_scales, scale_dtype
from tokenplane_engine.checkpoints.prequantized.settings import WHOLE, Keys, Size, choice, refuse_keys, setting
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.checkpoints.tensors import Weight

FLOAT8 = "F8_E4M3"

_E4M3 = ("e4m3", "float8_e4m3fn")


@attrs.frozen
class Float8Reader:
    """Reads `quant_method` fp8 and fbgemm_fp8."""

    blocks: tuple[tuple[int, int], ...]
    """The rows and columns that may share a scale."""

    @staticmethod
    def from_config(keys: Keys) -> "Float8Reader":
        # GPTQModel writes this key. Its weight_scale_inv divides, where everyone else's multiplies.
        refuse_keys(keys, {"weight_scale_semantics": "scales that divide"})
        choice(keys, "fmt", _E4M3, "e4m3")
        choice(keys, "scale_fmt", ("float", "ue8m0"), "float")
        choice(keys, "expert_dtype", ("fp8",), "fp8")
        if block := setting(keys, "weight_block_size", tuple[Size, Size] | None):
            return Float8Reader((block,))
        # transformers takes an absent block size to be 128 by 128, and vLLM takes it to mean none.
        default = () if "weight_block_size" in keys else ((128, 128),)
        return Float8Reader(((WHOLE, WHOLE), (1, WHOLE), *default))

    def __call__(self, unclaimed: dict[str, StoredTensor]) -> dict[str, Weight]:
        matrices = {}
        for name in float8_matrices(unclaimed):
            parts = Parts(unclaimed, name)
            # Both are multiplied by. The first is named as the inverse of what the weights were multiplied by.
            ending = "_scale_inv" if "_scale_inv" in parts else "_scale"
            matrices[name] = float8_matrix(parts, ending, self.blocks)
        return matrices


def float8_matrices(unclaimed: dict[str, StoredTensor]) -> list[str]:
    """Name the float8 tensors that are weights, and not their scales or zero points."""
    parts = ("_scale", "_scale_inv", "_zero_point")
    return [name for name, tensor in unclaimed.items() if tensor.code.startswith("F8_") and not name.endswith(parts)]


def float8_matrix(parts: Parts, scale_ending: str, blocks: Collection[tuple[int, int]]) -> Weight:
    """Claim a matrix, or a stack of experts' matrices, and its scales."""
    values = parts.take("", [FLOAT8], [2, 3])
    scales = parts.take(scale_ending, SCALE_CODES, range(4))
    grids = (Grid.over(values.shape, block) for block in blocks)
    grid = only_fit((grid for grid in grids if grid.fits(scales, values.shape[:-2])), values, scales)
    format = QuantFormat(bits=8, group_size=grid.group_size, scale_dtype=scale_dtype(scales), float8=True)
    shape = (math.prod(values.shape[:-1]), grid.columns)

    def load() -> QuantizedArray:
        spread = grid.spread(read_scales(scales))
        return QuantizedArray(format=format, scales=spread, values=values.read().view(np.int8).reshape(shape))

    return quantized_weight(values, format, shape, load)
